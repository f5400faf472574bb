"""Low-dimensional views of population activity: principal components, and the planes in which it rotates."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import linalg

from tropism.errors import UsageError


def trials(activity: Any, name: str = "activity") -> list[np.ndarray]:
    """A float64 [T, N] for each trial, from one such array, a list of them, or [K, T, N] padded with NaN."""
    blocks = [activity] if np.ndim(activity[0] if len(activity) else 0) == 1 else activity
    found = [np.asarray(block, np.float64) for block in blocks]
    if not found or any(block.ndim != 2 or block.shape[1] != found[0].shape[1] for block in found):
        raise UsageError(f"`{name}` must be [time, unit], [trial, time, unit], or a list of [time, unit] arrays.")
    found = [block[: max(np.flatnonzero(~np.isnan(block).all(axis=1)), default=-1) + 1] for block in found]
    for k, block in enumerate(found):
        if not block.size or not np.isfinite(block).all():
            raise UsageError(f"`{name}` is empty, or has NaN or infinite values before its end, in trial {k}.")
    return found


@dataclass(frozen=True, eq=False)
class Projection:
    """Orthonormal axes in the space of N units. Call it on activity [..., N] to get coordinates [..., K]."""

    mean: np.ndarray
    """[N]."""
    axes: np.ndarray
    """[K, N]."""
    explained: np.ndarray
    """The share of the variance along each axis, [K]."""

    def __call__(self, activity: Any) -> np.ndarray:
        return (np.asarray(activity) - self.mean) @ self.axes.T


@dataclass(frozen=True, eq=False)
class Rotations(Projection):
    """Axes 0 and 1 span the plane of the fastest rotation, 2 and 3 the next, and so on. Each turns anticlockwise."""

    frequencies: np.ndarray
    """Turns per unit of time in each plane, [K / 2]."""
    r2: float
    """How much of the activity's rate of change the rotations explain."""
    r2_linear: float
    """The same for unconstrained linear dynamics, which is the most that `r2` could be."""
    shared: np.ndarray | None = None
    """The mean over conditions at each time, [T, N], if the fit took it away."""

    def __call__(self, activity: Any) -> np.ndarray:
        """Coordinates of activity [..., time, unit] that starts where the trials did, less what the fit took away."""
        activity = np.asarray(activity)
        if self.shared is None:
            return super().__call__(activity)
        if activity.ndim < 2 or not np.isnan(activity[..., len(self.shared) :, :]).all():
            warnings.warn(
                f"jPCA took away the mean over conditions at each of {len(self.shared)} times, and activity of shape "
                f"{activity.shape} does not line up with them, so only its overall mean was taken away. Give "
                "[trial, time, unit] or [time, unit], or fit with subtract_mean=False.",
                stacklevel=2,
            )
            return super().__call__(activity)
        times = np.minimum(np.arange(activity.shape[-2]), len(self.shared) - 1)  # any later rows are padding
        return (activity - self.shared[times]) @ self.axes.T


def pca(activity: Any, components: int = 3) -> Projection:
    """Principal components over all trials and times. There are fewer if the activity spans fewer dimensions."""
    if components < 1:
        raise UsageError(f"`components` must be at least 1, not {components}.")
    samples = np.concatenate(trials(activity))
    mean = samples.mean(axis=0)
    _, spreads, axes = linalg.svd(samples - mean, full_matrices=False)
    kept = min(components, int((spreads > 1e-6 * spreads[0] + 1e-12 * np.abs(samples).max()).sum()))
    axes = axes[:kept]
    signs = np.sign(axes[np.arange(kept), np.abs(axes).argmax(axis=1)])  # so that plots do not flip between runs
    return Projection(mean, axes * signs[:, None], spreads[:kept] ** 2 / (np.sum(spreads**2) or 1.0))


def jpca(activity: Any, dt: float = 1.0, components: int = 6, subtract_mean: bool = True) -> Rotations:
    """jPCA (Churchland et al. 2012): fit dx/dt = x M, with M skew-symmetric, to the top principal components.

    `activity` has a trial for each condition, sampled every `dt`. With `subtract_mean`, the mean over conditions is
    first taken away at each time, as in the paper; one condition is left as it is.
    """
    if not dt > 0:
        raise UsageError(f"`dt` must be positive, not {dt}.")
    blocks = trials(activity)
    mean, shared = np.concatenate(blocks).mean(axis=0), None
    if subtract_mean and len(blocks) > 1:
        longest = max(map(len, blocks))
        shared = np.array([np.mean([b[t] for b in blocks if t < len(b)], axis=0) for t in range(longest)])
        blocks = [block - shared[: len(block)] for block in blocks]
    reduced = pca(blocks, components)
    paths = [reduced(block) for block in blocks]
    # Pairing each difference with its midpoint makes a pure rotation's M exactly skew-symmetric, at any dt.
    x = np.concatenate([(path[1:] + path[:-1]) / 2 for path in paths])
    dx = np.concatenate([np.diff(path, axis=0) for path in paths])
    if x.shape[1] < 2 or len(x) <= x.shape[1]:
        raise UsageError(f"jPCA needs activity that varies in two dimensions or more, but has {x.shape[1]} to fit.")

    skew = linalg.solve_continuous_lyapunov(x.T @ x, x.T @ dx - dx.T @ x)  # the least-squares condition on M
    speeds, vectors = linalg.eigh(1j * skew)
    fastest = np.argsort(-speeds)[: x.shape[1] // 2]
    planes = np.stack([vectors[:, fastest].imag, vectors[:, fastest].real], axis=-1).reshape(x.shape[1], -1)
    basis, triangle = linalg.qr(planes, mode="economic")
    basis *= np.where(np.diag(triangle) < 0, -1, 1)

    def fit(dynamics: np.ndarray) -> float:
        return float(1 - np.sum((dx - x @ dynamics) ** 2) / np.sum(dx**2))

    return Rotations(
        mean=mean,
        axes=basis.T @ reduced.axes,
        explained=reduced.explained @ basis**2,
        frequencies=np.arctan(speeds[fastest] / 2) / (np.pi * dt),
        r2=fit(skew),
        r2_linear=fit(linalg.lstsq(x, dx)[0]),
        shared=shared,
    )
