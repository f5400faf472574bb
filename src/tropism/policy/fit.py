"""The one comparison of a policy's spaces with an environment's."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from tropism.actions import DOUBTFUL_BOUND, Actions
from tropism.envs.narrowing import narrowed
from tropism.envs.pixels import image_layout
from tropism.errors import UsageError
from tropism.nets.observer import intensity_range
from tropism.padding import bounds
from tropism.policy.policy import Policy
from tropism.spaces import Observations


class Spaces(NamedTuple):
    observation_space: Space
    action_space: Space


def check_fit(policy: Policy, env: Any) -> None:
    """Refuse an environment or a task whose observations or actions would mean something else to the policy."""
    check_spaces(Spaces(policy.observation_space, policy.action_space), env, policy.settings.image_layout)


def check_spaces(trained: Spaces, env: Any, layout: str) -> None:
    """The parts of an observation are matched by name. `layout` is the policy's `image_layout`."""
    name = getattr(env, "name", "the environment")
    known = Observations(trained.observation_space)
    mine, theirs = _inputs(known), _inputs(Observations(narrowed(env.observation_space, (), known.max_items)))
    layouts = {path: layout if path in known.plain else "flat" for path in mine | theirs}  # an item is never an image
    differing = [path for path in layouts if not _same_input(mine.get(path), theirs.get(path), layouts[path])]
    if differing:
        raise UsageError(
            f"The policy observes {trained.observation_space}, but {name} gives {env.observation_space}."
            + (f" They differ at {', '.join(differing)}." if len(mine | theirs) > 1 else "")
        )
    if not _same_actions(trained.action_space, env.action_space):
        raise UsageError(f"The policy acts in {trained.action_space}, but {name} takes {env.action_space}.")


def _inputs(observations: Observations) -> dict[str, Any]:
    """The space of each plain leaf, and of each leaf of one item."""
    of_items = {path: column.space for table in observations.tables for path, column in table.columns.items()}
    return observations.plain | of_items


def _same_input(mine: Any, theirs: Any, layout: str) -> bool:
    """A vector's bounds do not matter, since the policy never reads them."""
    if mine is None or theirs is None or mine.shape != theirs.shape:
        return False
    if image_layout(mine, layout):
        return isinstance(theirs, Box) and intensity_range(mine) == intensity_range(theirs)
    if isinstance(mine, Box):
        return mine.dtype.kind == "f" or np.can_cast(theirs.dtype, mine.dtype, "same_kind")
    (first, last), (lowest, highest) = bounds(mine), bounds(theirs)
    return theirs.dtype.kind != "f" and bool(np.all((first <= lowest) & (highest <= last)))


def _same_actions(first: Space, second: Space) -> bool:
    mine, theirs = Actions(first), Actions(second)
    layouts = [[(part.route, part.space.shape) for part in actions.parts] for actions in (mine, theirs)]
    if layouts[0] != layouts[1] or mine.groups != theirs.groups or not np.array_equal(mine.starts, theirs.starts):
        return False
    # Bounds may differ by float32's rounding, and "no bound" may be infinity or a huge number.
    limits = [np.array([actions.low, actions.high]) for actions in (mine, theirs)]
    huge = [np.abs(each) >= DOUBTFUL_BOUND for each in limits]
    open_ended = huge[0] & huge[1] & (np.sign(limits[0]) == np.sign(limits[1])) & ~(mine.bounded & theirs.bounded)
    same = np.isclose(limits[0], limits[1], rtol=1e-6, atol=0) | open_ended
    return np.array_equal(mine.whole, theirs.whole) and bool(same.all())
