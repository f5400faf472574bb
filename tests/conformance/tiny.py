"""The smallest run of each learner that still learns, and what it means for two of them to be the same."""

import numpy as np
import torch
from gymnasium.spaces import flatten

import tropism as tp
from tropism import storage

_COMMON = {"hidden": (8,), "core_size": 4, "cnn": "small", "eval_every": 0, "eval_episodes": 2, "threads": 1}
_GRADIENT = _COMMON | {"num_envs": 2, "rollout_steps": 8, "steps": 64}
_OFF_POLICY = _GRADIENT | {"rollout_steps": 4, "steps": 40, "minibatch_size": 8, "warmup_steps": 16, "replay_size": 200}
_EVOLUTION = _COMMON | {"population": 6, "steps": 80}
SETTINGS = {
    "ppo": _GRADIENT | {"minibatch_size": 8, "epochs": 2},
    "a2c": _GRADIENT,
    "sac": _OFF_POLICY,
    "dqn": _OFF_POLICY,
    "es": _EVOLUTION,
    "ars": _EVOLUTION,
    "cem": _EVOLUTION | {"elite_fraction": 0.5},
}
DISCRETE = [algo for algo in SETTINGS if algo != "sac"]
CONTINUOUS = [algo for algo in SETTINGS if algo != "dqn"]
GRADIENT, EVOLUTION = ["ppo", "a2c", "sac", "dqn"], ["es", "ars", "cem"]


def start(algo, env, **options):
    return tp.Run(algo, env, **SETTINGS[algo] | options)


def train(algo, env, **options):
    return start(algo, env, **options).finish()


def weights(module):
    return {name: value.clone() for name, value in module.state_dict().items()}


def learned(folder):
    """Everything that a run's checkpoint holds of its learner: critics, optimisers, replay and generators too."""
    return storage.load(folder / "checkpoint.safetensors", "checkpoint")["agent"]


def differences(first, second, path=""):
    """Where two trees are not the same, bit for bit."""
    if isinstance(first, dict) and isinstance(second, dict) and first.keys() == second.keys():
        return [found for key in first for found in differences(first[key], second[key], f"{path}/{key}")]
    if isinstance(first, list | tuple) and isinstance(second, list | tuple) and len(first) == len(second):
        return differences(dict(enumerate(first)), dict(enumerate(second)), path)
    same = np.array_equal(first, second) if isinstance(first, np.ndarray | torch.Tensor) else first == second
    return [] if same else [path]


def play(policy, env, seed=0, greedy=True):
    """The actions of one episode, through `policy.act`."""
    (obs, info), state, reward, over, actions = env.reset(seed=seed), None, 0.0, False, []
    while not over:
        action, state = policy.act(obs, state, greedy=greedy, mask=info.get("action_mask"), reward=reward)
        assert env.action_space.contains(action)
        obs, reward, terminated, truncated, info = env.step(action)
        over = terminated or truncated
        actions.append(flatten(env.action_space, action) if isinstance(action, dict | tuple) else action)
    return np.array(actions)
