"""What the muscle tasks share: their arguments, and following each condition's targets with a limb."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeVar, get_args

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from pydantic import BeforeValidator, Field, ValidationError

from tropism.envs.batch import EPISODE_METRICS
from tropism.errors import UsageError, suggest
from tropism.muscles.recordings.conditions import choose_conditions, find_condition
from tropism.muscles.tasks.limb import Limb
from tropism.muscles.tasks.sketch import Sketch
from tropism.settings.fields import Count, Group, Natural, NonNegative, Positive
from tropism.settings.lists import listed

_CONTROL_PERIOD = 0.02  # seconds
_SECONDS = Field(le=2)  # more is likely to be milliseconds
_SMALLEST = 0.005  # metres: the size given to a movement that is all but none
_VELOCITY_SCALE = 0.2  # seconds: a brisk movement then reads about 1
_RELAXATION = 3  # the power that takes an action's share of its range to a muscle's excitation

Options = TypeVar("Options", bound="MovementOptions")
Sense = Literal["length", "velocity", "force", "joint_angle", "joint_velocity", "error", "error_rate"]
_USUAL_FEEDBACK: tuple[Sense, ...] = ("length", "velocity", "force", "error", "error_rate")


class MovementOptions(Group):
    """A movement's size is how far its targets range: a circle's radius, or the length of a reach."""

    frame_skip: Count | None = None
    """Physics steps for each action. None: as near to 20 ms as the model's timestep allows."""
    relaxed: bool = True
    """Take actions in [-1, 1], where 0 leaves a muscle nearly slack. Otherwise an action is the control itself."""
    feedback: Annotated[tuple[Sense, ...], BeforeValidator(listed)] = _USUAL_FEEDBACK
    """What the policy senses."""
    delay: Natural = 0
    """Steps by which the feedback reaches the policy late."""
    look_ahead: Annotated[Positive, _SECONDS] | None = 0.06
    """The policy is told how the target will move over this many seconds, and over as many again."""
    error_unit: Positive | None = None
    """The metres that read as 1 in an observation. None: the movement's size."""
    error_scale: Positive | None = None
    """The error, in metres, at which the reward is one half. None: a quarter of the movement's size."""
    lead: Annotated[NonNegative, _SECONDS] = 0.08
    """The reward is for the error that would be left after this many seconds, at the present velocities."""
    effort_cost: NonNegative = 1.0
    """The weight of the mean squared control."""
    start_noise: NonNegative = 0.01
    """The most that each joint starts away from its pose, in radians or metres."""
    stray: Positive | None = 1.0
    """A training episode ends when its error has grown by this many times the movement's size."""

    def repeat(self, limb: Limb) -> int:
        return self.frame_skip or max(1, round(_CONTROL_PERIOD / limb.model.opt.timestep))

    def period(self, limb: Limb) -> float:
        """Seconds for each action."""
        return self.repeat(limb) * float(limb.model.opt.timestep)


def as_in_v0(given: dict[str, Any]) -> dict[str, Any]:
    """A task's keywords, with what version 0 means where they are silent."""
    scale = given.get("error_scale", 0.05)
    sensing = {"feedback": ("length", "velocity", "error"), "look_ahead": None}
    return sensing | {"relaxed": False, "error_scale": scale, "error_unit": scale, "lead": 0.0, "stray": None} | given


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


class Start(NamedTuple):
    step: int
    pose: np.ndarray  # qpos
    velocity: np.ndarray | None = None  # qvel; None: the keyframe's


