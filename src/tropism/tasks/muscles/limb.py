"""A MuJoCo model, the points on it that a task moves, and what its muscles sense."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from tropism.errors import RunError, UsageError, require, suggest

mujoco = require("mujoco", "mujoco")

ARM = Path(__file__).with_name("arm.xml")
_IK_ATTEMPTS = 8
_IK_STIFFNESS = 1e-3  # metres of error worth a radian away from the resting pose: it only breaks ties
_IK_FIRMNESS = (1.0, 30.0, 1000.0)  # the constraints' weights in turn: starting high would stall the search
_LIMIT_SLACK, _EQUALITY_SLACK = 1e-4, 1e-2  # metres or radians; MuJoCo's equalities are soft
_ACTIVATED = ("mjDYN_INTEGRATOR", "mjDYN_FILTER", "mjDYN_FILTEREXACT", "mjDYN_MUSCLE", "mjDYN_USER")


class Limb:
    """Markers are sites or bodies, by name. Episodes start from the model's first keyframe, if it has one.

    There is a "muscle" for each control. An actuator such as a PID servo has several.
    """

    def __init__(self, xml: str | os.PathLike[str], markers: Sequence[str]) -> None:
        path = Path(xml).expanduser().absolute()
        if not path.is_file():
            raise UsageError(f"There is no MuJoCo model at {path}.")
        try:
            self.model = model = mujoco.MjModel.from_xml_path(str(path))
        except ValueError as error:
            raise UsageError(f"MuJoCo could not load {path}: {error}") from error
        if not model.nu:
            raise UsageError(f"{path} has no actuators, so nothing could move it.")
        self.data = mujoco.MjData(model)
        self.markers = list(markers)
        counts = getattr(model, "actuator_ctrlnum", np.ones(model.nu, int))  # older MuJoCo has one control for each
        names = [mujoco.mj_id2name(model, mujoco.mjtObj.mjOBJ_ACTUATOR, k) or str(k) for k in range(len(counts))]
        self.muscles = [name if n == 1 else f"{name}[{k}]" for name, n in zip(names, counts) for k in range(n)]
        self._actuators = np.repeat(np.arange(len(counts)), counts)  # of each control
        self.rest = np.array(model.key_qpos[0] if model.nkey else model.qpos0)
        self._points = [self._point(name, path) for name in markers]

        dynamics = model.actuator_dyntype[self._actuators]
        is_muscle = dynamics == mujoco.mjtDyn.mjDYN_MUSCLE
        unlimited = np.stack([np.where(is_muscle, 0.0, -1.0), np.ones(model.nu)], axis=1)
        self.control_range = np.where(model.actuator_ctrllimited[:, None], model.actuator_ctrlrange, unlimited)
        shortest, longest = model.actuator_lengthrange.T
        self._middle, self._span = (shortest + longest) / 2, np.where(longest > shortest, (longest - shortest) / 2, 1.0)
        # A servo's or a motor's states are not activations. Of several activations, the last makes the force.
        activated = np.isin(dynamics, [int(getattr(mujoco.mjtDyn, kind)) for kind in _ACTIVATED])
        self._filtered = np.flatnonzero(activated & (model.actuator_actadr[self._actuators] >= 0))
        self._activations = (model.actuator_actadr + model.actuator_actnum - 1)[self._actuators[self._filtered]]

    def _point(self, name: str, path: Path) -> np.ndarray:
        """A live view of a marker's position."""
        sites = [self.model.site(k).name for k in range(self.model.nsite)]
        bodies = [self.model.body(k).name for k in range(self.model.nbody)]
        if name and name in sites:
            return self.data.site_xpos[sites.index(name)]
        if name and name in bodies:
            return self.data.xpos[bodies.index(name)]
        raise UsageError(f"{path} has no site or body named {name!r} for `markers`.{suggest(name, sites + bodies)}")

    def place(self, pose: np.ndarray, nudge: np.ndarray | None = None) -> None:
        """Put the limb in `pose`, moved by `nudge` along each degree of freedom. All else is as in the keyframe."""
        if self.model.nkey:
            mujoco.mj_resetDataKeyframe(self.model, self.data, 0)
        else:
            mujoco.mj_resetData(self.model, self.data)
        self.data.qpos[:] = pose
        if nudge is not None:
            mujoco.mj_integratePos(self.model, self.data.qpos, nudge, 1.0)
        mujoco.mj_forward(self.model, self.data)

    def advance(self, control: np.ndarray, repeat: int) -> None:
        due = self.data.time + (repeat - 0.5) * self.model.opt.timestep
        self.data.ctrl[:] = control
        mujoco.mj_step(self.model, self.data, repeat)
        mujoco.mj_forward(self.model, self.data)  # a step leaves positions and lengths one substep stale
        if self.data.time < due or self.data.warning.number[mujoco.mjtWarning.mjWARN_BADQACC]:
            raise RunError("The MuJoCo simulation became unstable. Give the model a smaller timestep or more damping.")

    def positions(self) -> np.ndarray:
        """The markers, in metres, [M, 3]."""
        return np.array(self._points)

    def lengths(self) -> np.ndarray:
        """Muscle lengths, where [-1, 1] spans each one's range."""
        return (self.data.actuator_length - self._middle) / self._span

    def velocities(self) -> np.ndarray:
        """Rates of change of `lengths`, per second."""
        return self.data.actuator_velocity / self._span

    def activations(self) -> np.ndarray:
        """Each muscle's activation; for an actuator with no dynamics, its control."""
        levels = self.data.ctrl.copy()
        levels[self._filtered] = self.data.act[self._activations]
        return levels

    def route(self, muscle: int) -> np.ndarray:
        """The points that a muscle's tendon passes through, [P, 3]; none for an actuator on a joint."""
        actuator = self._actuators[muscle]
        if self.model.actuator_trntype[actuator] != mujoco.mjtTrn.mjTRN_TENDON:
            return np.empty((0, 3))
        tendon = self.model.actuator_trnid[actuator, 0]
        first = self.data.ten_wrapadr[tendon]
        return self.data.wrap_xpos.reshape(-1, 3)[first : first + self.data.ten_wrapnum[tendon]]

    def solve_pose(self, targets: np.ndarray, tolerance: float) -> tuple[np.ndarray, float]:
        """Inverse kinematics: a pose whose markers are at `targets` [M, 3] (NaN: free), and its largest miss.

        The limits of joints and tendons, and equality constraints such as a shoulder's couplings, are respected.
        """
        model, data, fixed = self.model, self.data, ~np.isnan(targets)
        self.place(self.rest)  # a marker or a constraint may hang on a body that the keyframe moves
        low, high = np.full(model.nv, -np.inf), np.full(model.nv, np.inf)
        for joint in np.flatnonzero(model.jnt_limited & (model.jnt_type >= int(mujoco.mjtJoint.mjJNT_SLIDE))):
            dof = model.jnt_dofadr[joint]
            low[dof], high[dof] = model.jnt_range[joint] - self.rest[model.jnt_qposadr[joint]]

        def residuals(nudge: np.ndarray, firmness: float) -> np.ndarray:
            data.qpos[:] = self.rest
            mujoco.mj_integratePos(model, data.qpos, nudge, 1.0)
            mujoco.mj_fwdPosition(model, data)
            breaches = firmness * np.concatenate([data.efc_pos[: data.ne], self._past_limits()])
            return np.concatenate([(self.positions() - targets)[fixed], breaches, _IK_STIFFNESS * nudge])

        rng, tried = np.random.default_rng(0), []
        for attempt in range(_IK_ATTEMPTS):  # a straight limb is a saddle, so even the first guess is off the rest
            nudge = np.clip(rng.normal(0, 0.5 if attempt else 0.01, model.nv), low, high)
            for firmness in _IK_FIRMNESS:
                nudge = least_squares(residuals, nudge, bounds=(low, high), ftol=1e-4, max_nfev=50, args=(firmness,)).x
                residuals(nudge, firmness)
                if self._is_allowed():
                    miss = np.linalg.norm(np.where(fixed, self.positions() - targets, 0.0), axis=1).max()
                    tried.append((data.qpos.copy(), float(miss)))
                    break
            if tried and tried[-1][1] <= tolerance:
                break
        if not tried:
            raise UsageError(
                "Inverse kinematics found no pose that keeps to all of the model's limits and equality constraints. "
                "Check that they agree with each other, or give `pose`."
            )
        return min(tried, key=lambda pose_and_miss: pose_and_miss[1])

    def _past_limits(self) -> np.ndarray:
        """How far each limited tendon (metres) and ball joint (radians) is outside its range; 0 within it."""
        model, data = self.model, self.data
        tendons = np.flatnonzero(model.tendon_limited)
        balls = np.flatnonzero(model.jnt_limited & (model.jnt_type == int(mujoco.mjtJoint.mjJNT_BALL)))
        turns = data.qpos[model.jnt_qposadr[balls, None] + np.arange(4)]  # quaternions, [J, 4]
        angles = 2 * np.arctan2(np.linalg.norm(turns[:, 1:], axis=1), np.abs(turns[:, 0]))
        values = np.concatenate([data.ten_length[tendons], angles])
        return values - np.clip(values, *np.concatenate([model.tendon_range[tendons], model.jnt_range[balls]]).T)

    def _is_allowed(self) -> bool:
        equalities = np.abs(self.data.efc_pos[: self.data.ne])
        return bool((np.abs(self._past_limits()) <= _LIMIT_SLACK).all() and (equalities <= _EQUALITY_SLACK).all())
