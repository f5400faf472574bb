"""Smooth functions of where a movement has got to and of its condition: what can be said of neurons with no model.

Each basis is given by a kernel, which says how alike two samples are: alike along the movement, times alike in
condition. Conditions are alike by their speed, place and signal, and never by name, so that a basis can predict one
that it was not fitted to. On a circle this amounts to harmonics of the phase times a smooth function of the speed.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

Kernel = Callable[[int | slice], np.ndarray]  # how like one sample each is, [S]; given all, how like itself each is

_SCALES = {2.0: 1.0, 1.0: 1.0, 0.5: 0.3, 0.25: 0.06, 0.125: 0.01}  # a width, in radians of a cycle: its weight
_DRIFT = 0.1  # the weight of time beside phase, for what differs from one cycle to the next
_MOST_FUNCTIONS = 240
_ROUNDING = 1e-5  # of the targets' size


class Course(NamedTuple):
    """What is known of one condition before anything moves. What a task does not report has a width of 0."""

    targets: np.ndarray  # [T, D]
    phases: np.ndarray  # cycles completed, [T, 1]
    signal: np.ndarray  # what the policy is told, [K]


def smooth_bases(courses: Sequence[Course], kept: np.ndarray) -> list[np.ndarray]:
    """Bases [S, functions] for the comparison to choose among. `kept` picks the S from all the samples, end to end."""
    lengths = [len(course.targets) for course in courses]
    owners = np.repeat(np.arange(len(courses)), lengths)[kept]
    alike = _alike_in_condition(courses)

    def kernel(places: Sequence[np.ndarray]) -> Kernel:
        """`places` holds a point [T, P] for each step of each condition."""
        points = np.concatenate(places)[kept]

        def column(sample: int | slice) -> np.ndarray:
            squares = np.square(points - points[sample]).sum(axis=1)
            along = sum(weight * np.exp(squares / (-2 * width**2)) for width, weight in _SCALES.items())
            return along * alike[owners[sample], owners]

        return column

    time = kernel([2 * np.pi * np.arange(length)[:, None] / max(lengths) for length in lengths])
    kernels = [time]
    if len(set(lengths)) > 1:  # one movement, made faster or slower
        kernels.append(kernel([np.linspace(0, 2 * np.pi, length)[:, None] for length in lengths]))
    loops = [kernel(places) for places in (_round_a_cycle(courses), _along_the_path(courses)) if places]
    if loops:
        kernels += [*loops, lambda sample: loops[0](sample) + _DRIFT * time(sample)]
    return [_functions(each, len(owners)) for each in kernels]


def rate_of_change(values: np.ndarray) -> np.ndarray:
    """For each step, [T, N]."""
    return np.gradient(values, axis=0) if len(values) > 1 else np.zeros_like(values)


def _round_a_cycle(courses: Sequence[Course]) -> list[np.ndarray]:
    angles = [2 * np.pi * course.phases for course in courses if course.phases.size]
    return [np.hstack([np.cos(angle), np.sin(angle)]) for angle in angles]


def _along_the_path(courses: Sequence[Course]) -> list[np.ndarray]:
    """The target's place and heading, which tell the phase where the task does not. Empty if no target moves."""
    size, places = _size(courses), []
    if not any(np.ptp(course.targets, axis=0).max(initial=0) > _ROUNDING * size for course in courses):
        return []
    for course in courses:
        velocity = rate_of_change(course.targets)
        speed = np.linalg.norm(velocity, axis=1, keepdims=True)
        heading = velocity / (speed + 0.02 * speed.max() + _ROUNDING * size)  # it fades where the target rests
        places.append(np.hstack([course.targets / size, heading]) / np.sqrt(2))
    return places


def _size(courses: Sequence[Course]) -> float:
    """The targets' root mean square distance from their middle, or 1 if they are all one point."""
    targets = np.concatenate([course.targets for course in courses])
    size = float(np.linalg.norm(targets.std(axis=0)))
    return size if size > _ROUNDING * np.abs(targets).max(initial=0) else 1.0


def _alike_in_condition(courses: Sequence[Course]) -> np.ndarray:
    """[C, C]: what all conditions share, a trend across them, and less of anything else that is smooth."""
    size = _size(courses)
    progress = [course.phases if course.phases.size else course.targets / size for course in courses]
    speeds = np.array([np.linalg.norm(rate_of_change(each), axis=1).mean() for each in progress])
    extents = np.array([[course.targets.min(axis=0), course.targets.max(axis=0)] for course in courses])
    # Speeds and extents that hardly differ between conditions must not be blown up to look as if they did.
    movements = np.column_stack(
        [speeds / max(speeds.std(), 0.1 * speeds.mean(), _ROUNDING), extents.reshape(len(courses), -1) / (2 * size)]
    )
    signals = np.array([course.signal for course in courses])
    signals = signals / signals.std(axis=0) / np.sqrt(max(signals.shape[1], 1))

    alike = np.ones((len(courses), len(courses)))
    for traits in (movements, signals):
        traits = traits - traits.mean(axis=0)
        squares = np.square(traits[:, None] - traits).sum(axis=2)
        alike += 0.1 * traits @ traits.T + 0.2 * np.exp(-squares / 8) + 0.01 * np.exp(-squares)
    return alike


def _functions(kernel: Kernel, samples: int) -> np.ndarray:
    """Functions F [S, K] such that F F^T is nearly the kernel, by pivoted Cholesky: each fills the largest gap left."""
    functions = np.zeros((_MOST_FUNCTIONS, samples))
    gaps = kernel(slice(None))
    least = 1e-7 * gaps.max()
    for count in range(_MOST_FUNCTIONS):
        pivot = int(gaps.argmax())
        if gaps[pivot] < least:
            return functions[:count].T
        functions[count] = (kernel(pivot) - functions[:count, pivot] @ functions[:count]) / np.sqrt(gaps[pivot])
        gaps -= functions[count] ** 2
    return functions.T
