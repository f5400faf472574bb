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
from tropism.learners.ppo import PPOSettings
from tropism.settings import Settings

_GROWTH, _LEAST_GROWTH = 64, 8  # of the budget, unless it is given; and the least for which anything else grows
_MOST_COPIES, _MOST_NUMBERS = 4096, 2**26  # the latter in a rollout's observations
_SIZES = {"num_envs", "rollout_steps", "minibatch_size", "population"}


def grown(usual: Settings, usual_steps: int, task: Task, given: Collection[str]) -> dict[str, Any]:
    """Where a GPU steps the task, a run has the iterations that it would have on a CPU, and each is larger.

    `usual` are the settings for a CPU, whose budget is `usual_steps` unless the user has `given` one.
    """
    if not isinstance(usual, PPOSettings | EvolutionSettings):  # A2C needs more iterations with a thousand copies
        return {}
    if (
        usual.curiosity
        or not (usual.fused and _names_a_gpu(usual.device))
        or _SIZES & {*given}
        or not steps_on_gpu(task)
    ):
        return {}
    most = usual.steps / usual_steps if "steps" in given else _GROWTH
    name, copies = ("num_envs", usual.num_envs) if isinstance(usual, PPOSettings) else ("population", usual.population)
    if isinstance(usual, PPOSettings):
        most = min(most, _MOST_NUMBERS / (copies * usual.rollout_steps * math.prod(task.observation_space.shape or ())))
    if (factor := 2 ** math.floor(math.log2(min(most, _MOST_COPIES / copies)))) < _LEAST_GROWTH:
        return {}
    found: dict[str, Any] = {name: factor * copies} | ({} if usual.minutes else {"steps": factor * usual_steps})
    if isinstance(usual, PPOSettings):  # gradients with so little noise can be fewer, and go further
        found |= {"rollout_steps": usual.rollout_steps, "minibatch_size": factor * copies * usual.rollout_steps // 8}
        found |= {"epochs": 4, "lr": usual.lr if usual.init_from else max(usual.lr, 3e-3)}
    return found


def _names_a_gpu(name: str) -> bool:
    with suppress(RuntimeError):  # the run will refuse it
        return is_gpu(torch.device(name))
    return False
