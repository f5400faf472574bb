"""Kernels that act for a policy, and the built-in optimiser. The rest of the library imports only the names below."""

from tropism.fused.adam import FlatAdam, views_like
from tropism.fused.built_in import applies
from tropism.fused.choice import Chooser, epsilon_greedy
from tropism.fused.members import Packed
from tropism.fused.mirror import Mirror
from tropism.fused.observer import FusedObserver
from tropism.fused.recorded import (
    MOST_WEIGHTS,
    Recorded,
    RecordedMembers,
    RecordedMirror,
    example_row,
    leaf_sizes,
    step_on_row,
)
from tropism.fused.whole_episodes import WholeEpisodes
from tropism.fused.whole_rollout import fill_rollout
from tropism.kernels.player import GREEDY, Player
from tropism.kernels.sampling import draw_steps

__all__ = [
    "GREEDY",
    "MOST_WEIGHTS",
    "Chooser",
    "FlatAdam",
    "FusedObserver",
    "Mirror",
    "Packed",
    "Player",
    "Recorded",
    "RecordedMembers",
    "RecordedMirror",
    "WholeEpisodes",
    "applies",
    "draw_steps",
    "epsilon_greedy",
    "example_row",
    "fill_rollout",
    "leaf_sizes",
    "step_on_row",
    "views_like",
]
