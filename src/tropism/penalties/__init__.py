"""Extra losses that push a recurrent actor towards brain-like activity. Their equations are in `maths/`."""

from tropism.envs.task import Task
from tropism.experience.extra_loss import ExtraLoss
from tropism.penalties.activity import Regulariser
from tropism.policy import Policy
from tropism.settings import Settings
from tropism.settings.penalties import PenaltySettings


def make_penalties(settings: Settings, task: Task, policy: Policy) -> list[ExtraLoss]:
    """Those that the settings ask for, if the learner's settings include penalties at all."""
    if not isinstance(settings, PenaltySettings):
        return []
    regulariser = Regulariser(settings, policy, task)
    return [regulariser] if regulariser.weights else []
