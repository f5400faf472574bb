"""The least memory that a run will need, worked out from its settings before any of it is allocated.

Every figure is a lower bound, so that no run which fits is refused. What cannot be known counts as nothing: the insides
of an environment, a user's modules, and whatever a user's learner keeps.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from tropism import headroom
from tropism.actions import Actions
from tropism.envs.task import Task
from tropism.experience.replay import least_rows
from tropism.learners.evolution.settings import EvolutionSettings
from tropism.learners.gradient_settings import GradientSettings, OffPolicySettings
from tropism.nets import lookup
from tropism.nets.observer import Observer
from tropism.runs.config import Objects
from tropism.settings import Settings
from tropism.threads import cores

# In bytes.
_FLOAT = 4
_EPISODE = 160  # the Python objects that report one
_ENVIRONMENT = 500  # one that is a Python object
_THREAD = 50_000
_WORKER = 20_000_000  # an interpreter with NumPy and Gymnasium

_GATES = {"none": 0, "rnn": 1, "gru": 3, "lstm": 4}
_OBSERVATION_SIZES = ("frame_stack", "image_size", "max_items")
_USUAL = {"image_size": (84, 84), "critic_hidden": (64, 64)}  # for those whose default is None


class Part(NamedTuple):
    size: int  # in bytes
    what: str
    settings: tuple[str, ...]  # those that it grows with


def check_memory(settings: Settings, task: Task, objects: Objects, resumed: bool = False) -> None:
    """Refuse a run that cannot fit, and name the setting that is most to blame."""
    run = Footprint(settings, task, objects)
    own = list(run.parts())
    for parts, processes in (own, False), ([*own, run.workers()], True):
        largest = max(parts)
        names = _culprits(settings, largest)
        value = getattr(settings, names[0])
        shown = f"{value:,}" if isinstance(value, int) else value
        cure = f"Lower {' or '.join(names)}."
        if resumed and names[0] not in ("threads", "workers", "eval_episodes"):  # the others cannot change now
            cure = "Free some memory, resume on a larger machine, or start a smaller run with init_from."
            cure += " If you are extending the run, ask for fewer steps." * ("replay_size" in names)
        cure = f"Most of it is for {largest.what}. {cure}"
        headroom.ensure(sum(part.size for part in parts), f"With {names[0]}={shown}, this run", cure, processes)


def _culprits(settings: Settings, part: Part) -> list[str]:
    """The part's settings that are above their defaults, the farthest first, and its first setting in any case."""
    excess = {name: _excess(settings, name) for name in part.settings}
    named = [name for name in excess if excess[name] or name == part.settings[0]]
    return sorted(named, key=lambda name: -excess[name])


def _excess(settings: Settings, name: str) -> float:
    """How far a setting is above its default, as the logarithm of their ratio. Unset or not above it: 0."""
    if (field := type(settings).model_fields.get(name)) is None or not (value := getattr(settings, name)):
        return 0.0
    usual = (isinstance(field.default, int | tuple) and field.default) or _USUAL.get(name, 1)
    size, usual_size = (max(1, sum(each) if isinstance(each, tuple | list) else each) for each in (value, usual))
    return max(0.0, math.log(size) - math.log(usual_size))


