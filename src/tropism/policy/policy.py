"""The policy, as users hold it."""

import copy
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

import tropism.policy.acting as acting
from tropism.errors import UsageError
from tropism.nets.mlp import MLP
from tropism.nets.network import PolicyNetwork
from tropism.nets.weights import load_weights, weights_of

MIXED = "mixed"
"""The note of a policy whose skill is in how it samples, since a rival could exploit its likeliest actions."""


class Policy(PolicyNetwork):
    """Maps observations to actions. It holds its observation statistics and both spaces, and no critic, optimiser
    or running state. Get one from a run or from `tropism.load`, and use it through `act`.
    """

    def act(
        self, obs: Any, state: Any = None, *, greedy: bool | None = None, mask: Any = None, reward: float | None = None
    ) -> tuple[Any, Any]:
        """One observation in, one action out, both in the environment's own units and dtypes.

        Pass `state=None` at an episode's start, and after that the state that the last call returned. `mask` is
        `info["action_mask"]`, or True if all actions are legal, and `reward` is the last reward. A policy that was
        trained with either needs it. With `greedy=False` the action is sampled, from PyTorch's global generator.
        Unless it is given, actions are greedy, except for a policy that must mix its play, as in poker.
        """
        return acting.act(self, obs, state, MIXED not in self.notes if greedy is None else greedy, mask, reward)

    def act_batch(
        self,
        obs: Any,
        state: Any = None,
        starts: Any = None,
        greedy: bool | None = None,
        mask: Any = None,
        reward: Any = None,
    ) -> tuple[Any, Any]:
        """`act` for many observations at once. They, `mask` and `reward` have a leading axis, as a vector env's do.

        `starts` marks the rows whose episodes begin with this observation. With `state=None`, they all do.
        A list of masks has one for each row, and a dict or a tuple has all the rows of each part of the action.
        """
        greedy = MIXED not in self.notes if greedy is None else greedy
        return acting.act_batch(self, obs, state, starts, greedy, mask, reward)

    def distribution(self, obs: Any, state: Any = None, mask: Any = None, *, reward: float | None = None) -> Any:
        """What `act` samples from, for one observation.

        Discrete gives each action's probability, MultiDiscrete a list of those, and MultiBinary each entry's of being
        on. Box gives means and standard deviations, in the environment's units and before clipping. Under SAC's tanh
        they are the median, and half the width of the central 68%. A Dict or a Tuple gives these in its own nesting.
        """
        return acting.distribution(self, obs, state, mask, reward)

    def adopt(self, other: "Policy") -> None:
        """Take the weights and statistics of a policy with the same architecture.

        Between SAC's head and the others' the means carry over, and the standard deviations stay as they are.
        """
        reading = "normalize_obs", "normalize_images", "observer_version", "action_range", "joint_actions", "outputs"
        for name in ("hidden", "activation", "layer_norm", "core", "cnn_features", "fixed_obs_clip", *reading):
            mine, theirs = getattr(self.settings, name), getattr(other.settings, name)
            if mine != theirs and not (name == "hidden" and "network" in self.user_modules):
                raise UsageError(f"The saved policy has {name}={theirs!r}, and cannot start one with {name}={mine!r}.")
        weights, saved = weights_of(self), weights_of(other)
        if self.squash != other.squash and self.actions.size == other.actions.size and isinstance(self.mlp, MLP):
            for name in (f"mlp.{len(self.mlp) - 1}.weight", f"mlp.{len(self.mlp) - 1}.bias"):
                if name in saved and saved[name].shape[1:] == weights[name].shape[1:]:
                    means = saved[name][: self.actions.size].to(self.device)
                    saved[name] = torch.cat([means, weights[name][self.actions.size :]])
            saved.pop("head.log_std", None)
            saved |= {name: value for name, value in weights.items() if name == "head.log_std"}
        try:
            load_weights(self, saved)
        except RuntimeError as error:
            raise UsageError(f"The saved policy does not fit this task or these settings. {error}") from error


def _sent_to_another_process(policy: Policy) -> Any:
    """PyTorch moves a tensor that it sends into shared memory, from a thread of its own. So it is given a copy."""
    is_shared = all(parameter.is_shared() for parameter in policy.parameters())
    return (policy if is_shared else copy.deepcopy(policy)).__reduce_ex__(2)


ForkingPickler.register(Policy, _sent_to_another_process)
