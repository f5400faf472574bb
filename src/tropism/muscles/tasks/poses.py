"""Inverse kinematics: a pose for one set of targets, and the poses along a path at which episodes may start.

Both respect the limits of joints and tendons, and equality constraints such as a shoulder's couplings.
"""

import warnings
import zlib
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares

from tropism.errors import UsageError
from tropism.muscles.tasks.limb import Limb
from tropism.muscles.tasks.models import mujoco
from tropism.muscles.tasks.movement import Start, distance

_ATTEMPTS = 8
_STIFFNESS = 1e-3  # metres of error worth a radian away from the resting pose: it only breaks ties
_FIRMNESS = (1.0, 30.0, 1000.0)  # the constraints' weights in turn: starting high would stall the search
_LIMIT_SLACK, _EQUALITY_SLACK = 1e-4, 1e-2  # metres or radians; MuJoCo's equalities are soft
_NEWTON_STEPS, _LONGEST_STEP, _SETTLED = 20, 0.2, 5e-3  # the last two in radians
_EASE, _DAMPING = 0.05, 0.01  # the error worth a radian away from home, and a radian's step, over the longest lever
_MARGIN = 0.2  # of a joint's range
_SPACING = 0.1  # seconds between the places that are solved for
_MOST_PLACES = 100
_KEPT = 256  # plans, each of one condition
_PLANS: dict[tuple, list[Start]] = {}


class Posture(NamedTuple):
    pose: np.ndarray  # qpos
    miss: float  # metres from its target to the marker that is furthest off


def solve_pose(limb: Limb, targets: np.ndarray, tolerance: float) -> Posture:
    """A pose near the resting one whose markers are at `targets` [M, 3] (NaN: free), searched for from several."""
    model, data, fixed = limb.model, limb.data, ~np.isnan(targets)
    limb.place(limb.rest)  # a marker or a constraint may hang on a body that the keyframe moves
    low, high = np.full(model.nv, -np.inf), np.full(model.nv, np.inf)
    for joint in _ranged_joints(model):
        dof = model.jnt_dofadr[joint]
        low[dof], high[dof] = model.jnt_range[joint] - limb.rest[model.jnt_qposadr[joint]]

    def residuals(nudge: np.ndarray, firmness: float) -> np.ndarray:
        data.qpos[:] = limb.rest
        mujoco.mj_integratePos(model, data.qpos, nudge, 1.0)
        mujoco.mj_fwdPosition(model, data)
        breaches = firmness * np.concatenate([data.efc_pos[: data.ne], _past_limits(limb)])
        return np.concatenate([(limb.positions() - targets)[fixed], breaches, _STIFFNESS * nudge])

    rng, tried = np.random.default_rng(0), []
    for attempt in range(_ATTEMPTS):  # a straight limb is a saddle, so even the first guess is off the rest
        nudge = np.clip(rng.normal(0, 0.5 if attempt else 0.01, model.nv), low, high)
        for firmness in _FIRMNESS:
            nudge = least_squares(residuals, nudge, bounds=(low, high), ftol=1e-4, max_nfev=50, args=(firmness,)).x
            residuals(nudge, firmness)
            if _is_allowed(limb):
                tried.append(_posture(limb, targets))
                break
        if tried and tried[-1].miss <= tolerance:
            break
    if not tried:
        raise UsageError(
            "Inverse kinematics found no pose that keeps to all of the model's limits and equality constraints. "
            "Check that they agree with each other, or give `pose`."
        )
    return min(tried, key=lambda posture: posture.miss)


