"""Mario's test environment runs these too, since its PyTorch may come from conda, with another OpenMP than pip's."""

from types import SimpleNamespace

import pytest
import torch  # noqa: F401 (it loads its OpenMP)

from tropism import threads


def stand_in():
    runtime = SimpleNamespace(milliseconds=None)
    runtime.kmp_get_blocktime = lambda: runtime.milliseconds
    runtime.kmp_set_blocktime = lambda value: setattr(runtime, "milliseconds", value)
    return runtime


def test_llvms_threads_do_not_spin_while_a_run_works_and_get_their_block_time_back(monkeypatch):
    runtimes = [*threads._llvm_openmp(), stand_in()]
    monkeypatch.setattr(threads, "_llvm_openmp", lambda: runtimes)
    runtime = runtimes[0]
    before = runtime.kmp_get_blocktime()
    runtime.kmp_set_blocktime(37)
    try:
        with pytest.raises(KeyError), threads.limited(2):
            raise KeyError(during := runtime.kmp_get_blocktime())
        assert (during, runtime.kmp_get_blocktime()) == (0, 37)
    finally:
        runtime.kmp_set_blocktime(before)
