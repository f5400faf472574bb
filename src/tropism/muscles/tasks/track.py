"""Following kinematics: cycling with the planar arm, or the user's own movements with the user's own model."""

import warnings
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field

from tropism.errors import UsageError, reads_as_before
from tropism.muscles.recordings.conditions import choose_conditions, for_each_condition, spelt
from tropism.muscles.recordings.gaps import bridged, first_known
from tropism.muscles.recordings.kinematics import KinematicsOptions, Trajectory, read_kinematics
from tropism.muscles.tasks.limb import Limb
from tropism.muscles.tasks.models import ARM
from tropism.muscles.tasks.movement import Condition, Movement, MovementOptions, Start, as_in_v0, checked
from tropism.muscles.tasks.poses import Posture, StartPlanner, at_ease, out_of_reach, solve_pose
from tropism.muscles.tasks.summary import summarise, warn_of_gaps
from tropism.settings.fields import Positive
from tropism.settings.lists import Positives, Vector, listed

_HELD_OUT_SPEEDS = (0.8, 1.1)
_DISTINCT_SPEEDS = 0.02  # of the greatest: conditions closer than this could not be told apart by their speed
_MANY_MUSCLES = 12
_SPIN_UP = 0.1  # seconds: the time constant with which cycling reaches its speed


def _names(value: Any) -> Any:
    return [spelt(item) if isinstance(item, int | float | np.number) else item for item in listed(value)]


Names = Annotated[tuple[str, ...], BeforeValidator(_names)]
Paths = dict[str, np.ndarray]  # positions [T + 1, M, 3] by condition
Poses = Sequence[np.ndarray | None]  # for each condition: its given qpos, if it has one


class TrackOptions(KinematicsOptions, MovementOptions):
    """What has one value for each condition is a dict by name, or a list in the order of the kinematics."""

    xml: Any = ARM
    """The MuJoCo model: a file, an MjSpec, an MjModel, or the `module:function` that makes one."""
    markers: Annotated[Names, Field(min_length=1)] = ("hand",)
    """The sites or bodies that follow the kinematics."""
    held_out: Names | None = None
    """Conditions that training never draws. None: two of the default speeds."""
    signals: tuple[Vector, ...] | dict[Any, Vector] | None = None
    """What the policy is told in each condition. None: its speed if they all differ, or else its place, in [-1, 1]."""
    pose: Vector | tuple[Vector, ...] | dict[Any, Vector] | None = None
    """The starting qpos, or one for each condition. None: found by inverse kinematics."""
    pose_tolerance: Positive = 0.01
    """How far, in metres, inverse kinematics may leave a marker from its target."""
    spread_starts: bool = True
    """Start training episodes anywhere along the movement."""
    speeds: Positives = (0.6, 0.7, 0.8, 0.9, 1.0, 1.1, 1.2)
    """Cycling: turns a second in each condition."""
    radius: Positive = 0.1
    """Cycling: the circle's radius in metres, about the marker's resting place in the x-y plane."""
    duration: Positive = 2.0
    """Cycling: seconds in an episode."""


class TrackV1(Movement):
    """Keep the markers on their moving targets until the condition's kinematics end."""

    _REACH = "yes, within {:g} mm at each of the poses that were solved along the path"

    def __init__(self, render_mode: str | None = None, **keywords: Any) -> None:
        options = checked(TrackOptions, keywords)
        limb = Limb(options.xml, options.markers)
        dt, cycling = options.period(limb), options.kinematics is None
        limb.place(at_ease(limb) if self._VERSION else limb.rest)
        if cycling:
            if unused := sorted(KinematicsOptions.model_fields.keys() & keywords.keys() - {"kinematics", "rate"}):
                raise UsageError(f"`{unused[0]}` says how to read `kinematics`, and none are given.")
            paths = _circles(limb, options, dt)
        elif unused := sorted({"speeds", "radius", "duration"} & set(keywords)):
            raise UsageError(f"`{unused[0]}` shapes the built-in cycling, and has no effect on your own kinematics.")
        else:
            if options.pose is not None:
                limb.place(_first_pose(limb, options))
            paths = read_kinematics(options, options.markers, dt, limb.positions())

        held_out: Sequence[str] | None = options.held_out
        if held_out is None:
            held_out = _names(_HELD_OUT_SPEEDS) if cycling and "speeds" not in keywords else ()
        held_out = choose_conditions(held_out, paths, "held_out")
        guides = {name: bridged(path.targets, dt) for name, path in paths.items()}
        ranks = np.array(options.speeds) if cycling else self._ranks(paths, guides)
        signals = _signals(options, list(paths), ranks)
        poses = _given_poses(limb, options, list(paths))
        self._summary = summarise(paths, options, held_out, dt)
        try:
            routes = {name: np.concatenate([[first_known(guide)], guide[1:]]) for name, guide in guides.items()}
            starts = self._starts(limb, options, routes, poses)
        except UsageError as error:
            for name, fact in (self._summary | {"in reach": "no"}).items():
                error.add_note(f"  {name:14}{fact}")
            raise
        self._summary["in reach"] = self._REACH.format(1000 * options.pose_tolerance)
        warn_of_gaps(paths)
        conditions = [
            Condition(name, path.targets, its_starts, signal, name in held_out, path.phases, guides[name])
            for (name, path), its_starts, signal in zip(paths.items(), starts, signals)
        ]
        super().__init__(limb, conditions, options, render_mode)

    def _ranks(self, paths: dict[str, Trajectory], guides: Paths) -> np.ndarray:
        """What the default signals are scaled from."""
        speeds = np.array([_speed(path.targets if reads_as_before() else guides[name]) for name, path in paths.items()])
        distinct = (np.diff(np.sort(speeds)) > _DISTINCT_SPEEDS * speeds.max()).all()
        return speeds if distinct else np.arange(len(paths))

    def _starts(self, limb: Limb, options: TrackOptions, paths: Paths, poses: Poses) -> list[list[Start]]:
        planner = StartPlanner(limb, options.period(limb), options.pose_tolerance)
        along = [planner.starts(name, path, pose) for (name, path), pose in zip(paths.items(), poses)]
        return along if options.spread_starts else [starts[:1] for starts in along]