class _PathSolver:
    """Poses that follow on from each other, by Newton steps, and that keep out of contacts too.

    A redundant limb has many poses for one target. It takes the one nearest `home`, and moves most the joints with the
    longest levers, as a person moves the elbow before the wrist.
    """

    def __init__(self, limb: Limb, home: np.ndarray) -> None:
        self._limb, self._home = limb, home
        limb.place(home)
        levers = np.linalg.norm(limb.jacobians(), axis=1).max(axis=0)
        longest = levers.max() or 1.0
        self._reluctance = np.diag(np.where(levers > 0, longest / np.maximum(levers, longest / 10), 1.0) ** 2)
        self._ease, self._damping = (_EASE * longest) ** 2, (_DAMPING * longest) ** 2

    def move(self, pose: np.ndarray, targets: np.ndarray) -> Posture:
        """From `pose` to `targets` [M, 3] (NaN: free): first at ease, and then as near as it can get."""
        limb, fixed = self._limb, ~np.isnan(targets)
        limb.place(pose)
        model, data, away = limb.model, limb.data, np.empty(limb.model.nv)
        for ease in (self._ease, 0.0):
            for _ in range(_NEWTON_STEPS):
                mujoco.mj_differentiatePos(model, away, 1.0, self._home, data.qpos)
                breaches, by_joints = _breaches(limb)
                residuals = np.concatenate([(limb.positions() - targets)[fixed], breaches])
                slopes = np.concatenate([limb.jacobians()[fixed], by_joints])
                curvature = slopes.T @ slopes + (ease + self._damping) * self._reluctance
                step = np.linalg.solve(curvature, -slopes.T @ residuals - ease * self._reluctance @ away)
                longest = np.abs(step).max()
                mujoco.mj_integratePos(model, data.qpos, step, _LONGEST_STEP / max(longest, _LONGEST_STEP))
                mujoco.mj_fwdPosition(model, data)
                if longest < _SETTLED:
                    break
        return _posture(limb, targets)

    def velocity(self, pose: np.ndarray, velocities: np.ndarray) -> np.ndarray:
        """The least qvel that moves the markers at `velocities` [M, 3] (NaN: free) and keeps the equalities."""
        limb, fixed = self._limb, ~np.isnan(velocities)
        limb.place(pose)
        markers = limb.jacobians()[fixed]
        slopes = np.concatenate([markers, _breaches(limb)[1][: limb.data.ne]])
        return np.linalg.solve(slopes.T @ slopes + self._damping * self._reluctance, markers.T @ velocities[fixed])


def at_ease(limb: Limb) -> np.ndarray:
    """The model's keyframe or, if it has none, its rest with each joint brought in from the ends of its range.

    Many models rest straight and at their limits, where a small step of the marker takes a large one of the joints.
    """
    model, pose = limb.model, limb.rest.copy()
    if not model.nkey:
        for joint in _ranged_joints(model):
            (low, high), at = model.jnt_range[joint], model.jnt_qposadr[joint]
            pose[at] = np.clip(pose[at], low + _MARGIN * (high - low), high - _MARGIN * (high - low))
    return pose


def _beyond_limit(limb: Limb, pose: np.ndarray) -> str | None:
    """The name or number of a hinge or slide that `pose` puts well outside its range. MuJoCo's limits are soft."""
    model = limb.model
    for joint in _ranged_joints(model):
        low, high = model.jnt_range[joint]
        if abs(pose[model.jnt_qposadr[joint]] - (low + high) / 2) > (0.5 + _MARGIN) * (high - low):
            return str(model.joint(joint).name or joint)
    return None


def _ranged_joints(model: Any) -> np.ndarray:
    """The hinges and slides that have limits."""
    return np.flatnonzero(model.jnt_limited & (model.jnt_type >= int(mujoco.mjtJoint.mjJNT_SLIDE)))


def _posture(limb: Limb, targets: np.ndarray) -> Posture:
    misses = np.linalg.norm(np.nan_to_num(limb.positions() - targets), axis=1)
    return Posture(limb.data.qpos.copy(), float(misses.max()))


def _breaches(limb: Limb) -> tuple[np.ndarray, np.ndarray]:
    """How far the equalities, and then any limits and contacts, are broken, [R], and the derivatives, [R, nv]."""
    model, data = limb.model, limb.data
    slopes = np.zeros((data.nefc, model.nv))
    if data.nefc and mujoco.mj_isSparse(model):
        mujoco.mju_sparse2dense(slopes, data.efc_J, data.efc_J_rownnz, data.efc_J_rowadr, data.efc_J_colind)
    else:
        slopes[:] = data.efc_J[: slopes.size].reshape(slopes.shape)
    rows = np.r_[: data.ne, data.ne + data.nf : data.nefc]  # between them is friction
    return data.efc_pos[rows], slopes[rows]


def _past_limits(limb: Limb) -> np.ndarray:
    """How far each limited tendon (metres) and ball joint (radians) is outside its range; 0 within it."""
    model, data = limb.model, limb.data
    tendons = np.flatnonzero(model.tendon_limited)
    balls = np.flatnonzero(model.jnt_limited & (model.jnt_type == int(mujoco.mjtJoint.mjJNT_BALL)))
    turns = data.qpos[model.jnt_qposadr[balls, None] + np.arange(4)]  # quaternions, [J, 4]
    angles = 2 * np.arctan2(np.linalg.norm(turns[:, 1:], axis=1), np.abs(turns[:, 0]))
    values = np.concatenate([data.ten_length[tendons], angles])
    return values - np.clip(values, *np.concatenate([model.tendon_range[tendons], model.jnt_range[balls]]).T)


