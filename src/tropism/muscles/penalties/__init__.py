"""Extra losses that push a recurrent actor towards brain-like activity. Their equations are in `maths/`."""

from tropism.envs.task import Task
from tropism.experience.replay import ExtraLoss
from tropism.policy import Policy
from tropism.settings import Settings
from tropism.settings.penalties import PenaltySettings

_ASKING = ("activity_penalty", "weight_penalty", "dynamics_penalty", "fit_penalty", "fit_rates")


def make_penalties(settings: Settings, task: Task, policy: Policy) -> list[ExtraLoss]:
    """Those that the settings ask for, if the learner's settings include penalties at all."""
    if not isinstance(settings, PenaltySettings) or not any(getattr(settings, name) for name in _ASKING):
        return []
    from tropism.muscles.penalties.activity import Regulariser  # not above, since reading rates loads SciPy

    return [Regulariser(settings, policy, task)]
