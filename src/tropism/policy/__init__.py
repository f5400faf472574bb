"""The one policy type that every learner trains, and its file."""

from tropism.nets.memory import Inputs
from tropism.policy.files import load_policy, save_policy
from tropism.policy.fit import check_fit
from tropism.policy.policy import Output, Policy

__all__ = ["Inputs", "Output", "Policy", "check_fit", "load_policy", "save_policy"]
