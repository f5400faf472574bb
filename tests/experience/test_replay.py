from functools import partial
from itertools import cycle

import numpy as np
import pytest
from gymnasium.spaces import Box
from gymnasium.vector import SyncVectorEnv, VectorWrapper
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.probes import Counter, build


def filled(lengths, capacity, rollouts, idle=False, **options):
    """Odd lengths terminate and even ones are cut. With `idle`, each reset takes a step of its own."""
    makers = [
        partial(Counter, n, action_space=Box(-1, 1, (1,)), ending="terminated" if n % 2 else "truncated")
        for n in lengths
    ]
    order = cycle(makers)
    env = VectorWrapper(SyncVectorEnv(makers)) if idle else lambda: next(order)()
    learner = build("sac", env, num_envs=len(lengths), replay_size=capacity, hidden=(2,), backend="sync", **options)
    collected = [learner.loop.collector.collect(steps) for steps in rollouts]
    for rollout in collected:
        learner.loop.replay.add(rollout)
    return learner.loop.replay, collected


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=3),
    st.integers(3, 80),
    st.lists(st.integers(1, 25), min_size=1, max_size=4),
    st.sampled_from([None, 1, 4]),
    st.booleans(),
)
def test_a_window_is_an_unbroken_stretch_of_one_episode(lengths, capacity, rollouts, length, idle):
    replay, collected = filled(lengths, capacity, rollouts, idle)
    truth = {}
    for rollout in collected:
        for t, b in np.argwhere(rollout.live):
            truth[tuple(rollout.obs["obs"][t, b])] = rollout.actions[t, b, 0], rollout.ends.terminated[t, b]
    windows = replay.sequences(np.random.default_rng(0), 30, length, burn_in=2)
    obs, valid = windows.inputs.obs["obs"], windows.valid
    assert windows.trained.any(0).all() and not (windows.trained & ~valid).any()
    assert (obs[1:] - obs[:-1] == [1, 0])[valid].all()  # the true last observation too
    assert (windows.inputs.last_reward[1:] == obs[:-1, :, 0])[valid].all()
    assert (windows.ages[:-1] == obs[:-1, :, 0])[valid].all()
    assert (windows.inputs.starts[0] == (obs[0, :, 0] == 0)).all()
    for t, n in np.argwhere(valid):
        assert (windows.inputs.last_action[t + 1, n, 0], windows.terminated[t, n]) == truth[tuple(obs[t, n])]


def test_every_step_is_drawn_about_equally_often():
    replay, _ = filled([1, 10], 1000, [20])
    windows = replay.transitions(np.random.default_rng(0), 20_000, lookahead=3)
    _, counts = np.unique(windows.inputs.obs["obs"][0], axis=0, return_counts=True)
    assert len(counts) == 40 and counts == pytest.approx(500, rel=0.2)
    assert windows.trained[0].all() and not windows.trained[1:].any()


def test_a_window_carries_the_state_that_acting_had_and_burns_in_only_in_mid_episode():
    replay, (rollout,) = filled([40], 1000, [40], core="lstm", core_size=3)
    windows = replay.sequences(np.random.default_rng(0), 100, 5, burn_in=3)
    first = windows.ages[0]
    np.testing.assert_array_equal(windows.state, rollout.states[first, 0])
    assert windows.trained[0, first == 0].all() and (first == 0).any()
    assert not windows.trained[:3, first > 0].any() and windows.trained[3].all()


def test_whole_episodes_come_whole():
    replay, _ = filled([3, 6], 1000, [12])
    windows = replay.sequences(np.random.default_rng(0), 20, None, burn_in=0)
    assert windows.inputs.starts[0].all() and set(windows.trained.sum(0)) == {3, 6}