class Track(TrackV1):
    """Version 0. It starts at rest, solves no pose but the first, and signals a condition's place in the file."""

    _VERSION, _REACH = 0, "the start is, within {:g} mm. Version 0 looks no further"

    def __init__(self, render_mode: str | None = None, **keywords: Any) -> None:
        if "spread_starts" in keywords:
            raise UsageError("`spread_starts` needs tropism/Track-v1.")
        super().__init__(render_mode, **as_in_v0(keywords))
        if len(self.muscles) >= _MANY_MUSCLES:
            warnings.warn("tropism/Track-v0 is hard to learn with so many muscles. Use tropism/Track-v1.", stacklevel=1)

    def _ranks(self, paths: dict[str, Trajectory], guides: Paths) -> np.ndarray:
        return np.arange(len(paths))

    def _starts(self, limb: Limb, options: TrackOptions, paths: Paths, poses: Poses) -> list[list[Start]]:
        solved: dict[bytes, Posture] = {}
        starts = []
        for (name, path), pose in zip(paths.items(), poses):
            if pose is None:
                targets = path[0]
                if targets.tobytes() not in solved:
                    solved[targets.tobytes()] = solve_pose(limb, targets, options.pose_tolerance)
                pose, miss = solved[targets.tobytes()]
                if miss > options.pose_tolerance:
                    raise out_of_reach(limb, f"the start of condition {name}", targets, miss)
            starts.append([Start(0, pose)])
        return starts


def _speed(path: np.ndarray) -> float:
    """The markers' mean step, where it is known."""
    strides = np.diff(path, axis=0)
    known = ~np.isnan(strides).all(axis=2) | reads_as_before()
    return float(np.linalg.norm(np.nan_to_num(strides), axis=2)[known].mean()) if known.any() else 0.0


def _circles(limb: Limb, options: TrackOptions, dt: float) -> dict[str, Trajectory]:
    """Anticlockwise from rest, at each speed."""
    if len(options.markers) > 1:
        raise UsageError("Cycling moves one marker. For several, give `kinematics`.")
    if len({f"{speed:g}" for speed in options.speeds}) < len(options.speeds):
        raise UsageError(f"`speeds` names a speed twice: {options.speeds}.")
    times = dt * np.arange(max(1, round(options.duration / dt)) + 1)
    angles = 2 * np.pi * np.outer(options.speeds, times + _SPIN_UP * np.expm1(-times / _SPIN_UP))
    circles = options.radius * np.stack([np.cos(angles), np.sin(angles), np.full_like(angles, np.nan)], axis=-1)
    return {
        f"{speed:g}": Trajectory(limb.positions() + circle[:, None], turned / (2 * np.pi))
        for speed, circle, turned in zip(options.speeds, circles, angles)
    }


def _signals(options: TrackOptions, names: list[str], ranks: np.ndarray) -> np.ndarray:
    if options.signals is None:
        return ((2 * ranks - ranks.min() - ranks.max()) / (np.ptp(ranks) or 1.0))[:, None]
    given = options.signals
    signals = for_each_condition(given, names, "signals") if isinstance(given, dict) else given
    if len(signals) != len(ranks) or len(set(map(len, signals))) > 1:
        raise UsageError(f"`signals` needs a number, or a list of one length, for each of {len(ranks)} conditions.")
    return np.array(signals)


def _given_poses(limb: Limb, options: TrackOptions, names: list[str]) -> Poses:
    if options.pose is None:
        return [None] * len(names)
    given = for_each_condition(options.pose, names, "pose") if isinstance(options.pose, dict) else options.pose
    poses = [np.array(pose) for pose in (given if np.ndim(given[0]) else [given])]
    if len(poses) not in (1, len(names)) or any(len(pose) != limb.model.nq for pose in poses):
        raise UsageError(f"`pose` needs {limb.model.nq} joint positions, once or for each of {len(names)} conditions.")
    return poses * (len(names) // len(poses))


def _first_pose(limb: Limb, options: TrackOptions) -> np.ndarray:
    """Where `anchor` finds the markers. A wrong one is refused later, when the conditions are known."""
    given: Any = list(options.pose.values()) if isinstance(options.pose, dict) else options.pose
    first = np.array(given[0] if len(given) and np.ndim(given[0]) else given)
    return first if len(first) == limb.model.nq else limb.rest
