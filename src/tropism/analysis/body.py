"""Experiments on the body of a muscle task, over a window of steps."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tropism.analysis.perturbations import Timed
from tropism.errors import UsageError, suggest

if TYPE_CHECKING:
    from tropism.muscles.tasks.limb import Limb

Load = Callable[[], np.ndarray]
"""Gives the forces on the joints, [nv], as the limb now stands."""


@dataclass(frozen=True, eq=False)
class BodyPerturbation(Timed):
    def apply(self, limb: "Limb") -> Load | None:
        """Alter the limb's model, which is a copy, or give a load on it."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Push(BodyPerturbation):
    """A force on a site or a body: newtons along the world's x, y and z. With `start` and `stop` it is a pulse."""

    marker: str
    force: Any

    def apply(self, limb: "Limb") -> Load:
        place, force = limb.fixture(self.marker, "marker"), _vector(self.force, "force")
        return lambda: force @ limb.jacobian_at(*place)


@dataclass(frozen=True, eq=False)
class CurlField(BodyPerturbation):
    """A force at right angles to a marker's velocity, of `gain` newtons for each metre a second.

    A positive one pushes to the left of the motion, as seen from the tip of `axis` (Shadmehr and Mussa-Ivaldi 1994).
    """

    marker: str
    gain: float
    axis: Any = (0.0, 0.0, 1.0)

    def apply(self, limb: "Limb") -> Load:
        place, axis = limb.fixture(self.marker, "marker"), _vector(self.axis, "axis")
        if not axis.any():
            raise UsageError("A curl field's `axis` is the normal of its plane, and cannot be zero.")
        turn = _number(self.gain, "gain") * np.cross(axis / np.linalg.norm(axis), np.eye(3))

        def load() -> np.ndarray:
            jacobian = limb.jacobian_at(*place)
            return jacobian @ limb.data.qvel @ turn @ jacobian

        return load


@dataclass(frozen=True, eq=False)
class AddMass(BodyPerturbation):
    """Fix `mass` kilograms to a site, or to a body's centre of mass."""

    marker: str
    mass: float

    def apply(self, limb: "Limb") -> None:
        if _number(self.mass, "mass") <= 0:
            raise UsageError(f"An added `mass` is in kilograms, and above 0, not {self.mass}.")
        limb.add_mass(*limb.fixture(self.marker, "marker"), self.mass)


@dataclass(frozen=True, eq=False)
class Weaken(BodyPerturbation):
    """Leave muscles with a share of their `strength`: 0 paralyses them. `muscles` are names, and None is all."""

    strength: float
    _: KW_ONLY
    muscles: str | Sequence[str] | None = None

    def apply(self, limb: "Limb") -> None:
        if not 0 <= _number(self.strength, "strength") <= 1:
            raise UsageError(f"`strength` is the share that is left, from 0 to 1, not {self.strength}.")
        names = limb.muscles if self.muscles is None else np.ravel(self.muscles).tolist()
        for name in names:
            if name not in limb.muscles:
                raise UsageError(f"The model has no muscle named {name!r}.{suggest(str(name), limb.muscles)}")
        limb.weaken([limb.muscles.index(name) for name in names], self.strength)


class BodyEditor:
    """Applies perturbations to a limb through one episode. Call `set` before each step, and `release` at the end."""

    def __init__(self, perturbations: Sequence[BodyPerturbation], limb: "Limb | None") -> None:
        if perturbations and limb is None:
            name = type(perturbations[0]).__name__
            raise UsageError(f"{name} acts on the body of a Reach or Track task, and this environment is neither.")
        self._perturbations, self._limb = perturbations, limb
        self._intact = limb.model if limb and perturbations else None
        self._active: list[BodyPerturbation] = []
        try:
            self._switch_to(list(perturbations))  # refuses a wrong one now, whenever it would begin
        finally:
            self.release()

    def set(self, step: int) -> None:
        self._switch_to([each for each in self._perturbations if each.covers(step)])

    def release(self) -> None:
        self._switch_to([])

    def _switch_to(self, active: list[BodyPerturbation]) -> None:
        limb = self._limb
        if limb is None or active == self._active:
            return
        self._active, limb.model = active, copy.copy(self._intact) if active else self._intact
        loads = [load for each in active if (load := each.apply(limb))]
        limb.load = (lambda: np.sum([load() for load in loads], axis=0)) if loads else None


def _vector(value: Any, name: str) -> np.ndarray:
    vector = np.asarray(value)
    if vector.shape != (3,) or vector.dtype.kind not in "iuf" or not np.isfinite(vector).all():
        raise UsageError(f"`{name}` needs three finite numbers, for x, y and z, not {value!r}.")
    return vector.astype(np.float64)


def _number(value: Any, name: str) -> float:
    if not isinstance(value, int | float | np.integer | np.floating) or not np.isfinite(value):
        raise UsageError(f"`{name}` needs one finite number, not {value!r}.")
    return float(value)
