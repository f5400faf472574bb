"""A task's channels are named in one frame, and a policy may see a stack of them."""

import gymnasium as gym

import tropism as tp
from tests.conformance import tiny


def pendulum():
    env = gym.make("Pendulum-v1", max_episode_steps=4)
    env.unwrapped.channels = {"speed": slice(2, 3)}
    return env


def test_a_channel_is_perturbed_in_every_frame(tmp_path):
    with tiny.start("ppo", pendulum, frame_stack=3, fused=False, out=tmp_path) as run:
        effect = tp.analysis.perturb(run.policy, tp.make_env(tmp_path, env=pendulum), tp.analysis.Silence("speed"))
    assert (effect.perturbed.observations == 0).all((0, 1)).tolist() == [False, False, True] * 3
