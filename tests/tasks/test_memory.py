import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import tropism  # noqa: F401 (registers the tasks)


@pytest.mark.filterwarnings("ignore:.*(Box|infinity)")
@pytest.mark.parametrize(("name", "full", "kept"), [("CartPole", "v1", [0, 2]), ("Pendulum", "v1", [0, 1])])
def test_the_no_vel_tasks_are_the_originals_without_velocities(name, full, kept):
    hidden, original = gym.make(f"tropism/{name}NoVel-v0", render_mode="rgb_array"), gym.make(f"{name}-{full}")
    check_env(hidden.unwrapped, skip_render_check=True)
    assert np.array_equal(hidden.reset(seed=1)[0], original.reset(seed=1)[0][kept])
    action = original.action_space.sample()
    assert np.array_equal(hidden.step(action)[0], original.step(action)[0][kept])
    assert hidden.render().ndim == 3


@pytest.mark.parametrize("discrete", [False, True])
def test_the_delayed_cue_pays_only_for_remembering(discrete):
    env = gym.make("tropism/DelayedCue-v0", discrete=discrete)
    check_env(env.unwrapped, skip_render_check=True)

    def act(sign):
        return int(sign > 0) if discrete else np.array([sign / 2], np.float32)

    def episode(seed, answer):
        cue = env.reset(seed=seed)[0][0]
        waiting = [env.step(act(cue)) for _ in range(10)]  # acting out the cue leaves no trace of it
        assert [(obs.tolist(), *rest) for obs, *rest in waiting] == [
            ([0, t == 9], 0, False, False, {}) for t in range(10)
        ]
        _, reward, terminated, _, info = env.step(act(answer(cue)))
        assert terminated and info["is_success"] == (reward == 1)
        return reward

    assert all(episode(seed, lambda cue: cue) == 1 for seed in range(20))
    assert abs(np.mean([episode(seed, lambda cue: 1) for seed in range(400)])) < 0.15
