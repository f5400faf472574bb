"""Acting for a batch of environments, one step at a time, on arrays."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tropism import randomness
from tropism.capture import Captured
from tropism.devices import current_gpu
from tropism.fused import MOST_WEIGHTS, Chooser, Mirror, Player, RecordedMirror, applies
from tropism.nets.encoder import eval_mode, evaluating
from tropism.policy.policy import Policy
from tropism.rollout import Inputs

_MOST_PRODUCTS = 2**22  # in one step of a batch that the CPU takes in a GPU's place


class Choice(NamedTuple):
    actions: np.ndarray  # raw, [B, size]
    log_probs: np.ndarray  # [B]
    state: np.ndarray  # [B, S]


class Actor:
    """Chooses actions for up to `rows` environments, by kernels where they apply and `fused` allows."""

    def __init__(self, policy: Policy, rows: int, fused: bool = True, warn: bool = False) -> None:
        """With `warn`, it says what in a user's module keeps kernels from acting."""
        self.policy, self._rows, self._fused = policy, rows, fused
        self._choose = Chooser(policy)
        self.noise = self._choose.noise
        self._mirror: Mirror | RecordedMirror | None = None
        self._warn, self._may_record = warn, fused
        self._graph = (
            Captured(partial(_outputs, policy), "Acting", warn) if fused and policy.device == current_gpu() else None
        )
        self._draws = bool(self._graph) and randomness.hides_draws(policy)  # random numbers, as a noisy layer does

    @property
    def player(self) -> Player | None:
        """Inside `acting`, the kernels that act in the policy's place, if any do."""
        return self._mirror.player if self._mirror else None

    @property
    def keeps_rows_apart(self) -> bool:
        """Whether, in its latest call, each row's result followed from that row alone, to the bit."""
        return self._graph is not None and self._graph.taped and not self._draws

    @contextmanager
    def acting(self) -> Iterator[None]:
        """Surrounds any number of calls, during which the weights do not change."""
        if not (self._mirror and self._mirror.catch_up()):
            is_worth_fetching = self.policy.device.type != "cpu" and _is_small(self.policy, self._rows)
            can_mirror = applies(self.policy, self._fused, anywhere=is_worth_fetching)
            self._mirror = Mirror.of(self.policy, self._rows) if can_mirror else None
            if self._mirror is None and self._may_record:
                self._mirror = RecordedMirror.of(self.policy, self._rows, self._warn)
                self._may_record = self._mirror is not None
        if self._mirror:
            yield
        else:
            with eval_mode(self.policy), self._graph.trusting() if self._graph else nullcontext():
                yield

    def __call__(self, inputs: Inputs, state: np.ndarray, noise: np.ndarray) -> Choice:
        """Act on one step of inputs, [1, B]."""
        if self._mirror:
            return Choice(*self._mirror.player(*inputs, state, noise))
        outputs, state = self.parameters(inputs, state)
        return Choice(*self._choose(outputs, inputs.obs, noise), state)

    def parameters(self, inputs: Inputs, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The action distribution's parameters [B, P] and the next state."""
        if self._mirror and (outputs := self._mirror.player.parameters(inputs.obs, len(state))) is not None:
            return outputs, state
        if self._graph and len(state) == self._rows:  # as episodes drop out, each number of rows would need another
            draws = randomness.calls()
            with torch.no_grad():
                both = self._graph(inputs, state).numpy(force=True)
            self._draws |= randomness.calls() != draws
            outputs, state = np.split(both, [both.shape[1] - state.shape[1]], 1)
            return np.ascontiguousarray(outputs), state
        device = self.policy.device
        inputs = inputs._replace(obs=self.policy.observer.observations.trimmed(inputs.obs))
        with torch.no_grad() if self._mirror is None else evaluating(self.policy):
            params, _, hidden = self.policy(inputs.tensors(device), torch.as_tensor(state, device=device))
        return np.ascontiguousarray(params[0].float().cpu().numpy()), hidden.float().cpu().numpy()


def _is_small(policy: Policy, rows: int) -> bool:
    """Whether kernels take a step sooner than it could go to a GPU and come back."""
    return sum(weights.numel() for weights in policy.parameters()) <= min(MOST_WEIGHTS, _MOST_PRODUCTS // rows)


def _outputs(policy: Policy, inputs: Inputs, state: Tensor) -> Tensor:
    """The parameters and then the next state, so that one copy brings both from a GPU."""
    params, _, state = policy(inputs, state)
    return torch.cat([params[0].float(), state.float()], 1)
