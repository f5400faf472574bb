"""What the muscle tasks share: follow each condition's targets with a limb, from its own feedback."""

import warnings
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from pydantic import ValidationError

from tropism.envs.batch import EPISODE_METRICS
from tropism.errors import UsageError, suggest
from tropism.recordings.conditions import choose_conditions, find_condition
from tropism.settings.fields import Count, Group, Natural, NonNegative, Positive
from tropism.tasks.muscles.limb import Limb
from tropism.tasks.muscles.sketch import Sketch

_CONTROL_PERIOD = 0.02  # seconds
_VELOCITY_SCALE = 0.2  # seconds: a brisk movement then reads about 1


class MovementOptions(Group):
    frame_skip: Count | None = None
    """Physics steps for each action. None: as near to 20 ms as the model's timestep allows."""
    delay: Natural = 0
    """Steps by which length, velocity and error reach the policy late."""
    error_scale: Positive = 0.05
    """The error, in metres, at which the reward is one half."""
    effort_cost: NonNegative = 1.0
    """The weight of the mean squared control."""
    start_noise: NonNegative = 0.01
    """The most that each joint starts away from its pose, in radians or metres."""

    def repeat(self, limb: Limb) -> int:
        return self.frame_skip or max(1, round(_CONTROL_PERIOD / limb.model.opt.timestep))

    def period(self, limb: Limb) -> float:
        """Seconds for each action."""
        return self.repeat(limb) * float(limb.model.opt.timestep)


Options = TypeVar("Options", bound=MovementOptions)


def checked(kind: type[Options], given: dict[str, Any]) -> Options:
    """A task's keywords as options, or an error that names the first wrong one."""
    try:
        return kind(**given)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        if name not in kind.model_fields:
            raise UsageError(f"This task has no argument {name!r}.{suggest(name, kind.model_fields)}") from None
        raise UsageError(f"The task's argument {name}={given[name]!r} is wrong: {problem['msg']}.") from None


@dataclass(frozen=True, eq=False)
class Condition:
    name: str
    targets: np.ndarray  # [T + 1, M, 3]: at the start and after each step; NaN leaves an axis free
    pose: np.ndarray  # the starting qpos
    signal: np.ndarray  # what the policy is told, [S]
    held_out: bool = False
    phases: np.ndarray | None = None  # [T + 1]: the cycles completed, if the movement is periodic


class Movement(gymnasium.Env[np.ndarray, np.ndarray]):
    """An episode is one condition: `reset(options={"condition": name or index})`, or one drawn from those not held out.

    The reward is 1 / (1 + error / error_scale) - effort_cost * mean(control^2), where the error is the markers' mean
    distance from their targets. `tropism.analysis` reads `conditions`, `held_out`, `channels`, `muscles` and `dt`.
    """

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["rgb_array"], "render_fps": 50}  # type: ignore[misc]

    def __init__(
        self, limb: Limb, conditions: Sequence[Condition], options: MovementOptions, render_mode: str | None
    ) -> None:
        self.limb, self.options, self.render_mode = limb, options, render_mode
        self.dt = options.period(limb)
        self.metadata = {**self.metadata, "render_fps": round(1 / self.dt)}  # type: ignore[misc]
        self.muscles = limb.muscles
        self.conditions = {condition.name: condition for condition in conditions}
        self.held_out = [condition.name for condition in conditions if condition.held_out]
        self._trained = [condition for condition in conditions if not condition.held_out]
        if not self._trained:
            raise UsageError("Every condition is held out, which leaves none to train on.")

        self._sensed = np.any([~np.isnan(condition.targets).all(axis=0) for condition in conditions], axis=0)
        widths = {
            "length": len(limb.lengths()),
            "velocity": len(limb.velocities()),
            "error": int(self._sensed.sum()),
            "condition": len(conditions[0].signal),
        }
        ends = np.cumsum(list(widths.values())).tolist()
        self.channels = {name: slice(end - width, end) for (name, width), end in zip(widths.items(), ends)}
        self.observation_space = Box(-np.inf, np.inf, (ends[-1],), np.float32)
        self.action_space = Box(*limb.control_range.T.astype(np.float32))

        self._repeat = options.repeat(limb)
        self._condition = self._trained[0]
        self._feedback: deque[np.ndarray] = deque(maxlen=options.delay + 1)
        self._errors: list[float] = []  # at the start and after each step
        self._began = limb.positions()
        self._sketch: Sketch | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        nudge = self.options.start_noise * self.np_random.uniform(-1, 1, self.limb.model.nv)
        self._condition = self._choose((options or {}).get("condition"))
        self.limb.place(self._condition.pose, nudge)
        self._feedback.clear()
        self._errors, self._began = [], self.limb.positions()
        return self._sense()

    def _choose(self, wanted: str | float | None) -> Condition:
        if wanted is None:
            return self._trained[self.np_random.integers(len(self._trained))]
        names = list(self.conditions)
        if isinstance(wanted, int | np.integer) and 0 <= wanted < len(names):
            if (namesake := find_condition(wanted, names)) not in (None, names[wanted]):
                warnings.warn(
                    f"The integer {wanted} was taken as a place in the list of conditions, where it is "
                    f"{names[wanted]!r}. For the condition named {namesake!r}, give the name as text.",
                    stacklevel=1,
                )
            return self.conditions[names[wanted]]
        return self.conditions[choose_conditions([wanted], names, "condition")[0]]

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        control = np.minimum(np.maximum(action, self.limb.control_range[:, 0]), self.limb.control_range[:, 1])
        self.limb.advance(control, self._repeat)
        obs, info = self._sense()
        effort = float(control @ control) / len(control)
        reward = 1 / (1 + info["error"] / self.options.error_scale) - self.options.effort_cost * effort
        finished = len(self._errors) >= len(self._condition.targets)
        if finished:
            info[EPISODE_METRICS] = {"mean_error": float(np.mean(self._errors[1:])), "final_error": info["error"]}
        return obs, reward, False, finished, info

    def _sense(self) -> tuple[np.ndarray, dict[str, Any]]:
        limb, targets = self.limb, self._condition.targets
        position = limb.positions()
        now = min(len(self._errors), len(targets) - 1)
        target = targets[now]
        offset = target - position
        offset[np.isnan(offset)] = 0.0  # on a free axis, the target is wherever the marker is
        error = float(np.sqrt((offset * offset).sum(axis=1)).sum()) / len(offset)
        self._errors.append(error)
        felt = limb.lengths(), limb.velocities() * _VELOCITY_SCALE, offset[self._sensed] / self.options.error_scale
        self._feedback.append(np.concatenate([*felt, self._condition.signal], dtype=np.float32))
        info = {"position": position, "target": position + offset, "error": error, "activation": limb.activations()}
        info["still_error"] = float(np.linalg.norm(np.nan_to_num(target - self._began), axis=1).mean())
        if self._condition.phases is not None:
            info["phase"] = float(self._condition.phases[now])
        return self._feedback[0].copy(), info

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        if self._sketch is None:
            self._sketch = Sketch(self.limb, np.concatenate([c.targets for c in self.conditions.values()]))
        targets = self._condition.targets
        return self._sketch.draw(targets, targets[min(len(self._errors), len(targets)) - 1])
