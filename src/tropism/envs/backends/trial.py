"""A few random steps on an environment of its own, to find out whether worker processes would pay."""

import os
import time
import zlib
from contextlib import closing
from functools import partial
from itertools import pairwise

import numpy as np
import psutil

from tropism.actions import Actions
from tropism.envs.backends.sync import SyncBatch
from tropism.envs.recipe import Recipe
from tropism.envs.stepping import WORTH_HANDING_OVER
from tropism.errors import TropismError
from tropism.settings import Settings
from tropism.spaces import MASK, Obs
from tropism.threads import cores
from tropism.workers.process import call_in_worker

_TRIAL_STEPS = 16
_SHORT_RUN = 5_000  # steps; a run this short is not worth a trial
_ROUND_TRIP = 200e-6  # seconds that workers add to each step of the batch where the parent acts, with a margin
_HANDOVER = 3e-3  # seconds that they add to each rollout where they act for themselves
_LOOP = 100e-6  # seconds of acting, checking and recording in each step, which every worker that acts repeats
_MOST_EXTRA_WORK = 0.4  # as a share of the work of `sync`. It is all loss if other work takes the cores in mid-run
_WORTH_STARTING = 5.0  # seconds that workers must save over the run
_TIME_SLICE = 4e-3  # seconds that a worker may wait for a core that other work holds


def random_actions(
    actions: Actions, obs: Obs, rng: np.random.Generator, numbers: np.ndarray | None = None
) -> np.ndarray:
    """A legal action for each observation, drawn evenly. Its raw `numbers` are drawn from [-1, 1], unless given."""
    rows = len(next(iter(obs.values())))
    scores = np.where(obs[MASK], rng.random((rows, actions.logits)), -1) if actions.choices else np.zeros((rows, 0))
    chosen = [scores[:, first:last].argmax(1) for first, last in pairwise(actions.edges)]
    numbers = rng.uniform(-1, 1, (rows, actions.dimensions)) if numbers is None else numbers
    return actions.decode(np.column_stack([*chosen, numbers]))


def _trial(recipe: Recipe) -> tuple[float, int]:
    """The median seconds of a step, and a checksum of everything that came back."""
    rng, seconds, checksum = np.random.default_rng(0), [], 0
    with closing(SyncBatch(recipe, 1, recipe.name)) as batch:
        actions, obs = Actions(batch.envs[0].action_space), batch.reset_one(0)
        for number in range(_TRIAL_STEPS):
            action, start = random_actions(actions, obs, rng), time.perf_counter()
            step = batch.step(action)
            seconds.append(time.perf_counter() - start)
            for array in (*obs.values(), *step.obs.values(), step.reward, step.terminated, step.truncated):
                checksum = zlib.crc32(array.tobytes(), checksum)
            obs = batch.reset_one(number) if step.ended[0] else step.obs
    return float(np.median(seconds)), checksum


def idle_cores() -> float:
    """How many of the cores that this process may use are free, over a tenth of a second."""
    used = psutil.cpu_percent(0.1, percpu=True)
    ours = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(used))
    return sum(1 - percent / 100 for core, percent in enumerate(used) if core in ours)


def _worth_it(seconds: float, settings: Settings, workers: int, rollout_steps: int) -> bool:
    """Whether workers gain much on idle cores and lose little on busy ones, if one environment steps in `seconds`."""
    stepping, acting = seconds * settings.num_envs, rollout_steps >= WORTH_HANDING_OVER
    waiting = _HANDOVER / rollout_steps if acting else _ROUND_TRIP
    saved = (stepping * (1 - 1 / workers) - waiting) * settings.steps / settings.num_envs
    if saved < _WORTH_STARTING or waiting + _LOOP * acting > _MOST_EXTRA_WORK * (stepping + _LOOP):
        return False
    # This is by the step even for workers that are to act, since kernels may turn out not to run the policy.
    return stepping >= _TIME_SLICE or idle_cores() >= workers - 0.5


def workers_pay(recipe: Recipe, rollout_steps: int = 1) -> bool:
    """Whether `process` would be faster than `sync` over the whole run, and give the same results.

    `rollout_steps` is how many steps at a time the workers are expected to take by themselves.

    It would not give the same where the environment cannot be pickled, or leans on state that only this process has,
    such as a module's variable that the user has set. So the trial is repeated in a worker, and must come out equal.
    """
    settings = recipe.settings
    workers = min(settings.workers or cores(), cores(), settings.num_envs)
    if workers < 2 or settings.steps < _SHORT_RUN:
        return False
    try:
        seconds, checksum = _trial(recipe)
        if not _worth_it(seconds, settings, workers, rollout_steps):
            return False
        return call_in_worker(partial(_trial, recipe), "The trial worker", settings.worker_timeout)[1] == checksum
    except TropismError:  # if the fault is the environment's own, training will meet it and report it
        return False
