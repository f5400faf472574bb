import shutil
from contextlib import closing, nullcontext
from functools import partial

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv, VectorWrapper

import tropism as tp
from tests.conformance import cases, tiny
from tests.conformance.puzzle import Puzzle
from tests.runs.small import reports


def arguments(case):
    """A function that gives the `env` for a call, the function behind it (None for an id), and the settings."""
    settings = {name: case[name] for name in ("core", "curiosity", "fused", "backend")}
    settings |= {"workers": 1} | ({"curiosity_features": 4} if case["curiosity"] != "none" else {})
    if case["backend"] in cases.OWN_TASKS:
        env_id = cases.OWN_TASKS[case["backend"]][case["observations"], case["actions"]]
        extra = {"image_size": 12, "frame_stack": 2, "num_envs": 2} if case["backend"] == "ale" else {}
        if extra:  # each reset loads the game again, which is slow
            extra |= {"max_episode_steps": 13} | ({"population": 4} if case["learner"] in tiny.EVOLUTION else {})
        if "CartPole" in env_id and case["learner"] in tiny.EVOLUTION:  # long enough for members to differ
            extra = {"max_episode_steps": 12, "steps": 300, "sigma": 1.0}
        return lambda: env_id, None, settings | {"max_episode_steps": 5} | extra
    observations, actions = cases.OBSERVATIONS[case["observations"]], cases.ACTIONS[case["actions"]]
    make = partial(Puzzle, observations, actions, masked=case["actions"].startswith("masked"))
    if case["backend"] == "vector":
        return lambda: VectorWrapper(SyncVectorEnv([make] * 2)), make, settings | {"backend": "auto", "num_envs": 2}
    return lambda: make, make, settings


def name(case):
    return "-".join(case.values()).replace(" ", "_")


@pytest.mark.parametrize("case", cases.working(), ids=name)
def test_a_combination_trains_saves_loads_resumes_and_acts(case, tmp_path):
    (env, make, settings), whole, broken = arguments(case), tmp_path / "whole", tmp_path / "broken"
    run = tiny.start(case["learner"], env(), out=whole, checkpoint_every=1, **settings)
    untrained = {name: value.detach().clone() for name, value in run.policy.named_parameters()}
    while run.steps < run.settings.steps / 2:
        next(run)
    shutil.copytree(whole, broken)
    assert not run.finished
    trained = {name: value.detach() for name, value in run.finish().policy.named_parameters()}
    flat = case["backend"] == "ale" and case["learner"] in tiny.EVOLUTION  # nobody scores in so short a game
    assert flat or tiny.differences(untrained, trained)

    exact = not cases.pairs(case) & cases.INEXACT
    with nullcontext() if exact else pytest.warns(UserWarning, match="differ from an unbroken"):
        assert tp.resume(broken, env=env() if make else None).finished
    if exact:
        assert tiny.differences(tiny.learned(whole), tiny.learned(broken)) == []
        assert reports(whole) == reports(broken)

    loaded = tp.load(whole)
    assert tiny.differences(tiny.weights(loaded), tiny.weights(run.policy)) == []
    with closing(tp.make_env(whole, env=make)) as single:
        tiny.play(loaded, single, greedy=False)
        if exact:
            np.testing.assert_array_equal(tiny.play(loaded, single), tiny.play(run.policy, single))
    assert len(tp.evaluate(loaded, make or whole, episodes=2).returns) == 2


@pytest.mark.parametrize(("pair", "case"), cases.refused().items(), ids=[name(dict(pair)) for pair in cases.REFUSED])
def test_a_combination_that_cannot_work_is_refused_at_construction(pair, case, tmp_path):
    env, _, settings = arguments(case)
    with pytest.raises(tp.UsageError, match=cases.REFUSED[pair][1]):
        tiny.start(case["learner"], env(), out=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()
