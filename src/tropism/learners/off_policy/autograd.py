"""SAC's losses as PyTorch computes them: the definition, for any module on any device."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tropism.experience.replay import Windows
from tropism.learners.off_policy.critics import Critics
from tropism.maths.distributions import squashed_gaussian
from tropism.nets.encoder import evaluating
from tropism.nets.memory import Memory
from tropism.policy import Policy
from tropism.threads import Pair

REPORTED = ("critic_loss", "actor_loss", "entropy", "value")


class Minibatch(NamedTuple):
    """The M trained steps of some windows. `now` and `then` index the windows' rows, with time and window merged."""

    windows: Windows
    now: np.ndarray  # [M]: where each step begins
    then: np.ndarray  # [M]: where its n-step return bootstraps
    actions: np.ndarray  # [M, D]
    returns: np.ndarray  # [M]
    discounts: np.ndarray  # [M]: of the value at `then`
    noise: np.ndarray  # [2, M, D]: behind the fresh actions at `now` and at `then`


class AutogradLoss:
    def __init__(self, policy: Policy, critics: Critics, targets: Critics) -> None:
        self.policy, self.critics, self.targets = policy, critics, targets
        self.both = Pair(parallel=False)

    def backward(self, batch: Minibatch, temperature: float) -> tuple[float, ...]:
        """Add the gradients of the critics' and the actor's losses (Haarnoja et al. 2018), and return `REPORTED`."""
        policy, critics, targets, observer = self.policy, self.critics, self.targets, self.policy.observer
        actions, returns, discounts, noise = (torch.as_tensor(x, device=policy.device) for x in batch[3:])
        # Every state comes from a fresh unroll. Only the actor, which did the acting, has a stored one to start from.
        actor_sees = self._reader(partial(policy.encoder, observer), policy.memory, batch.windows, batch.windows.state)
        critics_see = self._reader(partial(critics.encode, observer), critics.memory, batch.windows)

        with evaluating(policy):
            targets_see = self._reader(partial(targets.encode, observer), targets.memory, batch.windows)
            next_actions, next_log_probs = self._sample(actor_sees(batch.then), noise[1])
            next_values = targets(targets_see(batch.then), next_actions).amin(0) - temperature * next_log_probs
        seen = critics_see(batch.now)
        values = critics(seen, actions)
        critic_loss = 0.5 * (values - (returns + discounts * next_values)).square().mean(1).sum()

        fresh_actions, log_probs = self._sample(actor_sees(batch.now), noise[0])
        judged = critics(seen.detach() if isinstance(seen, Tensor) else seen, fresh_actions).amin(0)
        actor_loss = (temperature * log_probs - judged).mean()

        critic_loss.backward()
        actor_loss.backward(inputs=[parameter for parameter in policy.parameters() if parameter.requires_grad])
        return tuple(torch.stack([critic_loss, actor_loss, -log_probs.mean(), values.mean()]).tolist())

    def _sample(self, remembered: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self.policy.decide(remembered[None])[0].chunk(2, -1)
        return squashed_gaussian(mean, log_std, noise)

    def _reader(
        self, encode: Callable[[dict[str, Tensor]], Any], memory: Memory, windows: Windows, state: Any = None
    ) -> Callable[[np.ndarray], Any]:
        """A function from row numbers to a network's features there. With no core, only those rows are encoded."""
        device, (steps, count) = self.policy.device, windows.inputs.starts.shape
        obs = {path: leaf.reshape(steps * count, *leaf.shape[2:]) for path, leaf in windows.inputs.obs.items()}

        def encoded(rows: np.ndarray | slice) -> Any:
            return encode({path: torch.as_tensor(leaf[rows], device=device) for path, leaf in obs.items()})

        if memory.core is None:
            return encoded
        state = torch.zeros(count, memory.state_size) if state is None else torch.as_tensor(state)
        features = encoded(slice(None)).reshape(steps, count, -1)
        remembered = memory(features, windows.inputs.tensors(device), state.to(device))[0].flatten(0, 1)
        return lambda rows: remembered[rows]

    def follow(self, tau: float) -> None:
        self.targets.follow(self.critics, tau)