def _is_allowed(limb: Limb) -> bool:
    equalities = np.abs(limb.data.efc_pos[: limb.data.ne])
    return bool((np.abs(_past_limits(limb)) <= _LIMIT_SLACK).all() and (equalities <= _EQUALITY_SLACK).all())


class StartPlanner:
    """Finds where along a path an episode may start, and refuses a path that the model cannot follow.

    A run makes dozens of copies of a task, so the latest plans are kept, by everything that they depend on.
    """

    def __init__(self, limb: Limb, dt: float, tolerance: float) -> None:
        self._limb, self._dt, self._tolerance = limb, dt, tolerance
        saved = np.empty(mujoco.mj_sizeModel(limb.model), np.uint8)
        mujoco.mj_saveModel(limb.model, None, saved)
        self._key = (zlib.crc32(saved.data), saved.size, tuple(limb.markers), dt, tolerance)

    def starts(self, name: str, targets: np.ndarray, given: np.ndarray | None) -> list[Start]:
        """Poses along `targets` [T + 1, M, 3], each moving as its target does. The first is `given`, if that is."""
        if given is not None:
            self._check(name, targets[0], given)
        key = (*self._key, targets.tobytes(), None if given is None else given.tobytes())
        plan = _PLANS.pop(key, None) or self._solve(name, targets, given)
        _PLANS[key] = plan
        for oldest in list(_PLANS)[:-_KEPT]:
            _PLANS.pop(oldest, None)
        return deepcopy(plan)

    def _check(self, name: str, targets: np.ndarray, pose: np.ndarray) -> None:
        if (joint := _beyond_limit(self._limb, pose)) is not None:
            raise UsageError(f"Condition {name}'s `pose` puts joint {joint} past its limit. Angles are in radians.")
        self._limb.place(pose)
        if (miss := distance(np.nan_to_num(targets - self._limb.positions()))) > self._tolerance:
            warnings.warn(
                f"`pose` starts the markers {1000 * miss:.0f} mm from their targets. That counts in the movement's "
                "size and in the error of holding still. If you mean it, raise `pose_tolerance`.",
                stacklevel=1,
            )

    def _solve(self, name: str, targets: np.ndarray, given: np.ndarray | None) -> list[Start]:
        limb, dt, tolerance = self._limb, self._dt, self._tolerance
        last, velocities = len(targets) - 1, np.gradient(targets, dt, axis=0)
        spacing = max(round(_SPACING / dt), -(-last // _MOST_PLACES))
        pose = at_ease(limb) if given is None else given
        solver, poses = _PathSolver(limb, pose), {} if given is None else {0: given}
        pose = solver.move(pose, targets[0]).pose  # it may be a long way, and take more than one move to settle
        for step in [*range(spacing * len(poses), last, spacing), last]:
            if np.isnan(targets[step]).all():  # no episode starts in a gap
                continue
            pose, miss = solver.move(pose, targets[step])
            if miss > tolerance:  # perhaps only from here
                pose, miss = solve_pose(limb, targets[step], tolerance)
            if miss > tolerance:
                raise out_of_reach(limb, f"condition {name} at {step * dt:g} s", targets[step], miss)
            poses[step] = pose
        poses.pop(last, None)
        return [Start(step, pose, solver.velocity(pose, velocities[step])) for step, pose in poses.items()]


def out_of_reach(limb: Limb, place: str, targets: np.ndarray, miss: float) -> UsageError:
    limb.place(at_ease(limb))
    return UsageError(
        f"The model cannot reach {place}: no pose brings the markers within {1000 * miss:.0f} mm of "
        f"{targets.round(3).tolist()}, and at rest they are at {limb.positions().round(3).tolist()}. Kinematics are in "
        "metres, in the model's world frame, and `scale`, `anchor` and `offset` bring them there. If the file's "
        "axes are not the model's, choose them with `columns`: MARKER_x,MARKER_z is the level plane of a file whose y "
        "is up. To train on a path that is a little out of reach, raise `pose_tolerance`."
    )
