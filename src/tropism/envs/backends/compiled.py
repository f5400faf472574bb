"""The `native` backend: a batch of compiled environments, whose whole state is two arrays."""

from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec

from tropism.envs.batch import Step
from tropism.kernels.jit import exact
from tropism.spaces import ROOT, Obs
from tropism.tasks import classic as tasks

_CLASSIC = "gymnasium.envs.classic_control"
_BY_ENTRY_POINT = {
    f"{_CLASSIC}.cartpole:CartPoleEnv": tasks.CARTPOLE,
    f"{_CLASSIC}.acrobot:AcrobotEnv": tasks.ACROBOT,
    f"{_CLASSIC}.pendulum:PendulumEnv": tasks.PENDULUM,
    f"{_CLASSIC}.mountain_car:MountainCarEnv": tasks.MOUNTAIN_CAR,
    f"{_CLASSIC}.continuous_mountain_car:Continuous_MountainCarEnv": tasks.MOUNTAIN_CAR_CONTINUOUS,
    "tropism.tasks.memory:CartPoleNoVel": tasks.CARTPOLE_NO_VEL,
    "tropism.tasks.memory:PendulumNoVel": tasks.PENDULUM_NO_VEL,
}
NO_LIMIT = np.iinfo(np.int64).max


def compiled_task(spec: EnvSpec) -> int | None:
    """The task that does just what `spec` does, if any. What counts is the code that an id names, not the id."""
    if spec.kwargs or spec.additional_wrappers or not isinstance(spec.entry_point, str):
        return None
    return _BY_ENTRY_POINT.get(spec.entry_point)


@exact
def _reset(task: int, states: np.ndarray, elapsed: np.ndarray, slots: np.ndarray, seeds: Any, obs: np.ndarray) -> None:
    for row, slot in enumerate(slots):
        tasks.reset(task, seeds[row], states[slot])
        tasks.observe(task, states[slot], obs[row])
        elapsed[slot] = 0


@exact
def _step(
    task: int, limit: int, states: np.ndarray, elapsed: np.ndarray, slots: np.ndarray, actions: Any, out: Any
) -> None:
    obs, rewards, terminated, truncated = out
    for row, slot in enumerate(slots):
        rewards[row], terminated[row] = tasks.step(task, states[slot], actions[row])
        tasks.observe(task, states[slot], obs[row])
        elapsed[slot] += 1
        truncated[row] = elapsed[slot] >= limit and not terminated[row]


class NativeBatch:
    independent = True

    def __init__(self, task: int, size: int, limit: int | None) -> None:
        self.task, self.size, self.limit = task, size, limit or NO_LIMIT
        self.states = np.zeros((size, tasks.STATE_SIZE))
        self.elapsed = np.zeros(size, np.int64)
        self._width = tasks.OBSERVATION_SIZES[task]
        self._all = np.arange(size)

    def reset(self, slots: np.ndarray, seeds: np.ndarray) -> Obs:
        obs = np.empty((len(slots), self._width), np.float32)
        slots, seeds = np.ascontiguousarray(slots, np.int64), np.ascontiguousarray(seeds, np.int64)
        _reset(self.task, self.states, self.elapsed, slots, seeds, obs)
        return {ROOT: obs}

    def step(self, actions: np.ndarray, slots: np.ndarray | None = None) -> Step:
        slots = self._all if slots is None else np.ascontiguousarray(slots, np.int64)
        n = len(slots)
        out = np.empty((n, self._width), np.float32), np.empty(n), np.empty(n, bool), np.empty(n, bool)
        _step(self.task, self.limit, self.states, self.elapsed, slots, actions.astype(np.float64).reshape(n), out)
        return Step({ROOT: out[0]}, out[1], out[2], out[3], {})

    def state(self) -> dict[str, Any]:
        return {"states": self.states, "elapsed": self.elapsed}

    def restore(self, state: dict[str, Any]) -> bool:
        if "states" not in state or state["states"].shape != self.states.shape:
            return False
        self.states[:], self.elapsed[:] = state["states"], state["elapsed"]
        return True

    def close(self) -> None:
        """There is nothing to release."""