@dataclass(frozen=True, eq=False)
class Condition:
    """One movement that a task asks for."""

    name: str
    targets: np.ndarray  # [T + 1, M, 3]: at the start and after each step; NaN is a free axis or a missing sample
    starts: Sequence[Start]  # the movement's own, and then any that only training uses
    signal: np.ndarray  # what the policy is told, [S]
    held_out: bool = False
    phases: np.ndarray | None = None  # [T + 1]: the cycles completed, if the movement is periodic
    bridged: np.ndarray | None = None  # the targets with their short gaps filled, if they have any

    @property
    def pose(self) -> np.ndarray:
        return self.starts[0].pose

    @property
    def guide(self) -> np.ndarray:
        """What the policy is shown, so that a lost frame is no jolt. Errors and rewards go by the targets alone."""
        return self.targets if self.bridged is None else self.bridged

    @cached_property
    def fixed(self) -> np.ndarray:
        """1 where an axis has a target, and 0 where it has none, [T + 1, M, 3]."""
        return 1.0 - np.isnan(self.targets)

    @cached_property
    def missing(self) -> np.ndarray:
        """Where an axis lacks the target that it has at other steps, [T + 1, M, 3]."""
        return np.isnan(self.targets) & self.fixed.any(axis=0)

    @cached_property
    def scored(self) -> list[int]:
        """How many markers have a target at each step."""
        return self.fixed.any(axis=2).sum(axis=1).tolist()

    @cached_property
    def strides(self) -> np.ndarray:
        """The guide's velocities in metres a step, from one side at the edge of a gap, [T + 1, M, 3]."""
        steps = np.pad(np.diff(self.guide, axis=0), [(1, 1), (0, 0), (0, 0)], constant_values=np.nan)
        central = np.where(np.isnan(self.guide), np.nan, np.gradient(self.guide, axis=0))
        return np.where(np.isnan(central), np.fmax(steps[:-1], steps[1:]), central)

    def travel(self, steps: int) -> np.ndarray:
        """How the guide moves over the next `steps`, and how much that changes over as many again, [T + 1, 2, M, 3].

        Past the end, and into a gap, it goes on as it was going.
        """
        longer = np.pad(self.guide, [(0, 2 * steps), (0, 0), (0, 0)], "reflect", reflect_type="odd")
        moved = longer[steps:] - longer[:-steps]
        soon = np.where(np.isnan(moved[:-steps]), steps * self.strides, moved[:-steps])
        return np.nan_to_num(np.stack([soon, moved[steps:] - moved[:-steps]], axis=1))

    def size(self, began: np.ndarray) -> float:
        """The targets' spread about their own middle, plus the first one's distance from `began` [M, 3], in metres."""
        known = np.ma.masked_invalid(self.targets)
        spread = np.sqrt(known.var(axis=0).filled(0.0).sum(axis=1)).mean()
        return max(float(spread) + distance(np.nan_to_num(self.targets[0] - began)), _SMALLEST)


def distance(offsets: np.ndarray, markers: int | None = None) -> float:
    """The mean length of the offsets [M, 3], if only so many `markers` have one. It is NaN if none has."""
    markers = len(offsets) if markers is None else markers
    return sum(math.hypot(*offset) for offset in offsets.tolist()) / markers if markers else math.nan


def _or_zero(values: np.ndarray) -> np.ndarray:
    """As `np.nan_to_num`, which is too slow for every step."""
    values[np.isnan(values)] = 0.0
    return values


