from functools import partial

import numpy as np
import pytest
from gymnasium.spaces import Box

import tropism as tp
from tests.probes import Probe
from tropism.experience.collector import HeldNoise


@pytest.mark.parametrize("rollout_steps", [1, 50])
def test_draws_last_by_an_inverse_square_law_across_rollouts_and_stay_standard_normal(rollout_steps):
    rng, hold = np.random.default_rng(0), HeldNoise(100, 2)
    fresh = rng.standard_normal((1000 // rollout_steps, rollout_steps, 100, 2), dtype=np.float32)
    noise = np.concatenate([hold(each, rng) for each in fresh])
    lengths = np.concatenate([np.diff(np.flatnonzero(np.diff(column))) for column in noise[..., 0].T])
    shares = np.bincount(lengths) / len(lengths)
    assert len(shares) == 17 and shares[1:4] == pytest.approx([0.631, 0.158, 0.070], abs=0.01)
    assert (noise.mean(), noise.std()) == pytest.approx((0, 1), abs=0.02)


def opened(ending, **settings):
    env = partial(Probe, length=5, ending=ending, action_space=Box(-1, 1, (12,)))  # too many for a small task
    return env, tp.Run("sac", env, steps=140, warmup_steps=20, rollout_steps=2, hidden=(8,), eval_every=0, **settings)


@pytest.mark.parametrize(
    ("ending", "given", "held"),
    [("truncated", None, True), ("terminated", None, False), ("truncated", False, False), ("terminated", True, True)],
)
def test_sac_holds_its_noise_unless_it_is_pessimistic(ending, given, held):
    with opened(ending, hold_noise=given, updates_per_step=1e-3)[1] as run:
        run.finish()
        episodes = run._agent.learner.loop.replay.sequences(np.random.default_rng(0), 40, None, 0)
    assert (np.diff(episodes.inputs.last_action[1:], axis=0) == 0).all(-1)[episodes.valid[1:]].any() == held


def test_a_draw_that_is_being_held_survives_a_resume(tmp_path):
    whole = opened("truncated", num_envs=7)[1]
    whole.finish()
    env, broken = opened("truncated", num_envs=7, out=tmp_path / "run")
    with broken:
        for _ in broken:
            if broken.steps > 70:
                break
    resumed = tp.Run.resume(tmp_path / "run", env=env)
    assert 70 < resumed.steps < 140
    resumed.finish()
    assert all(map(np.array_equal, *(run.policy.state_dict().values() for run in (whole, resumed))))
