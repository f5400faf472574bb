"""Following kinematics: cycling with the planar arm, or the user's own movements with the user's own model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field

from tropism.errors import UsageError
from tropism.recordings.conditions import choose_conditions, for_each_condition, spelt
from tropism.recordings.kinematics import KinematicsOptions, Trajectory, read_kinematics
from tropism.settings.fields import Positive
from tropism.settings.lists import Positives, Vector, listed
from tropism.tasks.muscles.limb import ARM, Limb
from tropism.tasks.muscles.movement import Condition, Movement, MovementOptions, checked

_HELD_OUT_SPEEDS = (0.8, 1.1)
_SPIN_UP = 0.1  # seconds: the time constant with which cycling reaches its speed


def _names(value: Any) -> Any:
    return [spelt(item) if isinstance(item, int | float | np.number) else item for item in listed(value)]


Names = Annotated[tuple[str, ...], BeforeValidator(_names)]


class TrackOptions(KinematicsOptions, MovementOptions):
    """What has one value for each condition is a dict by name, or a list in the order of the kinematics."""

    xml: Path = ARM
    """The MuJoCo model."""
    markers: Annotated[Names, Field(min_length=1)] = ("hand",)
    """The sites or bodies that follow the kinematics."""
    held_out: Names | None = None
    """Conditions that training never draws. None: two of the default speeds."""
    signals: tuple[Vector, ...] | dict[Any, Vector] | None = None
    """What the policy is told in each condition. None: the speed, or the condition's place, scaled to [-1, 1]."""
    pose: Vector | tuple[Vector, ...] | dict[Any, Vector] | None = None
    """The starting qpos, or one for each condition. None: found by inverse kinematics."""
    pose_tolerance: Positive = 0.01
    """How far, in metres, inverse kinematics may leave a marker from its first target."""
    speeds: Positives = (0.6, 0.7, 0.8, 0.9, 1.0, 1.1, 1.2)
    """Cycling: turns a second in each condition."""
    radius: Positive = 0.1
    """Cycling: the circle's radius in metres, about the marker's resting place in the x-y plane."""
    duration: Positive = 2.0
    """Cycling: seconds in an episode."""


class Track(Movement):
    """Keep the markers on their moving targets until the condition's kinematics end."""

    def __init__(self, render_mode: str | None = None, **keywords: Any) -> None:
        options = checked(TrackOptions, keywords)
        limb = Limb(options.xml, options.markers)
        dt, cycling = options.period(limb), options.kinematics is None
        if cycling:
            paths = _circles(limb, options, dt)
        elif unused := sorted({"speeds", "radius", "duration"} & set(keywords)):
            raise UsageError(f"`{unused[0]}` shapes the built-in cycling, and has no effect on your own kinematics.")
        else:
            paths = read_kinematics(options, options.markers, dt)

        held_out: Sequence[str] | None = options.held_out
        if held_out is None:
            held_out = _names(_HELD_OUT_SPEEDS) if cycling and "speeds" not in keywords else ()
        held_out = choose_conditions(held_out, paths, "held_out")
        signals = _signals(options, list(paths), np.array(options.speeds) if cycling else np.arange(len(paths)))
        poses = _poses(limb, options, paths)
        conditions = [
            Condition(name, path.targets, pose, signal, name in held_out, path.phases)
            for (name, path), pose, signal in zip(paths.items(), poses, signals)
        ]
        super().__init__(limb, conditions, options, render_mode)


def _circles(limb: Limb, options: TrackOptions, dt: float) -> dict[str, Trajectory]:
    """Anticlockwise from rest, at each speed."""
    if len(options.markers) > 1:
        raise UsageError("Cycling moves one marker. For several, give `kinematics`.")
    if len({f"{speed:g}" for speed in options.speeds}) < len(options.speeds):
        raise UsageError(f"`speeds` names a speed twice: {options.speeds}.")
    limb.place(limb.rest)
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


def _poses(limb: Limb, options: TrackOptions, paths: dict[str, Trajectory]) -> list[np.ndarray]:
    if options.pose is not None:
        given = for_each_condition(options.pose, paths, "pose") if isinstance(options.pose, dict) else options.pose
        poses = [np.array(pose) for pose in (given if np.ndim(given[0]) else [given])]
        if len(poses) not in (1, len(paths)) or any(len(pose) != limb.model.nq for pose in poses):
            raise UsageError(
                f"`pose` needs {limb.model.nq} joint positions, once or for each of {len(paths)} conditions."
            )
        return poses * (len(paths) // len(poses))
    solved: dict[bytes, tuple[np.ndarray, float]] = {}
    for name, (targets, _) in paths.items():
        if (start := targets[0].tobytes()) not in solved:
            solved[start] = limb.solve_pose(targets[0], options.pose_tolerance)
        if solved[start][1] > options.pose_tolerance:
            limb.place(limb.rest)
            raise UsageError(
                f"No pose brings the markers within {solved[start][1]:.3f} m of the start of condition {name}, "
                f"{targets[0].round(3).tolist()}; at rest they are at {limb.positions().round(3).tolist()}. Kinematics "
                "are in metres, in the model's world frame. If these are, give `pose` or raise `pose_tolerance`."
            )
    return [solved[targets[0].tobytes()][0] for targets, _ in paths.values()]
