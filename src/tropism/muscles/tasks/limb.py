"""A MuJoCo model, the points on it that a task moves, and what its muscles sense."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tropism.errors import RunError, UsageError, suggest
from tropism.muscles.tasks.models import load_model, mujoco

_ACTIVATED = ("mjDYN_INTEGRATOR", "mjDYN_FILTER", "mjDYN_FILTEREXACT", "mjDYN_MUSCLE", "mjDYN_USER")


class Limb:
    """Markers are sites or bodies, by name. Episodes start from the model's first keyframe, if it has one.

    There is a "muscle" for each control. An actuator such as a PID servo has several.
    """

    def __init__(self, source: Any, markers: Sequence[str]) -> None:
        self.model, self._name = model, name = load_model(source)
        if not model.nu:
            raise UsageError(f"{name} has no actuators, so nothing could move it.")
        self.data = mujoco.MjData(model)
        self.markers = list(markers)
        counts = getattr(model, "actuator_ctrlnum", np.ones(model.nu, int))  # older MuJoCo has one control for each
        names = [mujoco.mj_id2name(model, mujoco.mjtObj.mjOBJ_ACTUATOR, k) or str(k) for k in range(len(counts))]
        self.muscles = [name if n == 1 else f"{name}[{k}]" for name, n in zip(names, counts) for k in range(n)]
        self.actuators = np.repeat(np.arange(len(counts)), counts)  # of each control
        self.rest = np.array(model.key_qpos[0] if model.nkey else model.qpos0)
        self._points, self._bodies = zip(*(self.find(marker, "markers") for marker in markers))
        self.load: Callable[[], np.ndarray] | None = None  # gives outside forces on the joints, at each physics step

        dynamics = model.actuator_dyntype[self.actuators]
        self.is_muscle = is_muscle = dynamics == mujoco.mjtDyn.mjDYN_MUSCLE
        unlimited = np.stack([np.where(is_muscle, 0.0, -1.0), np.ones(model.nu)], axis=1)
        self.control_range = np.where(model.actuator_ctrllimited[:, None], model.actuator_ctrlrange, unlimited)
        self._force_unit = np.ones(len(self.data.actuator_force))
        outputs = getattr(model, "actuator_outadr", np.arange(model.nu))  # as with controls, there may be several
        for k in np.flatnonzero(model.actuator_gaintype == mujoco.mjtGain.mjGAIN_MUSCLE):
            peak, scale = model.actuator_gainprm[k, 2:4]  # MuJoCo works a negative peak force out from the scale
            self._force_unit[outputs[k]] = -(peak if peak > 0 else scale / model.actuator_acc0[outputs[k]])
        shortest, longest = model.actuator_lengthrange.T
        self._middle, self._span = (shortest + longest) / 2, np.where(longest > shortest, (longest - shortest) / 2, 1.0)
        # A servo's or a motor's states are not activations. Of several activations, the last makes the force.
        activated = np.isin(dynamics, [int(getattr(mujoco.mjtDyn, kind)) for kind in _ACTIVATED])
        self._filtered = np.flatnonzero(activated & (model.actuator_actadr[self.actuators] >= 0))
        self._activations = (model.actuator_actadr + model.actuator_actnum - 1)[self.actuators[self._filtered]]

    def find(self, name: str, argument: str) -> tuple[np.ndarray, int]:
        """A live view of a site's or a body's position, and the body that carries it."""
        sites = [self.model.site(k).name for k in range(self.model.nsite)]
        bodies = [self.model.body(k).name for k in range(self.model.nbody)]
        if name and name in sites:
            return self.data.site_xpos[sites.index(name)], int(self.model.site_bodyid[sites.index(name)])
        if name and name in bodies:
            return self.data.xpos[bodies.index(name)], bodies.index(name)
        hint = suggest(name, sites + bodies)
        raise UsageError(f"{self._name} has no site or body named {name!r} for `{argument}`.{hint}")

    def fixture(self, name: str, argument: str) -> tuple[int, np.ndarray]:
        """Where a load acts: a body, and in its own frame the site that is named, or else its centre of mass."""
        body = self.find(name, argument)[1]
        if not self.model.body_weldid[body]:
            raise UsageError(f"{name!r} is fixed to the world, so nothing that is done to it moves the limb.")
        site = mujoco.mj_name2id(self.model, mujoco.mjtObj.mjOBJ_SITE, name)
        return body, (self.model.site_pos[site] if site >= 0 else self.model.body_ipos[body]).copy()

    def jacobian_at(self, body: int, point: np.ndarray) -> np.ndarray:
        """How a `fixture` moves with each degree of freedom, [3, nv]."""
        return self._jacobian(self.data.xpos[body] + self.data.xmat[body].reshape(3, 3) @ point, body)

    def place(self, pose: np.ndarray, nudge: np.ndarray | None = None, velocity: np.ndarray | None = None) -> None:
        """Put the limb in `pose`, moved by `nudge` along each degree of freedom. All else is as in the keyframe."""
        if self.model.nkey:
            mujoco.mj_resetDataKeyframe(self.model, self.data, 0)
        else:
            mujoco.mj_resetData(self.model, self.data)
        self.data.qpos[:] = pose
        if nudge is not None:
            mujoco.mj_integratePos(self.model, self.data.qpos, nudge, 1.0)
        if velocity is not None:
            self.data.qvel[:] = velocity
        mujoco.mj_forward(self.model, self.data)

    def advance(self, control: np.ndarray, repeat: int) -> None:
        model, data = self.model, self.data
        due = data.time + (repeat - 0.5) * model.opt.timestep
        data.ctrl[:] = control
        if self.load is None:
            mujoco.mj_step(model, data, repeat)
        else:
            for _ in range(repeat):
                data.qfrc_applied[:] = self.load()
                mujoco.mj_step(model, data)
            data.qfrc_applied[:] = 0
        mujoco.mj_forward(model, data)  # a step leaves positions and lengths one substep stale
        if data.time < due or data.warning.number[mujoco.mjtWarning.mjWARN_BADQACC]:
            raise RunError("The MuJoCo simulation became unstable. Give the model a smaller timestep or more damping.")

    def _jacobian(self, point: np.ndarray, body: int) -> np.ndarray:
        """How a point on a body moves with each degree of freedom, [3, nv]."""
        jacobian = np.empty((3, self.model.nv))
        mujoco.mj_jac(self.model, self.data, jacobian, None, point, body)
        return jacobian

    def jacobians(self) -> np.ndarray:
        """The markers', [M, 3, nv]."""
        return np.array([self._jacobian(point, body) for point, body in zip(self._points, self._bodies)])

    def positions(self) -> np.ndarray:
        """The markers, in metres, [M, 3]."""
        return np.array(self._points)

    def lengths(self) -> np.ndarray:
        """Muscle lengths, where [-1, 1] spans each one's range."""
        return (self.data.actuator_length - self._middle) / self._span

    def velocities(self) -> np.ndarray:
        """Rates of change of `lengths`, per second."""
        return self.data.actuator_velocity / self._span

    def forces(self) -> np.ndarray:
        """Each muscle's pull, as a share of its peak force; for other actuators, the force itself."""
        return self.data.actuator_force / self._force_unit

    def activations(self) -> np.ndarray:
        """Each muscle's activation; for an actuator with no dynamics, its control."""
        levels = self.data.ctrl.copy()
        levels[self._filtered] = self.data.act[self._activations]
        return levels

    def route(self, muscle: int) -> np.ndarray:
        """The points that a muscle's tendon passes through, [P, 3]; none for an actuator on a joint."""
        actuator = self.actuators[muscle]
        if self.model.actuator_trntype[actuator] != mujoco.mjtTrn.mjTRN_TENDON:
            return np.empty((0, 3))
        tendon = self.model.actuator_trnid[actuator, 0]
        first = self.data.ten_wrapadr[tendon]
        return self.data.wrap_xpos.reshape(-1, 3)[first : first + self.data.ten_wrapnum[tendon]]

    def add_mass(self, body: int, point: np.ndarray, mass: float) -> None:
        """Fix a point mass to a body, at `point` in the body's frame. This alters the model in place."""
        model = self.model
        own, centre, axes = model.body_mass[body], model.body_ipos[body], np.empty((3, 3))
        mujoco.mju_quat2Mat(axes.reshape(9), model.body_iquat[body])
        lever, reduced = point - centre, own * mass / (own + mass)
        added = reduced * (lever @ lever * np.eye(3) - np.outer(lever, lever))
        model.body_inertia[body], axes = np.linalg.eigh(axes * model.body_inertia[body] @ axes.T + added)
        axes[:, 0] *= np.sign(np.linalg.det(axes))  # a rotation, and not a reflection
        mujoco.mju_mat2Quat(model.body_iquat[body], axes.flatten())
        model.body_ipos[body] += lever * mass / (own + mass)
        model.body_mass[body] += mass
        # MuJoCo takes short cuts where a frame is the body's inertial one, which has now moved.
        model.body_sameframe[body] = 0
        model.geom_sameframe[model.geom_bodyid == body] = model.site_sameframe[model.site_bodyid == body] = 0
        strengths = model.actuator_acc0.copy()  # a muscle with no stated peak force would grow to suit the load
        try:
            mujoco.mj_setConst(model, mujoco.MjData(model))
        except mujoco.FatalError as error:
            raise UsageError(f'MuJoCo cannot add a mass there: {error}. Give that body simple="false".') from error
        model.actuator_acc0[:] = strengths

    def weaken(self, muscles: list[int], strength: float) -> None:
        """Scale the force that these muscles make, in the model itself. Their passive tension stays as it is."""
        model = self.model
        for k in np.unique(self.actuators[muscles]):
            kind = mujoco.mjtGain(model.actuator_gaintype[k])
            if kind == mujoco.mjtGain.mjGAIN_MUSCLE:
                model.actuator_gainprm[k, 2 if model.actuator_gainprm[k, 2] >= 0 else 3] *= strength
            elif kind in (mujoco.mjtGain.mjGAIN_FIXED, mujoco.mjtGain.mjGAIN_AFFINE):
                model.actuator_gainprm[k, :3] *= strength
                if model.actuator_biastype[k] == mujoco.mjtBias.mjBIAS_AFFINE:  # a servo's goal must not move
                    model.actuator_biasprm[k, :3] *= strength
            else:
                raise UsageError(f"Only a muscle, a motor or a servo can be weakened, and actuator {k} is not one.")
