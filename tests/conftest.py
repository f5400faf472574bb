"""The tests run side by side, and idle threads that spin would make some of them a hundred times slower."""

import gc
import os

import pytest

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@pytest.fixture(autouse=True, scope="session")
def _one_thread():
    import torch

    torch.set_num_threads(1)
    gc.freeze()  # the collector would otherwise walk all of PyTorch and Numba again and again
    gc.set_threshold(20_000)


LONG = (
    "test_cluster.py",
    "_at_length",
    "test_first_run.py",
    "benchmarks/test_export.py",
    "test_recurrent_sac_learns_to_reach",
    "run_in_order[docs/analysis.md]",
    "run_in_order[docs/compiled.md]",
    "run_in_order[docs/export.md]",
    "leaves_nothing_behind[own_learner]",
    "applied_or_refused_by_name[a2c]",  # it has PPO's settings
    "test_a_search_prunes_and_its_winner",
    "test_the_short_drills_pass",
    "test_own_learner.py::test_compare_and_tune_take_it",
)
"""Tests of ten seconds or more, which only `--long` runs, as `make test-all` does."""


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the slowest tests")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if not config.getoption("long") and any(name in item.nodeid for name in LONG):
            item.add_marker(pytest.mark.skip(reason="slow: run it with --long"))
