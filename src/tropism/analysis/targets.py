"""What a recording says of the movement that was asked for, as against the one that was made."""

from typing import NamedTuple

import numpy as np

from tropism.analysis.projections import pca
from tropism.analysis.recording import Recording, by_condition
from tropism.muscles.recordings.gaps import bridged
from tropism.muscles.tasks.verdict import learnt

_ROUNDING = 1e-7  # metres
_FLAT = 1e-3  # targets spread along a direction only if it has this share of the first one's variance
_ALONG_AN_AXIS = 0.999  # a cosine


def has_paths(recording: Recording) -> bool:
    """Whether the task reports its markers as the muscle tasks do."""
    info = recording.info
    return {"position", "target", "error"} <= set(info) and info["position"].shape[3:] == (3,)


def has_failed(recording: Recording) -> bool:
    """Whether the task is one of following targets, and was not learnt."""
    return has_paths(recording) and not learnt(*trained_errors(recording))


def trained_errors(recording: Recording) -> np.ndarray:
    """The means of `mean_errors` over the trained conditions, or over all if it has none of those: [2]."""
    is_trained = ~np.isin(recording.conditions, recording.held_out)
    return mean_errors(recording)[:, is_trained | ~is_trained.any()].mean(axis=1)


def mean_errors(recording: Recording) -> np.ndarray:
    """Each episode's mean error, and that of holding still, in metres: [2, episode]."""
    info = recording.info
    if (still_error := info.get("still_error")) is None:
        is_free = info["target"] == info["position"]  # a free axis has no error
        offsets = np.where(is_free, 0, info["target"] - info["position"][:, :1])
        still_error = np.linalg.norm(offsets, axis=3).mean(axis=2)
    return np.nanmean([info["error"], still_error], axis=2)


def target_positions(recording: Recording) -> np.ndarray | None:
    """The targets, [episode, step, ...], or None if the task reports none.

    On an axis that is left free the task reports the marker's own position. That is no target, and is 0 here.
    Gaps are filled, so that there is a path to differentiate: `missing_targets` says where they are.
    """
    targets, positions = recording.info.get("target"), recording.info.get("position")
    if targets is None or positions is None or positions.shape != targets.shape:
        return targets
    copied = ((targets == positions) | np.isnan(targets)).all(axis=1, keepdims=True)
    is_free = copied & ~copied.all(axis=tuple(range(2, copied.ndim)), keepdims=True)  # all: the tracking is perfect
    targets = np.where(is_free & ~np.isnan(targets), 0, targets)
    for episode, length in zip(targets, recording.lengths):
        if np.isnan(path := episode[:length]).any():
            columns = bridged(path, recording.dt or 1).reshape(length, -1)
            for column in columns.T:
                if len(known := np.flatnonzero(~np.isnan(column))):
                    column[:] = np.interp(np.arange(length), known, column[known])
            path[:] = columns.reshape(path.shape)
    return targets


def missing_targets(recording: Recording) -> dict[str, np.ndarray]:
    """For each condition, whether each marker's target is missing at each step, [step, marker]."""
    if not has_paths(recording):
        return {}
    missing = by_condition(recording, np.isnan(recording.info["target"]).any(axis=3))
    return {name: share > 0 for name, share in missing.items()}


def laps(recording: Recording) -> float:
    """How far the targets travel, in trips across the room that they take and back. It is 0 if they stay put."""
    targets = target_positions(recording)
    assert targets is not None
    targets = targets.reshape(*targets.shape[:2], -1)
    travelled = np.nansum(np.linalg.norm(np.diff(targets, axis=1), axis=2))
    room = np.linalg.norm(np.nanmax(targets, axis=1) - np.nanmin(targets, axis=1), axis=1).sum()
    return float(travelled / (2 * room)) if room > _ROUNDING else 0.0


class Plane(NamedTuple):
    axes: np.ndarray  # [2, 3]: across the page and up it
    names: tuple[str, ...]  # such as "x", or "0.71 y + 0.71 z"


def plane_of(recording: Recording) -> Plane:
    """The plane in which the targets lie. Where they lie on a line or a point, the markers' paths complete it."""
    targets = target_positions(recording)
    assert targets is not None
    spanned = np.zeros((0, 3))
    for points in (targets, recording.info["position"]):
        points = (points - np.nanmean(points, axis=(0, 1))).reshape(-1, 3)  # each marker about its own middle
        points = points[np.isfinite(points).all(axis=1)]
        points = points - points @ spanned.T @ spanned
        if np.abs(points).max() > _ROUNDING:
            view = pca(points, 2)
            spanned = np.vstack([spanned, view.axes[view.explained > _FLAT * view.explained[0]]])[:2]
    normal = np.linalg.svd(np.vstack([spanned, 1e-3 * np.diag([3, 2, 1])]))[2][2]  # x and then y fill any gap

    # Of all the ways to turn the plane on the page, take the one nearest to the world's axes.
    pair = np.delete(np.eye(3), np.abs(normal).argmax(), axis=0)
    if np.abs(normal).max() < _ALONG_AN_AXIS:
        left, _, right = np.linalg.svd(pair - np.outer(pair @ normal, normal), full_matrices=False)
        pair = left @ right
    return Plane(pair, tuple(map(_axis_label, pair)))


def _axis_label(direction: np.ndarray) -> str:
    if direction.max() > 1 - 1e-6:
        return "xyz"[direction.argmax()]
    terms = [f"{weight:.2f} {axis}" for weight, axis in zip(direction, "xyz") if abs(weight) >= 0.005]
    return " + ".join(terms).replace("+ -", "- ")
