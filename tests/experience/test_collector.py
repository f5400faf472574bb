from functools import partial

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import tropism as tp
from tests.probes import Counter, Noise, Probe, build, shake


def collector(env, **settings):
    learner = build("ppo", env, **settings)
    shake(learner.policy)
    return learner.collector


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "MountainCar-v0"])
def test_the_one_kernel_rollout_is_the_step_by_step_rollout_on_gymnasiums_own(env):
    native, python = (collector(env, backend=b, num_envs=3, max_episode_steps=15) for b in ("native", "sync"))
    for _ in range(2):
        fast, slow = native.collect(20), python.collect(20)
        np.testing.assert_allclose(fast.inputs.obs["obs"], slow.inputs.obs["obs"], atol=1e-4)
        np.testing.assert_allclose(fast.final_obs["obs"], slow.final_obs["obs"], atol=1e-4)
        np.testing.assert_allclose([fast.rewards, fast.log_probs], [slow.rewards, slow.log_probs], atol=1e-3)
        np.testing.assert_array_equal(fast.ends, slow.ends)
        np.testing.assert_allclose([e[:2] for e in fast.episodes], [e[:2] for e in slow.episodes], atol=1e-3)


def test_no_transition_spans_two_episodes():
    rollout = collector(partial(Counter, 3), num_envs=2).collect(7)
    transitions = rollout.transitions()
    assert (transitions.next_obs["obs"] - transitions.obs["obs"] == [1, 0]).all()
    assert [episode[:2] for episode in rollout.episodes] == [(3.0, 3)] * 4


def test_actions_are_stored_unclipped():
    rollout = collector(partial(Probe, action_space=Box(0, 1, (2,))), initial_std=3).collect(20)
    assert np.abs(rollout.actions).max() > 2


@pytest.mark.parametrize("fused", [True, False])
def test_sampling_follows_the_probabilities_and_never_picks_an_illegal_action(fused):
    rollout = collector(partial(Noise, action_space=Discrete(6), masks=True), fused=fused).collect(100)
    assert np.take_along_axis(rollout.obs["action_mask"], rollout.actions.astype(int), 2).all()
    rollout = collector(partial(Probe, 1000, action_space=Discrete(3)), fused=fused, num_envs=40, hidden=()).collect(
        100
    )
    for action in range(3):
        taken = rollout.actions[..., 0] == action
        assert taken.mean() == pytest.approx(np.exp(rollout.log_probs[taken][0]), abs=0.025)


def test_a_category_outside_its_space_is_named():
    class Stray(Probe):
        def observe(self, t):
            return t

    with pytest.raises(tp.TropismError, match=r"gave 3 in the observation.*environment 0, at step 3"):
        collector(partial(Stray, 9, observation_space=Discrete(3))).collect(5)


@pytest.mark.parametrize("core", ["rnn", "gru", "lstm"])
@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_the_one_kernel_rollout_carries_a_core_as_the_step_by_step_one_does(env, core, monkeypatch):
    settings = {"core": core, "reward_input": True, "num_envs": 3, "max_episode_steps": 15}
    native, plain = collector(env, **settings), collector(env, fused=False, **settings)
    monkeypatch.setattr(native, "_fill", None)
    for _ in range(2):
        fast, slow = native.collect(10), plain.collect(10)
        np.testing.assert_allclose(fast.states, slow.states, atol=1e-3)
        np.testing.assert_allclose([fast.rewards, fast.log_probs], [slow.rewards, slow.log_probs], atol=1e-3)
        np.testing.assert_array_equal(fast.ends, slow.ends)
