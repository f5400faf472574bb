"""The `native` backend: a batch of compiled environments, whose whole state is two arrays."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium.envs.registration import EnvSpec

from tropism.envs.batch import Step
from tropism.kernels.jit import exact
from tropism.spaces import ROOT, Actions, Obs
from tropism.tasks import classic

_CLASSIC = "gymnasium.envs.classic_control"
_BY_ENTRY_POINT = {
    f"{_CLASSIC}.cartpole:CartPoleEnv": classic.CARTPOLE,
    f"{_CLASSIC}.acrobot:AcrobotEnv": classic.ACROBOT,
    f"{_CLASSIC}.pendulum:PendulumEnv": classic.PENDULUM,
    f"{_CLASSIC}.mountain_car:MountainCarEnv": classic.MOUNTAIN_CAR,
    f"{_CLASSIC}.continuous_mountain_car:Continuous_MountainCarEnv": classic.MOUNTAIN_CAR_CONTINUOUS,
    "tropism.tasks.memory:CartPoleNoVel": classic.CARTPOLE_NO_VEL,
    "tropism.tasks.memory:PendulumNoVel": classic.PENDULUM_NO_VEL,
}
NO_LIMIT = np.iinfo(np.int64).max


def compiled_task(spec: EnvSpec) -> int | None:
    """The task that does just what `spec` does, if any. What counts is the code that an id names, not the id."""
    if spec.kwargs or spec.additional_wrappers or not isinstance(spec.entry_point, str):
        return None
    return _BY_ENTRY_POINT.get(spec.entry_point)


class Slots(NamedTuple):
    task: int
    limit: int
    states: np.ndarray  # [B, STATE_SIZE]
    elapsed: np.ndarray  # [B]


class Units(NamedTuple):
    """A raw action is `raw * scale + offset`, within [low, high], in the task's own units."""

    scale: float = 1.0
    offset: float = 0.0
    low: float = -np.inf
    high: float = np.inf

    @classmethod
    def of(cls, actions: Actions) -> "Units":
        if not actions.continuous:
            return cls()
        return cls(actions.scale.item(), actions.offset.item(), actions.low.item(), actions.high.item())


@exact
def decode(units: Units, raw: np.float32) -> float:
    """The twin of `Actions.decode`."""
    action: Any = raw * units.scale + units.offset
    return np.float64(np.float32(min(max(action, units.low), units.high)))


@exact
def _reset(slots: Slots, chosen: np.ndarray, seeds: np.ndarray, obs: np.ndarray) -> None:
    for row, slot in enumerate(chosen):
        classic.reset(slots.task, seeds[row], slots.states[slot])
        classic.observe(slots.task, slots.states[slot], obs[row])
        slots.elapsed[slot] = 0


@exact
def _step(slots: Slots, chosen: np.ndarray, actions: np.ndarray, out: Any) -> None:
    obs, rewards, terminated, truncated = out
    for row, slot in enumerate(chosen):
        rewards[row], terminated[row] = classic.step(slots.task, slots.states[slot], actions[row])
        classic.observe(slots.task, slots.states[slot], obs[row])
        slots.elapsed[slot] += 1
        truncated[row] = slots.elapsed[slot] >= slots.limit and not terminated[row]


class NativeBatch:
    independent = True

    def __init__(self, task: int, size: int, limit: int | None) -> None:
        self.size = size
        self.slots = Slots(task, limit or NO_LIMIT, np.zeros((size, classic.STATE_SIZE)), np.zeros(size, np.int64))
        self._width = classic.OBSERVATION_SIZES[task]
        self._all = np.arange(size)

    def reset(self, slots: np.ndarray, seeds: np.ndarray) -> Obs:
        obs = np.empty((len(slots), self._width), np.float32)
        _reset(self.slots, np.ascontiguousarray(slots, np.int64), np.ascontiguousarray(seeds, np.int64), obs)
        return {ROOT: obs}

    def step(self, actions: np.ndarray, slots: np.ndarray | None = None) -> Step:
        slots = self._all if slots is None else np.ascontiguousarray(slots, np.int64)
        n = len(slots)
        out = np.empty((n, self._width), np.float32), np.empty(n), np.empty(n, bool), np.empty(n, bool)
        _step(self.slots, slots, actions.astype(np.float64).reshape(n), out)
        return Step({ROOT: out[0]}, out[1], out[2], out[3], {})

    def state(self) -> dict[str, Any]:
        return {"states": self.slots.states, "elapsed": self.slots.elapsed}

    def restore(self, state: dict[str, Any]) -> bool:
        if "states" not in state or state["states"].shape != self.slots.states.shape:
            return False
        self.slots.states[:], self.slots.elapsed[:] = state["states"], state["elapsed"]
        return True

    def close(self) -> None:
        """There is nothing to release."""