class Footprint:
    def __init__(self, settings: Any, task: Task, objects: Objects) -> None:
        self.settings, self.task, self.objects = settings, task, objects
        self.observer, self.actions = Observer(task.observation_space, settings), Actions(task.action_space)
        self.evolves = isinstance(settings, EvolutionSettings)
        self.envs = task.num_envs or settings.num_envs
        if self.evolves:  # it plays its members in chunks, which it keeps small
            self.envs = 1
        leaves = self.observer.observations.leaves.values()
        observation = sum(math.prod(leaf.shape) * np.dtype(leaf.dtype).itemsize for leaf in leaves)
        state = {"none": 0, "lstm": 2}.get(settings.core, 1) * settings.core_size
        self.step = observation + _FLOAT * (self.actions.size + state + 2)  # as a rollout or the replay keeps it
        self.core = ("core_size",) if settings.core != "none" else ()

    def parts(self) -> Iterator[Part]:
        """What the run's own process holds."""
        settings = self.settings
        yield from self._networks()
        yield from self._curiosity()
        yield Part((settings.threads or 1) * _THREAD, "threads", ("threads",))
        if settings.backend == "envpool":
            yield Part(min(settings.workers or 1, self.envs) * _THREAD, "EnvPool's threads", ("workers",))
        if settings.eval_every != 0 and (self.task.num_envs is None or self.objects.eval_env is not None):
            yield Part((settings.eval_episodes or 0) * _EPISODE, "an evaluation's results", ("eval_episodes",))
        if self.evolves:
            episodes = settings.population * settings.episodes_per_member
            yield Part(episodes * _EPISODE, "a generation's results", ("population", "episodes_per_member"))
            return
        in_python = settings.backend == "sync" and self.task.num_envs is None
        yield Part(
            self.envs * (self.step + _ENVIRONMENT * in_python), "environments", ("num_envs", *_OBSERVATION_SIZES)
        )
        if isinstance(settings, GradientSettings):
            yield from self._experience(settings)

    def workers(self) -> Part:
        """What other processes on this machine hold."""
        settings, count = self.settings, 0
        if settings.backend == "process" and not self.evolves:
            count = min(settings.workers or cores(), self.envs)
        elif settings.backend == "ray" and settings.ray_address is None:
            count = settings.workers or 1
            count = count if self.evolves and not settings.curiosity else min(count, self.envs)
        return Part(count * _WORKER, "worker processes", ("workers",))

    def _experience(self, settings: Any) -> Iterator[Part]:
        steps, sizes = (
            self.envs * settings.rollout_steps,
            ("rollout_steps", "num_envs", *self.core, *_OBSERVATION_SIZES),
        )
        # Beside each step lie its noise, its probability and its discounted sum.
        yield Part(steps * (self.step + 4 * _FLOAT), "a rollout", sizes)
        if not isinstance(settings, OffPolicySettings):
            return  # an on-policy minibatch is part of the rollout, and the kernels take it a few rows at a time
        rows = least_rows(settings.replay_size, self.envs, 1 if settings.minutes else settings.steps)
        columns = ("num_envs",) if self.envs > settings.replay_size else ()  # each has a few rows at the least
        what = f"the replay, which holds up to {rows * self.envs:,} steps of {self.step:,} bytes"
        yield Part(rows * self.envs * self.step, what, ("replay_size", *columns, *self.core, *_OBSERVATION_SIZES))
        if settings.steps > settings.warmup_steps:
            units = sum(settings.hidden) if settings.device == "cpu" and self.objects.network is None else 0
            drawn = self.step if settings.core == "none" else 2 * _FLOAT  # a window has one state for all its steps
            yield Part(settings.minibatch_size * (drawn + units * _FLOAT), "a minibatch", ("minibatch_size", "hidden"))

    def _networks(self) -> Iterator[Part]:
        settings, objects = self.settings, self.objects
        copies = 1  # of each weight
        if self.evolves:
            copies = 4  # the policy's, the search's mean, and the float64 sum of an update
        elif isinstance(settings, GradientSettings) and settings.device == "cpu":
            copies = 2 if objects.optimizer else 4  # with its gradient, and Adam's two moments
        if objects.network is None:
            weights = self._encoder()[1] + self._weights(settings, self.actions.width)
            yield Part(weights * copies * _FLOAT, "the policy's weights", ("hidden", *self.core, *_OBSERVATION_SIZES))
        if isinstance(settings, GradientSettings) and objects.critic is None:
            if isinstance(settings, OffPolicySettings):
                copies += 1  # the targets
            twins = 2 if isinstance(settings, OffPolicySettings) and settings.core == "none" else 1
            size = twins * self._weights(settings.for_critic(), 1) * copies * _FLOAT
            name = "hidden" if settings.critic_hidden is None else "critic_hidden"
            yield Part(size, "the critic's weights", (name, *self.core))

    def _encoder(self) -> tuple[int, int]:
        """The features that the encoder gives, and its weights. `nets/images.py` has the strides."""
        if self.objects.encoder is not None or self.objects.network is not None:
            return 1, 0
        features, weights = self.observer.vector_size + len(self.observer.ids) * (lookup.WIDTH - 1), 0
        for path, layout in self.observer.images.items():
            shape = self.observer.observations.leaves[path].shape
            height, width = shape[:2] if layout == "hwc" else shape[-2:]
            if self.settings.cnn == "nature":
                features += self.settings.cnn_features
                weights += self.settings.cnn_features * 64 * max(0, (height - 28) // 8) * max(0, (width - 28) // 8)
            else:
                features += 32 * (height // 16) * (width // 16)
        return features, weights

    def _weights(self, settings: Any, outputs: int) -> int:
        """Those of the layers after the encoder."""
        sizes, recurrent = [self._encoder()[0], *settings.hidden, outputs], 0
        if settings.core != "none":
            first = 1 + bool(settings.hidden)
            before, units = sizes[:first], settings.core_size
            recurrent = _dense(before) + _GATES[settings.core] * units * (before[-1] + units)
            sizes = [units + settings.core_skip * before[-1], *sizes[first:]]
        return self._table() + recurrent + _dense(sizes)

    def _table(self) -> int:
        """The weights with which a network looks ids up."""
        if not self.observer.ids or self.objects.encoder is not None:
            return 0
        return lookup.table_rows(self.observer.ids) * lookup.WIDTH

    def _curiosity(self) -> Iterator[Part]:
        settings = self.settings
        if settings.curiosity:
            from tropism.curiosity.embedding import WIDTH

            features = settings.curiosity_features
            numbers = features * WIDTH * (4 if settings.device == "cpu" else 1)
            if settings.curiosity == "e3b":  # a covariance matrix for each environment, and an empty one
                numbers += (self.envs + 1) * features**2
            yield Part(numbers * _FLOAT, "the curiosity bonus", ("curiosity_features", "num_envs"))


def _dense(sizes: list[int]) -> int:
    return sum(inputs * outputs for inputs, outputs in pairwise(sizes))