class Movement(gymnasium.Env[np.ndarray, np.ndarray]):
    """An episode is one condition: `reset(options={"condition": name or index})`, or one drawn from those not held out.

    The reward is 1 / (1 + error / error_scale) - effort_cost * mean(control^2), where the error is the markers' mean
    distance from their targets. A marker whose sample is missing is left out of that mean. If all are, the error is
    NaN, and the reward is for the last error that was known, since a step that paid more or less would be a lure.

    `tropism.analysis` reads `conditions`, `held_out`, `channels`, `muscles` and `dt`.
    """

    _VERSION: ClassVar[int] = 1
    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["rgb_array"], "render_fps": 50}  # type: ignore[misc]

    def __init__(
        self, limb: Limb, conditions: Sequence[Condition], options: MovementOptions, render_mode: str | None
    ) -> None:
        self.limb, self.options, self.render_mode = limb, options, render_mode
        self.dt, self._repeat = options.period(limb), options.repeat(limb)
        self.metadata = {**self.metadata, "render_fps": round(1 / self.dt)}  # type: ignore[misc]
        self.muscles = limb.muscles
        self.conditions = {condition.name: condition for condition in conditions}
        self.held_out = [condition.name for condition in conditions if condition.held_out]
        self._trained = [condition for condition in conditions if not condition.held_out]
        if not self._trained:
            raise UsageError("Every condition is held out, which leaves none to train on.")
        self.size = fmean(self._size_of(condition) for condition in self._trained)
        self._unit, self._error_scale = options.error_unit or self.size, options.error_scale or self.size / 4

        self._sensed = np.any([~np.isnan(condition.targets).all(axis=0) for condition in conditions], axis=0)
        self._instructions = {condition.name: self._instructions_for(condition) for condition in conditions}
        still = np.zeros(self._sensed.shape)
        self._senses = [sense for sense in get_args(Sense) if sense in options.feedback]  # in one order, always
        widths: dict[str, int] = {sense: len(self._channel(sense, still, still)) for sense in self._senses}
        widths |= {name: part.shape[1] for name, part in self._instructions[conditions[0].name].items()}
        ends = np.cumsum(list(widths.values())).tolist()
        self.channels = {name: slice(end - width, end) for (name, width), end in zip(widths.items(), ends)}
        self.observation_space = Box(-np.inf, np.inf, (ends[-1],), np.float32)
        self._powers = np.where(limb.is_muscle, _RELAXATION, 1.0)
        controls = Box(*limb.control_range.T.astype(np.float32))
        self.action_space = Box(-1.0, 1.0, controls.shape, np.float32) if options.relaxed else controls

        self._practising = self._anywhere = False
        self._condition, self._step, self._began, self._furthest = self._trained[0], 0, limb.positions(), np.inf
        self._feedback: deque[list[np.ndarray]] = deque(maxlen=options.delay + 1)
        self._errors: list[tuple[float, float]] = []  # after each step: the markers', and that of holding still
        self._coming = 0.0  # the error that the reward is for
        self._sketch: Sketch | None = None

    @property
    def _preset_facts(self) -> dict[str, Any]:
        """Version 0 has presets by its id."""
        senses_force = "force" in self.options.feedback and not self.options.delay
        return {"muscles": len(self.muscles), "senses_force": senses_force} if self._VERSION else {}

    @property
    def _seeded_conditions(self) -> int:
        """Outside training, a seed's remainder by this is the condition, so that evaluation can take them in turn."""
        return len(self._trained)

    def _size_of(self, condition: Condition) -> float:
        self.limb.place(condition.pose)
        return condition.size(self.limb.positions())

    def _instructions_for(self, condition: Condition) -> dict[str, np.ndarray]:
        """The channels that are no feedback, at every step, [T + 1, width]."""
        instructions, samples = {}, len(condition.targets)
        if self.options.look_ahead and any(np.nan_to_num(other.strides).any() for other in self.conditions.values()):
            travel = condition.travel(max(1, round(self.options.look_ahead / self.dt)))
            instructions["ahead"] = travel[..., self._sensed].reshape(samples, -1) / self._unit
        return instructions | {"condition": np.tile(condition.signal, (samples, 1))}

    def _practise(self, anywhere: bool) -> None:
        """Training's copies stop when they stray, and may start `anywhere` along a movement. Others play it whole."""
        self._practising, self._anywhere = True, anywhere

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        nudge = self.options.start_noise * self.np_random.uniform(-1, 1, self.limb.model.nv)
        self._condition = self._choose((options or {}).get("condition"), seed)
        starts = self._condition.starts
        start = starts[int(self.np_random.integers(len(starts))) if self._anywhere and len(starts) > 1 else 0]
        self.limb.place(start.pose, nudge, start.velocity)
        self._feedback.clear()
        self._step, self._began, self._errors = start.step, self.limb.positions(), []
        self._coming = 0.0
        obs, info = self._sense()
        stray = self.options.stray if self._practising else None
        self._furthest = np.inf if stray is None else np.nan_to_num(info["error"]) + stray * self.size
        return obs, info

    def _choose(self, wanted: str | float | None, seed: int | None) -> Condition:
        if wanted is None and seed is not None and not self._practising:
            return self._trained[seed % self._seeded_conditions]
        if wanted is None:
            return self._trained[self.np_random.integers(len(self._trained))]
        names = list(self.conditions)
        if isinstance(wanted, int | np.integer) and 0 <= wanted < len(names):
            if (namesake := find_condition(wanted, names)) not in (None, names[wanted]):
                raise UsageError(
                    f"The integer {wanted} could mean the condition in that place, {names[wanted]!r}, or the one named "
                    f"{namesake!r}. Give the name as text."
                )
            return self.conditions[names[wanted]]
        return self.conditions[choose_conditions([wanted], names, "condition")[0]]

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        control = self._control(action)
        self.limb.advance(control, self._repeat)
        last = len(self._condition.targets) - 1
        self._step = min(self._step + 1, last)
        obs, info = self._sense()
        if self._condition.scored[self._step]:
            self._errors.append((info["error"], info["still_error"]))
        effort = float(control @ control) / len(control)
        reward = 1 / (1 + self._coming / self._error_scale) - self.options.effort_cost * effort
        strayed, finished = info["error"] > self._furthest, self._step == last
        if (strayed or finished) and self._errors:
            error, still = np.mean(self._errors, axis=0).tolist()
            info[EPISODE_METRICS] = {"mean_error": error, "final_error": self._errors[-1][0], "still_error": still}
        return obs, reward, strayed, finished, info

    def _control(self, action: np.ndarray) -> np.ndarray:
        low, high = self.limb.control_range.T
        if self.options.relaxed:
            action = low + (high - low) * np.maximum((np.asarray(action, np.float64) + 1) / 2, 0) ** self._powers
        return np.minimum(np.maximum(action, low), high)

    def _sense(self) -> tuple[np.ndarray, dict[str, Any]]:
        """The observation and the info."""
        limb, condition, now = self.limb, self._condition, self._step
        position, guide, fixed, scored = (
            limb.positions(),
            condition.guide[now],
            condition.fixed[now],
            condition.scored[now],
        )
        offset = _or_zero(guide - position)  # on a free axis, the target is wherever the marker is
        error = coming = distance(offset * fixed, scored)
        rate = offset  # stands in where nothing reads it
        if self.options.lead or "error_rate" in self.options.feedback:
            rate = _or_zero(condition.strides[now] / self.dt - limb.jacobians() @ limb.data.qvel)
            coming = distance((offset + self.options.lead * rate) * fixed, scored)
        if scored:
            self._coming = coming
        self._feedback.append([self._channel(sense, offset, rate) for sense in self._senses])
        instructions = [part[now] for part in self._instructions[condition.name].values()]
        info = {
            "position": position,
            "target": np.where(condition.missing[now], np.nan, position + offset),
            "error": error,
            "still_error": distance(_or_zero(guide - self._began) * fixed, scored),
            "activation": limb.activations(),
        }
        if condition.phases is not None:
            info["phase"] = float(condition.phases[now])
        return np.concatenate([*self._feedback[0], *instructions], dtype=np.float32), info

    def _channel(self, sense: Sense, offset: np.ndarray, rate: np.ndarray) -> np.ndarray:
        """One channel of feedback, given the markers' errors and their rates."""
        match sense:
            case "length":
                return self.limb.lengths()
            case "velocity":
                return self.limb.velocities() * _VELOCITY_SCALE
            case "force":
                return self.limb.forces()
            case "joint_angle":
                return self.limb.data.qpos.copy()
            case "joint_velocity":
                return self.limb.data.qvel * _VELOCITY_SCALE
            case "error":
                return offset[self._sensed] / self._unit
            case "error_rate":
                return rate[self._sensed] * (_VELOCITY_SCALE / self._unit)

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        if self._sketch is None:
            self._sketch = Sketch(self.limb, np.concatenate([c.targets for c in self.conditions.values()]))
        return self._sketch.draw(self._condition.targets, self._condition.targets[self._step])
