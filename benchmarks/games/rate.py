"""How fast Mario trains, beside how fast emulators run alone. It needs an idle machine."""

import random
import time
from contextlib import ExitStack, closing
from statistics import mean, median

import gymnasium as gym

import tropism as tp
from benchmarks.games.cases import CASES, LEVEL
from tropism.threads import cores
from tropism.workers.process import Worker

_ROUNDS, _FRAMES_A_STEP = 11, 4
_STEPS_ALONE = 300  # for each emulator, in a turn


class _Emulator:
    """The game's own environment, with none of Tropism's wrappers, under random buttons."""

    def __init__(self) -> None:
        from gym_super_mario_bros.actions import COMPLEX_MOVEMENT
        from nes_py.wrappers import JoypadSpace

        self._env, self._rng = JoypadSpace(gym.make(LEVEL).unwrapped, COMPLEX_MOVEMENT), random.Random(0)
        self._env.reset()

    def play(self, steps: int) -> None:
        for _ in range(steps):
            action = self._rng.randrange(self._env.action_space.n)
            for _ in range(_FRAMES_A_STEP):
                if any(self._env.step(action)[2:4]):
                    self._env.reset()


def _alone(emulators: list[Worker]) -> float:
    began = time.perf_counter()
    for emulator in emulators:
        emulator.send("play", _STEPS_ALONE)
    for emulator in emulators:
        emulator.wait(600)
    return len(emulators) * _STEPS_ALONE / (time.perf_counter() - began)


def _training(run: tp.Run) -> float:
    began, before = time.perf_counter(), run.steps
    next(run)
    return (run.steps - before) / (time.perf_counter() - began)


def measure() -> dict:
    """Agent steps a second of an emulator on each core, and of each preset, with its share of the emulators' rate.

    A machine's speed drifts, so each iteration of training is set beside the emulators' turns just before and after it.
    """
    with ExitStack() as stack:
        emulators = [stack.enter_context(closing(Worker(_Emulator, "An emulator", 600))) for _ in range(cores())]
        for emulator in emulators:
            emulator.started()
        runs = {
            name: stack.enter_context(tp.Run("ppo", LEVEL, eval_every=0, **case.settings))
            for name, case in CASES.items()
            if case.env == LEVEL
        }
        for run in runs.values():
            next(run)  # warms up
        alone = [_alone(emulators)]
        rates: dict[str, list[float]] = {name: [] for name in runs}
        shares: dict[str, list[float]] = {name: [] for name in runs}
        for _ in range(_ROUNDS):
            for name, run in runs.items():
                rates[name].append(_training(run))
                alone.append(_alone(emulators))
                shares[name].append(rates[name][-1] / mean(alone[-2:]))
    found = {
        name: {"rate": round(median(rates[name])), "shares": sorted(round(x, 3) for x in shares[name])} for name in runs
    }
    return {"alone": {"rate": round(median(alone))}} | found
