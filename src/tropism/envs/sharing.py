"""Notices copies of an environment that disturb one another, through state that they share.

Training only looks at that state, so a sound environment is never built or stepped for this. If the state moves, it may
be no more than a counter or a cache. So an experiment decides, in a process of its own, which leaves that state alone.
"""

import random
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from weakref import WeakKeyDictionary

import gymnasium as gym
import numpy as np

from tropism.actions import Actions
from tropism.envs.backends.sync import SyncBatch
from tropism.envs.backends.trial import random_actions
from tropism.envs.outside import first_change, variable_of
from tropism.errors import RunError, TropismError
from tropism.workers.process import call_in_worker

_STEPS, _SECONDS = 200, 0.5  # the most that each of the experiment's four plays takes
_PATIENCE = 30.0  # seconds for the whole experiment
_HARMLESS: WeakKeyDictionary[type, set[str]] = WeakKeyDictionary()  # the variables of each class that only keep count


def complaint(name: str, suspect: str | None = None) -> str:
    return (
        f"Copies of {name} share state: one gave different results when another was stepped beside it, so training "
        f"and evaluation would be wrong. {f'Start by looking at `{suspect}`. ' if suspect else ''}The usual causes "
        "are a mutable default argument, a class attribute and a module's variable. Make that state anew in __init__."
    )


def copies_interfere(make: Callable[[], gym.Env], name: str) -> bool:
    """The experiment: play one copy alone, and again with a second stepped in between.

    Only what repeats is evidence. Observations, rewards and endings are judged apart, as one may be noisy.
    """
    generators = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        with closing(SyncBatch(make, 2, name)) as batch:
            alone = _play(batch, 1, _STEPS, _SECONDS)
            beside, alone_again, beside_again = (_play(batch, copies, len(alone[0])) for copies in (2, 1, 2))
    finally:
        random.setstate(generators[0])
        np.random.set_state(generators[1])  # noqa: NPY002
    return any(a == a2 and b == b2 and a != b for a, a2, b, b2 in zip(alone, alone_again, beside, beside_again))


def _play(batch: SyncBatch, copies: int, steps: int, seconds: float = np.inf) -> list[tuple]:
    """The first copy's observations, rewards and endings."""
    actions, deadline, seen = Actions(batch.envs[0].action_space), time.monotonic() + seconds, []
    rngs, latest = [np.random.default_rng(copy) for copy in range(copies)], {}
    for number in range(steps):
        for copy in range(copies):
            seed = 2 * number + copy
            random.seed(seed)  # sharing the global generators does no harm, and must not hide what does
            np.random.seed(seed)  # noqa: NPY002
            if copy not in latest:
                latest[copy] = batch.reset_one(seed, copy)
            step = batch.step(random_actions(actions, latest.pop(copy), rngs[copy]), np.array([copy]))
            if not step.ended[0]:
                latest[copy] = step.obs
            if copy == 0:
                obs = hash(b"".join(leaf.tobytes() for leaf in step.obs.values()))
                seen.append((obs, step.reward.tobytes(), step.ended[0]))
        if time.monotonic() > deadline:
            break
    return list(zip(*seen))


class Sharing:
    """Watches all the batches of one task, so that the experiment is made once."""

    def __init__(self, name: str, kind: type | None = None) -> None:
        """`kind` is the environment's class. What has proved harmless for it is not tried again by later runs."""
        self._name, self._settled = name, False
        self._harmless = _HARMLESS.setdefault(kind, set()) if kind else set()

    def watch(self, make: Callable[[], gym.Env], look: Callable[[], dict[str, str]]) -> Callable[[], None]:
        """What a batch calls before each step. `look` gives a snapshot of the state that its copies could share."""
        steps, due, before = 0, 0, None

        def before_step() -> None:
            nonlocal steps, due, before
            steps += 1
            if steps < due or self._settled:
                return
            due, now = steps + steps // 4 + 1, look()  # ever more rarely: 60 looks in a million steps
            if before is not None and (suspect := first_change(before, now)):
                self._settle(make, suspect)
            before = now

        return before_step

    def _settle(self, make: Callable[[], gym.Env], suspect: str) -> None:
        self._settled, variable = True, variable_of(suspect)
        if variable in self._harmless:
            return
        experiment = partial(copies_interfere, make, self._name)
        try:
            interfere = call_in_worker(experiment, "The experiment's worker", _PATIENCE)
        except TropismError:  # an environment that cannot be sent to a worker, or opened again, is left to `check`
            return
        if interfere:
            raise RunError(complaint(self._name, suspect))
        self._harmless.add(variable)
