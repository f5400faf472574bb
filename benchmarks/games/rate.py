"""How fast Mario trains, beside how fast emulators run alone. It needs an idle machine."""

import random
import time
from contextlib import ExitStack, closing
from statistics import median

import gymnasium as gym

import tropism as tp
from benchmarks.games.cases import CASES, LEVEL
from tropism.threads import cores
from tropism.workers.process import Worker

_ROUNDS, _FRAMES_A_STEP = 7, 4
_STEPS_ALONE = 500  # for each emulator, in a round
_ITERATIONS = 2  # of training, in a round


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
    for _ in range(_ITERATIONS):
        next(run)
    return (run.steps - before) / (time.perf_counter() - began)


def measure() -> dict:
    """Median agent steps a second of an emulator on each core, and of each preset. They take turns."""
    with ExitStack() as stack:
        emulators = [stack.enter_context(closing(Worker(_Emulator, "An emulator", 600))) for _ in range(cores())]
        for emulator in emulators:
            emulator.started()
        runs = {
            name: stack.enter_context(tp.Run("ppo", LEVEL, eval_every=0, **case.settings))
            for name, case in CASES.items()
            if case.env == LEVEL
        }
        rounds = [
            {"alone": _alone(emulators)} | {name: _training(run) for name, run in runs.items()}
            for _ in range(1 + _ROUNDS)
        ][1:]  # the first warms up
    return {name: round(median(each[name] for each in rounds)) for name in rounds[0]}
