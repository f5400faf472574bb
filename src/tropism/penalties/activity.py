"""Penalties on a recurrent actor, added to its gradient on either path."""

import numpy as np
import torch
from torch import Tensor, nn

from tropism import fused
from tropism.envs.task import Task
from tropism.errors import UsageError
from tropism.experience.replay import Windows
from tropism.maths import regularisers
from tropism.nets.cores import Core
from tropism.penalties.rates import RecordedRates
from tropism.policy import Policy
from tropism.settings.penalties import PenaltySettings

_PENALTIES = ("activity_penalty", "weight_penalty", "dynamics_penalty", "fit_penalty")


class Regulariser:
    def __init__(self, settings: PenaltySettings, policy: Policy, task: Task) -> None:
        self.weights = {name: weight for name in _PENALTIES if (weight := getattr(settings, name))}
        self.policy = policy
        if self.weights and not policy.recurrent:
            raise UsageError(f"{next(iter(self.weights))} is for a recurrent actor. Set core to rnn, gru or lstm.")
        if bool(settings.fit_penalty) != bool(settings.fit_rates):
            raise UsageError("fit_rates and fit_penalty go together: give a file of rates and a weight above 0.")
        self._rates = RecordedRates(settings, policy, task) if settings.fit_rates else None
        self._twin: fused.PenaltiesTwin | None = None
        self._fused: dict[str, float] = {}  # the weights that the twin has taken over

    def _matrices(self) -> list[Tensor]:
        """The weights into the core and out of it."""
        memory = self.policy.memory
        assert memory.core is not None
        layers = [part for part in (*memory.input_layer, *self.policy.mlp.modules()) if isinstance(part, nn.Linear)]
        return [memory.core.layer.weight_ih_l0, *(part.weight for part in layers)]

    def fuse(self, twin: fused.SoftActorCriticTwin) -> None:
        self._twin = twin.penalties(self._matrices())
        self._fused = {name: self.weights.pop(name) for name in list(self.weights) if self._twin.knows(name)}

    def backward(self, windows: Windows) -> dict[str, float]:
        """Add the weighted penalties' gradients to the actor's, and return each penalty before its weight."""
        found = {}
        if self._twin and self._fused:
            units, rates = (self._rates.units, self._rates.at(windows)) if self._rates else ([], None)
            found = self._twin.backward(self._fused, windows.trained, units, rates)
        if self.weights:
            penalties = self.penalties(windows)
            torch.stack([weight * penalties[name] for name, weight in self.weights.items()]).sum().backward()
            found |= {name: penalty.item() for name, penalty in penalties.items()}
        return found

    def penalties(self, windows: Windows) -> dict[str, Tensor]:
        policy, memory, core = self.policy, self.policy.memory, self.policy.memory.core
        assert core is not None
        inputs = windows.inputs.select(np.s_[:-1]).tensors(policy.device)
        valid, first = (torch.as_tensor(x, device=policy.device) for x in (windows.trained, windows.state))
        x = memory.drive(policy.encode(inputs), inputs)
        hidden = core(x, inputs.starts, first)[0]

        found = {}
        if "activity_penalty" in self.weights:
            found["activity_penalty"] = regularisers.activity(torch.cat([hidden, x], -1), valid)
        if "weight_penalty" in self.weights:
            found["weight_penalty"] = regularisers.weights(*self._matrices())
        if "dynamics_penalty" in self.weights:
            found["dynamics_penalty"] = _dynamics(core, x, hidden, first * ~inputs.starts[0, :, None], valid)
        if "fit_penalty" in self.weights and self._rates is not None:
            rates = torch.as_tensor(self._rates.at(windows), device=policy.device)
            found["fit_penalty"] = regularisers.rate_fit(hidden[..., self._rates.units], rates, valid)
        return found


def _dynamics(core: Core, x: Tensor, hidden: Tensor, first: Tensor, valid: Tensor) -> Tensor:
    if core.kind == "rnn":
        return regularisers.tanh_dynamics(hidden, core.layer.weight_hh_l0, valid)
    before = [first]
    for x_t, h_t in zip(x[:-1], hidden):  # an unroll gives a GRU's whole state, but not an LSTM's cells
        before.append(h_t if core.kind == "gru" else core.step(x_t, before[-1]))
    states = torch.stack(before)
    signs = 2 * torch.randint_like(states, 2) - 1
    return regularisers.dynamics(lambda state: core.step(x, state), states, signs, valid)
