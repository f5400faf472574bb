"""Centre-out reaching with the planar arm."""

from typing import Any

import numpy as np

from tropism.errors import UsageError
from tropism.muscles.tasks.limb import Limb
from tropism.muscles.tasks.models import ARM
from tropism.muscles.tasks.movement import Condition, Movement, MovementOptions, Start, as_in_v0, checked
from tropism.muscles.tasks.poses import solve_pose
from tropism.settings.fields import Count, Positive

_REACHABLE = 0.005  # metres


class ReachOptions(MovementOptions):
    targets: Count = 8
    """Targets, evenly spaced round the hand's resting place. Each is a condition, named by its angle in degrees."""
    distance: Positive = 0.12
    """Metres to each target."""
    duration: Positive = 0.8
    """Seconds in an episode."""


class ReachV1(Movement):
    """Move the hand to a target and stay there. The condition signal is the target's direction."""

    def __init__(self, render_mode: str | None = None, **keywords: Any) -> None:
        options = checked(ReachOptions, keywords)
        limb = Limb(ARM, ["hand"])
        limb.place(limb.rest)
        centre = limb.positions()[:, :2]
        steps = max(1, round(options.duration / options.period(limb)))
        conditions = []
        for degrees in np.linspace(0, 360, options.targets, endpoint=False):
            direction = np.array([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))])
            target = np.append(centre + options.distance * direction, [[np.nan]], axis=1)
            if solve_pose(limb, target, _REACHABLE).miss > _REACHABLE:
                raise UsageError(f"The arm cannot reach {options.distance} m at {degrees:g} degrees. Lower `distance`.")
            conditions.append(
                Condition(f"{degrees:g}", np.tile(target, (steps + 1, 1, 1)), [Start(0, limb.rest)], direction)
            )
        super().__init__(limb, conditions, options, render_mode)


class Reach(ReachV1):
    """Version 0."""

    _VERSION = 0

    def __init__(self, render_mode: str | None = None, **keywords: Any) -> None:
        super().__init__(render_mode, **as_in_v0(keywords))
