"""How a run's defaults grow on a GPU."""

import math
from collections.abc import Collection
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
from tropism.runs.config import Objects
from tropism.runs.footprint import Footprint
from tropism.settings import Settings

_GROWTH, _LEAST_GROWTH = 64, 8  # of the budget, unless it is given; and the least for which anything else grows
_MOST_COPIES, _MOST_NUMBERS = 4096, 2**26  # the latter in a rollout's observations
_SIZES = {"num_envs", "rollout_steps", "minibatch_size", "population"}


def grown(usual: Settings, usual_steps: int, task: Task, given: Collection[str], own_modules: bool) -> dict[str, Any]:
    """Where a GPU steps the task, a run has the iterations that it would have on a CPU, and each is larger.

    `usual` are the settings for a CPU, whose budget is `usual_steps` unless the user has `given` one.
    """
    if not isinstance(usual, PPOSettings | EvolutionSettings):  # A2C needs more iterations with a thousand copies
        return {}
    if usual.init_from:  # one large rollout would move the observations' statistics from under a trained policy
        return {}
    if usual.curiosity or not (usual.fused and _names_a_gpu(usual.device)) or _SIZES & {*given}:
        return {}
    if not steps_on_gpu(task) or (own_modules and isinstance(usual, EvolutionSettings)):  # vmap may not run them
        return {}
    most = usual.steps / usual_steps if "steps" in given else _GROWTH
    if isinstance(usual, PPOSettings):
        name, copies, steps = "num_envs", usual.num_envs, usual.rollout_steps
    else:
        name, copies, steps = "population", usual.population, MOST_STEPS_AT_ONCE
        most = min(most, MOST_GPU_WEIGHTS / (copies * Footprint(usual, task, Objects()).policy_weights()))
    most = min(most, _MOST_NUMBERS / (copies * steps * math.prod(task.observation_space.shape or ())))
    if (factor := 2 ** math.floor(math.log2(min(most, _MOST_COPIES / copies)))) < _LEAST_GROWTH:
        return {}
    found: dict[str, Any] = {name: factor * copies} | ({} if usual.minutes else {"steps": factor * usual_steps})
    if isinstance(usual, PPOSettings):  # gradients with so little noise can be fewer, and go further
        found |= {"rollout_steps": usual.rollout_steps, "minibatch_size": factor * copies * usual.rollout_steps // 8}
        found |= {"epochs": 4, "lr": max(usual.lr, 3e-3)}
    return found


def _names_a_gpu(name: str) -> bool:
    with suppress(RuntimeError):  # the run will refuse it
        return is_gpu(torch.device(name))
    return False
