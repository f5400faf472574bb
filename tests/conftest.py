"""The tests run side by side, and idle threads that spin would make some of them a hundred times slower."""

import gc
import os
import re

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
    r"run_in_order\[docs/(analysis|compiled|export)",
    r"leaves_nothing_behind\[own_learner",
    "test_a_search_prunes_and_its_winner",
    "test_an_interrupted_search_goes_on",
    "test_the_short_drills_pass",
    "test_own_learner.py::test_compare_and_tune_take_it",
    "test_sixteen_seeds_on_four_threads",
    "test_self_play_converges_to_the_mixed_equilibrium",
    r"test_a_task_with_no_state_is_learnt\[sac",
    r"at_a_rare_risk_of_such_a_crash\[ppo",
    "test_every_command_takes_a_run_with_two_policies",
    "test_any_changes_are_replayed_at_their_own_steps",
    "test_an_interrupted_comparison",
    "test_a_short_run_evaluates_often",
    "test_the_other_learners_take_the_same_steps_in_any_unit",
    "test_it_learns_to_track_with_slack_muscles",
    # Cases that share nearly all their code with others that always run.
    r"tests/(?!learners/evolution|formats|gpu).*\[(.*-)?(a2c|ars|cem)\b",
    r"tests/(conformance|learners/test_(sac|dqn)|experiments|runs).*\[(.*-)?(lstm|rnn)\b",
    r"test_a_combination_trains.*-(image|process)-",
    r"test_aim_is_learnt_within_any_bounds.*bounds[4-9]",
    r"test_the_best_return_is_reached\[(dqn|es)",
    r"applied_or_refused_by_name\[ppo",
    r"test_any_endings_are_counted_rightly_and_resume_exactly\[(dqn|sac)",
    r"test_it_finds_the_best_action_in_lopsided_bounds.*\[False",
    r"its_config_repeats_it\[(sac|dqn)",
)
"""Patterns of the slowest tests, which only `--long` runs, as `make test-all` does."""


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the slowest tests")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if not config.getoption("long") and any(re.search(pattern, item.nodeid) for pattern in LONG):
            item.add_marker(pytest.mark.skip(reason="slow: run it with --long"))
