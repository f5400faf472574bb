import math

import numpy as np
import pytest

import tropism as tp
from benchmarks.speed import marks, tables
from benchmarks.speed.libraries.tropism import act
from benchmarks.speed.referee import EPISODES, Referee
from benchmarks.speed.results import Results
from benchmarks.speed.session import Session
from benchmarks.speed.workloads import RACES


def race_records(library, seconds, reached=None):
    runs = zip(seconds, reached or [True] * len(seconds))
    return {
        f"marks/ppo-cartpole/{library}/{seed}": {"seconds": time, "steps": 1000, "reached": passed}
        for seed, (time, passed) in enumerate(runs)
    }


@pytest.mark.parametrize(
    ("ours", "theirs", "ratio"),
    [
        ([True, True, False], [True, True, False], "| 10 |"),
        ([True, True, True], [True, False, False], "| more than 10 |"),
        ([False, True, True], [True, True, True], "| less than 10 |"),
        ([False, False, True], [True, False, False], "| unknown |"),
    ],
)
def test_runs_that_miss_the_mark_make_the_ratio_a_bound_only_if_they_could_move_a_median(ours, theirs, ratio):
    records = race_records("tropism", [1, 2, 3], ours) | race_records("sb3", [10, 20, 30], theirs)
    assert tables.TABLES["marks"](records).endswith(ratio)


def test_a_fresh_pace_can_only_shorten_the_peers_kept_runs():
    records = race_records("sb3", [1, 5]) | race_records("tropism", [5]) | {"marks/ppo-cartpole/pace": 500}
    assert [run["seconds"] for run in marks.runs(records, "ppo-cartpole", "sb3")] == [1, 2]
    assert [run["seconds"] for run in marks.runs(records, "ppo-cartpole", "tropism")] == [5]


def test_filling_a_page_replaces_only_the_tables():
    page = "Before\n<!-- speed:wide -->\nstale\n<!-- /speed -->\nAfter\n"
    filled = tables.fill(page, {"wide/rejax": "would not install"})
    assert filled.startswith("Before\n") and filled.endswith("After\n") and "stale" not in filled
    assert "| Rejax | would not install |" in filled


def test_results_merge_unless_they_come_from_another_machine(tmp_path):
    results = Results(tmp_path / "results.json")
    results.path.write_text('{"machine": {"cores": 0}, "foreign": 1}')
    results.save("first", 1)
    results.save("second", 2)
    assert results.read().keys() == {"machine", "first", "second"}


def test_the_referee_passes_a_balancing_controller_and_fails_a_constant_one():
    referee = Referee(RACES["ppo-cartpole"], math.inf)
    referee.start()
    assert not referee.check(1000, lambda obs, _: (np.zeros(EPISODES, int), None))
    assert referee.check(2000, lambda obs, _: ((obs @ [0.1, 0.5, 10, 2] > 0).astype(int), None))
    assert (referee.steps, referee.reached) == (2000, True)


@pytest.mark.parametrize(("workload", "steps"), [("narrow", 512), ("sac", 50)])
def test_tropisms_script_counts_the_steps_of_whole_iterations(workload, steps):
    session = Session("tropism")
    session.begin(workload, {"hidden": (8, 8)}, {})
    assert session.advance(0, 2)["steps"] == 2 * steps
    session.close()


def test_the_referee_sees_the_actions_that_a_recurrent_policy_would_take():
    with tp.Run("ppo", "tropism/PendulumNoVel-v0", core="lstm", fused=False) as run:
        policy, batch_state, state = run.policy, None, None
    for obs in np.random.default_rng(0).uniform(-1, 1, (5, 3, 2)).astype(np.float32):
        actions, batch_state = act(policy, obs, batch_state)
        action, state = policy.act(obs[1], state)
        np.testing.assert_allclose(actions[1], action, atol=1e-6)
