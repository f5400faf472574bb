"""Twins of the built-in networks and losses, which kernels run in place of autograd.

`applies` is the one decision of whether they may. The rest of the library imports only the names below.
"""

from tropism.fused.actor_critic import ActorCriticTwin
from tropism.fused.adam import FlatAdam
from tropism.fused.choice import Chooser, epsilon_greedy
from tropism.fused.decision import applies
from tropism.fused.flat import views_like
from tropism.fused.members import Packed
from tropism.fused.mirror import Mirror
from tropism.fused.penalties import PenaltiesTwin
from tropism.fused.q_learning import QLearningTwin
from tropism.fused.soft_actor_critic import SoftActorCriticTwin
from tropism.fused.whole_episodes import WholeEpisodes
from tropism.fused.whole_rollout import fill_rollout
from tropism.kernels.player import GREEDY, Player
from tropism.kernels.sampling import draw_steps

__all__ = [
    "GREEDY",
    "ActorCriticTwin",
    "Chooser",
    "FlatAdam",
    "Mirror",
    "Packed",
    "PenaltiesTwin",
    "Player",
    "QLearningTwin",
    "SoftActorCriticTwin",
    "WholeEpisodes",
    "applies",
    "draw_steps",
    "epsilon_greedy",
    "fill_rollout",
    "views_like",
]
