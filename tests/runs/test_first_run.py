import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
from numba.core.compiler_lock import global_compiler_lock

from tropism.runs import compiling

FIRST_RUN = """
import tropism as tp
from tropism.kernels import adam, surrogate

tp.train("ppo", "CartPole-v1", steps=4096, threads=2, progress=True)
print([(len(k.stats.cache_hits), len(k.stats.cache_misses)) for k in (surrogate.feed_forward, adam.adam_step)])
"""


def test_a_first_run_says_that_it_compiles_and_has_a_second_process_compile_what_learning_needs(tmp_path):
    variables = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    first, second = (subprocess.check_output([sys.executable, "-c", FIRST_RUN], env=variables, text=True) for _ in "12")
    assert (first.count("Compiling kernels"), second.count("Compiling")) == (1, 0)
    assert first.endswith("[(1, 0), (1, 0)]\n")
    compiled = " ".join(path.name for path in tmp_path.rglob("*.nbi"))
    assert "tanh" in compiled and not re.search("relu|layer_norm|recurrence|soft_actor", compiled)


def test_the_working_clock_stands_still_while_numba_compiles(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(compiling, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    before = compiling.working_time()
    with global_compiler_lock:
        with global_compiler_lock:
            clock.now += 20
        clock.now += 10
    clock.now += 1.5
    assert compiling.working_time() - before == pytest.approx(1.5)
