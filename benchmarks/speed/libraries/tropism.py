"""Tropism. The same-work settings are all given, so that no preset changes the work."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import cycle

import numpy as np
import torch
from torch import nn

import tropism as tp
from benchmarks.speed.networks import mlp
from benchmarks.speed.referee import Referee
from benchmarks.speed.workloads import ES, PPO, RACES, SAC, Stepping
from tropism.envs.task import Task
from tropism.policy import Inputs, Policy
from tropism.settings import Settings
from tropism.spaces import ROOT

_PLAIN = {"steps": 10**12, "eval_every": 0, "normalize_obs": False, "lr_schedule": "constant"}


def ppo(work: PPO, backend: str = "native", own_modules: bool = False) -> Iterator[int]:
    torch.manual_seed(0)
    modules = {"network": mlp([4, *work.hidden, 2], nn.Tanh), "critic": mlp([4, *work.hidden, 1], nn.Tanh)}
    settings = {"activation": "tanh", "layer_norm": False, "critic_hidden": None, "normalize_reward": False}
    settings |= {"target_kl": None, "recompute_advantages": False, "backend": backend}
    run = tp.Run("ppo", work.env, **vars(work), **_PLAIN, **settings, **(modules if own_modules else {}))
    return _train(run)


def sac(work: SAC) -> Iterator[int]:
    settings = {"num_envs": 1, "updates_per_step": 1, "activation": "relu", "layer_norm": False, "critic_hidden": None}
    settings |= {"critic_layer_norm": False, "n_step": 1, "learn_temperature": True}
    return _train(tp.Run("sac", work.env, **vars(work), **_PLAIN, **settings), work.warmup_steps)


def es(work: ES) -> Iterator[int]:
    settings = {"activation": "relu", "layer_norm": True, "greedy": False, "noise_rank": None, "episodes_per_member": 1}
    return _train(tp.Run("es", work.env, **vars(work), **_PLAIN, **settings))


def _train(run: tp.Run, warmup_steps: int = 0) -> Iterator[int]:
    with run:
        counted = 0
        for report in run:
            if report.steps > warmup_steps:
                yield report.steps - counted
                counted = report.steps


def stepping(work: Stepping) -> Iterator[int]:
    task, slots = Task(work.env, Settings(backend=work.backend)), np.arange(work.num_envs)
    shape = (task.max_episode_steps, work.num_envs, *task.action_space.shape)
    episode = np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)
    with closing(task.open(work.num_envs)) as batch:
        for time, actions in cycle(enumerate(episode)):
            if time == 0:
                batch.reset(slots, slots)
            batch.step(actions)
            yield work.num_envs


def race(name: str, seed: int, referee: Referee) -> None:
    """With the presets. A short run that is thrown away loads the kernels first, as `import` loads a peer's code."""
    task = RACES[name]
    env, memory = ("tropism/PendulumNoVel-v0", {"core": "lstm"}) if task.hide_velocity else (task.env, {})
    make_run = partial(tp.Run, task.algo, env, seed=seed, eval_every=0, threads=1, **memory)
    with make_run() as run:
        warmup_steps = getattr(run.settings, "warmup_steps", 0)
        while run.steps <= warmup_steps:
            next(run)
        next(run)
    with make_run() as run:
        referee.start()
        for report in run:
            if referee.check(report.steps, partial(act, run.policy), last=run.finished):
                break


@torch.no_grad()
def act(policy: Policy, obs: np.ndarray, state):
    """`policy.act`, for a batch."""
    size = len(obs)
    hidden, raw = state or (policy.initial_state(size), torch.zeros(1, size, policy.actions.size))
    inputs = Inputs({ROOT: obs[None]}, torch.full((1, size), state is None), raw, torch.zeros(1, size))
    params, _, hidden = policy(inputs.tensors(policy.device), hidden)
    raw = policy.head.mode(params)
    return policy.actions.decode(raw[0].numpy()), (hidden, raw)
