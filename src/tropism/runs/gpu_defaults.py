"""How a run's defaults grow on a GPU."""

import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import torch

from tropism.devices import is_gpu
from tropism.envs.on_gpu import steps_on_gpu
from tropism.envs.task import Task
from tropism.learners.evolution import EvolutionSettings
from tropism.learners.evolution.arena import MOST_GPU_WEIGHTS
from tropism.learners.evolution.on_gpu import MOST_STEPS_AT_ONCE
from tropism.learners.ppo import PPOSettings
from tropism.policy import Policy
from tropism.settings import Settings

_GROWTH, _LEAST_GROWTH = 64, 8  # of the budget, unless it is given; and the least for which anything else grows
_MOST_COPIES, _MOST_NUMBERS = 4096, 2**26  # the latter in a rollout's observations


def grown(
    present: Settings, usual: Mapping[str, Any], task: Task, given: Collection[str], own_modules: bool
) -> dict[str, Any]:
    """Where a GPU steps the task, a run has the iterations that it would have on a CPU, and each is larger.

    `present` are the settings that a CPU would have, and `usual` those that it would have if none were `given`.
    """
    if not isinstance(present, PPOSettings | EvolutionSettings):  # A2C needs more iterations with a thousand copies
        return {}
    if present.init_from:  # one large rollout would move the observations' statistics from under a trained policy
        return {}
    if present.curiosity or not (present.fused and _names_a_gpu(present.device) and steps_on_gpu(task)):
        return {}
    if isinstance(present, PPOSettings):
        name, rollout = "num_envs", usual["num_envs"] * usual["rollout_steps"]
        if "minibatch_size" in given or ("rollout_steps" in given and name not in given):
            return {}
        most = present.num_envs * present.rollout_steps / rollout if name in given else _most_copies(present, task)
    else:
        if own_modules:  # vmap may not run them
            return {}
        name = "population"
        most = present.population / usual[name] if name in given else _most_members(present, task)
    if "steps" in given:
        most = min(most, present.steps / usual["steps"])
    elif name not in given:
        most = min(most, _GROWTH)
    if (factor := 2 ** math.floor(math.log2(most))) < _LEAST_GROWTH:
        return {}
    found: dict[str, Any] = {name: factor * usual[name]}
    if not present.minutes:
        found["steps"] = factor * usual["steps"]
    if isinstance(present, PPOSettings):  # gradients with so little noise can be fewer, and go further
        found |= {"rollout_steps": present.rollout_steps, "minibatch_size": factor * rollout // 8}
        found |= {"epochs": 4, "lr": max(present.lr, 3e-3)}
    return found


def _most_copies(settings: PPOSettings, task: Task) -> float:
    """As a multiple of the usual."""
    return _room(task, settings.rollout_steps) / settings.num_envs


def _most_members(settings: EvolutionSettings, task: Task) -> float:
    with torch.device("meta"):  # which gives it no memory, and draws no numbers
        policy = Policy(task.observation_space, task.action_space, settings)
    weights = sum(each.numel() for each in policy.parameters())
    return min(_room(task, MOST_STEPS_AT_ONCE), MOST_GPU_WEIGHTS / weights) / settings.population


def _room(task: Task, steps: int) -> float:
    return min(_MOST_COPIES, _MOST_NUMBERS / (steps * math.prod(task.observation_space.shape or ())))


def _names_a_gpu(name: str) -> bool:
    with suppress(RuntimeError):  # the run will refuse it
        return is_gpu(torch.device(name))
    return False
