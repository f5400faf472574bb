"""What an update learns from, and minibatches of it as tensors."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tropism.experience.rollout import Rollout
from tropism.policy import Inputs, Policy


class Steps(NamedTuple):
    """A minibatch, [T, N]. Without a core, T is 1."""

    inputs: Inputs
    actions: Tensor
    log_probs: Tensor  # when the actions were taken
    advantages: Tensor
    returns: Tensor
    share: Tensor  # each step's share of the mean: 0 where it only reset its environment
    state: Tensor  # [N, S], before the first step
    critic_state: Tensor


class Targets(NamedTuple):
    rollout: Rollout
    advantages: np.ndarray  # float32 [T, B]
    returns: np.ndarray  # float32 [T, B, streams]
    values: np.ndarray  # the same shape: what the critic expected
    critic_state: np.ndarray  # [B, S], before the rollout
    next_critic_state: np.ndarray  # after it

    def steps(self, chosen: np.ndarray, policy: Policy) -> Steps:
        """Whole columns for a recurrent policy, and otherwise single steps, numbered t * B + b."""
        rollout, device = self.rollout, policy.device
        steps, size = rollout.live.shape
        columns = chosen % size
        rows = np.arange(steps)[:, None] * size + columns if policy.recurrent else chosen[None]

        def take(field: np.ndarray) -> np.ndarray:
            return field.reshape(-1, *field.shape[2:]).take(rows, 0)

        obs, live = {path: take(leaf) for path, leaf in rollout.obs.items()}, take(rollout.live)
        seen = rollout.inputs
        inputs = Inputs(obs, take(seen.starts), take(seen.last_action), take(seen.last_reward)).tensors(device)
        fields = [take(field) for field in (rollout.actions, rollout.log_probs, self.advantages, self.returns)]
        fields += [
            live / np.float32(np.count_nonzero(live) or 1),
            rollout.states[0, columns],
            self.critic_state[columns],
        ]
        return Steps(inputs, *(torch.as_tensor(field, device=device) for field in fields))
