"""Runs that take a moment, and ways to compare them."""

import json

import torch

import tropism as tp

PPO = {"num_envs": 2, "rollout_steps": 16, "minibatch_size": 16, "epochs": 2, "hidden": (8,), "eval_episodes": 2}
ITERATION = 32


def start(env="CartPole-v1", iterations=6, **options):
    return tp.Run("ppo", env, **PPO | {"steps": iterations * ITERATION} | options)


def train(env="CartPole-v1", iterations=6, **options):
    return start(env, iterations, **options).finish()


def flags(**changes):
    values = PPO | {"hidden": 8, "steps": 4 * ITERATION} | changes
    return [f"--{name.replace('_', '-')}={value}" for name, value in values.items()]


def same_weights(first, second):
    first, second = first.state_dict(), second.state_dict()
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def reports(folder):
    """The lines of metrics.jsonl, less the clock."""
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [{name: value for name, value in json.loads(line).items() if name != "train_seconds"} for line in lines]
