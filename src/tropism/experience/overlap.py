"""Stepping that overlaps with acting: while one half of the environments step, a GPU acts for the other.

The rollout is the one that stepping them all together gives, to the bit. So a trial by the clock can choose.
"""

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np

from tropism.capture import Pace
from tropism.envs.batch import SideBySide, Step
from tropism.envs.stepping import Stepper
from tropism.policy.actors import Actor, Choice
from tropism.rollout import Endings, Rollout
from tropism.spaces import Obs


class _Half:
    """Every other environment, as a batch. Each worker then has some in both halves."""

    independent = True

    def __init__(self, whole: Stepper, first: int) -> None:
        self._whole, self.columns = whole, slice(first, None, 2)
        everyone = np.arange(whole.batch.size)
        self.rows, self.size = everyone[self.columns], len(everyone[self.columns])
        # The network gets a whole batch, so that it rounds alike. The other half's rows hold copies from this one.
        self.seen = self.rows[np.minimum(everyone // 2, self.size - 1)]
        self.meanwhile: Callable[[], None] | None = None
        own = {"ongoing": whole.ongoing.part(self.columns), "first": first, "stride": 2, "around": nullcontext()}
        self.stepper = replace(whole, batch=self, check=self._check, **own)  # type: ignore[arg-type]

    def reset(self, env_indices: np.ndarray, seeds: np.ndarray) -> Obs:
        return self._whole.batch.reset(self.rows[env_indices], seeds)

    def step(self, actions: np.ndarray) -> Step:
        return cast(SideBySide, self._whole.batch).step(actions, self.rows, self.meanwhile)

    def _check(self, obs: Obs, reward: np.ndarray | None, env_indices: np.ndarray, _: np.ndarray) -> None:
        self._whole.check(obs, reward, self.rows[env_indices], self._whole.ongoing.lengths)


class Overlap:
    """For a stepper whose batch is `SideBySide`."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper, self._halves, self._pace = stepper, [_Half(stepper, 0), _Half(stepper, 1)], Pace()

    def fill(self, rollout: Rollout, actor: Actor, noise: np.ndarray) -> list[Endings]:
        """What `Stepper.fill` does with `actor` acting, in whichever way has been the faster of late."""

        def act(t: int, rows: Any = slice(None)) -> Choice:
            return actor(rollout.inputs.select((slice(t, t + 1), rows)), rollout.states[t, rows], noise[t])

        first, endings = act(0), list[Endings]()
        overlaps, began = actor.keeps_rows_apart and self._pace.shares(), time.perf_counter()
        if overlaps:
            endings = self._by_halves(rollout, act, first)
        else:
            for _ in self._stepper.fill(rollout, lambda t: act(t) if t else first, endings):
                pass
        self._pace.note(overlaps, (time.perf_counter() - began) / len(noise))
        return endings

    def _by_halves(self, rollout: Rollout, act: Callable[[int, np.ndarray], Choice], first: Choice) -> list[Endings]:
        halves, steps, endings = self._halves, len(rollout.live), []
        parts, choices = [rollout.columns(half.columns) for half in halves], [first, first]

        def choose(t: int, number: int) -> None:
            if 0 < t < steps:
                choices[number] = act(t, halves[number].seen)

        for t in range(steps):
            found = []
            for number, (half, part) in enumerate(zip(halves, parts)):
                half.meanwhile = partial(choose, t + number, 1 - number)
                step = half.stepper.step(part, t, Choice(*(field[half.columns] for field in choices[number])))
                if len(ended := part.ended[t].nonzero()[0]):
                    found.append((half.rows[ended], half.stepper.restart(part, t, step, ended)))
            endings += [_merged(t, *zip(*found))] if found else []
        return endings


def _merged(t: int, rows: tuple[np.ndarray, ...], parts: tuple[Endings, ...]) -> Endings:
    """In the order of their environments."""
    order, episodes = np.concatenate(rows).argsort(), [episode for part in parts for episode in part.episodes]
    final_obs = {path: np.concatenate([part.final_obs[path] for part in parts])[order] for path in parts[0].final_obs}
    return Endings(t, final_obs, [episodes[n] for n in order])
