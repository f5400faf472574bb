"""Penalties on a recurrent actor, added to its gradient on either path. Their equations are in `maths/`."""

from contextlib import closing
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tropism.envs.task import Task
from tropism.errors import UsageError
from tropism.experience.replay import Windows
from tropism.maths import regularisers
from tropism.nets.cores import Core
from tropism.policy import Policy
from tropism.recordings.rates import read_rates
from tropism.settings.fields import Group, Indices, NonNegative, Positive
from tropism.spaces import ROOT

_PENALTIES = ("activity_penalty", "weight_penalty", "dynamics_penalty", "fit_penalty")
_FITTED_RANGE = 0.8  # each neuron's rates are scaled to span plus and minus this, which a tanh can reach


class RegulariserSettings(Group):
    activity_penalty: NonNegative = 0.0
    """The weight of a recurrent actor's squared hidden and input-layer activity."""
    weight_penalty: NonNegative = 0.0
    """The weight of its squared input and readout weights."""
    dynamics_penalty: NonNegative = 0.0
    """The weight of the squared Frobenius norm of its recurrent Jacobian."""
    fit_penalty: NonNegative = 0.0
    """The weight of the squared distance of `fit_units` from `fit_rates`."""
    fit_rates: str | None = None
    """A file of firing rates for the conditions of a Reach or Track task."""
    fit_sample_rate: Positive | None = None
    """Their sampling rate in Hz. None: as the file says, or a sample for each step."""
    fit_units: Indices | None = None
    """The unit that each neuron is fitted to. None: the first units."""


class Regulariser:
    def __init__(self, settings: RegulariserSettings, policy: Policy, task: Task) -> None:
        self.weights = {name: weight for name in _PENALTIES if (weight := getattr(settings, name))}
        self.policy = policy
        if self.weights and not policy.recurrent:
            raise UsageError(f"{next(iter(self.weights))} is for a recurrent actor. Set core to rnn, gru or lstm.")
        if bool(settings.fit_penalty) != bool(settings.fit_rates):
            raise UsageError("fit_rates and fit_penalty go together: give a file of rates and a weight above 0.")
        self._rates = RecordedRates(settings, policy, task) if settings.fit_rates else None

    def backward(self, windows: Windows) -> dict[str, float]:
        """Add the weighted penalties' gradients to the actor's, and return each penalty before its weight."""
        if not self.weights:
            return {}
        penalties = self.penalties(windows)
        torch.stack([weight * penalties[name] for name, weight in self.weights.items()]).sum().backward()
        return {name: penalty.item() for name, penalty in penalties.items()}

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
            layers = [part for part in (*memory.input_layer, *policy.mlp.modules()) if isinstance(part, nn.Linear)]
            found["weight_penalty"] = regularisers.weights(core.layer.weight_ih_l0, *(part.weight for part in layers))
        if "dynamics_penalty" in self.weights:
            found["dynamics_penalty"] = _dynamics(core, x, hidden, first * ~inputs.starts[0, :, None], valid)
        if self._rates is not None:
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


class RecordedRates:
    """The rates that belong to replayed steps, found by the condition signal in each observation and the step's age."""

    def __init__(self, settings: RegulariserSettings, policy: Policy, task: Task) -> None:
        with closing(task.make()) as env:
            inner: Any = env.unwrapped
            first = env.reset(seed=0)[0]
        if "condition" not in getattr(inner, "channels", {}) or task.settings.action_repeat != 1:
            raise UsageError("fit_rates needs tropism/Reach-v0 or tropism/Track-v0, with no action_repeat around it.")
        self._channel = inner.channels["condition"]
        self._signals = np.array([condition.signal for condition in inner.conditions.values()], np.float32)
        if len(np.unique(self._signals, axis=0)) < len(self._signals):
            raise UsageError("fit_rates tells conditions apart by their `signals`, and two of them are the same.")
        if np.ndim(first) != 1 or not any(np.array_equal(first[self._channel], s) for s in self._signals):
            raise UsageError("fit_rates reads the condition signal from the observation, and a wrapper has changed it.")

        steps = {name: len(condition.targets) - 1 for name, condition in inner.conditions.items()}
        found = read_rates(settings.fit_rates, settings.fit_sample_rate, steps, inner.dt)
        trained = [rates for name, rates in found.items() if name not in inner.held_out]
        if not trained:
            raise UsageError(f"{settings.fit_rates} has rates only for held-out conditions, which training never sees.")
        low, high = np.fmin.reduce(np.concatenate(trained)), np.fmax.reduce(np.concatenate(trained))
        self._table = np.full((len(steps), max(steps.values()) + 1, len(low)), np.nan, np.float32)
        for name, rates in found.items():
            scaled = _FITTED_RANGE * (2 * rates - low - high) / np.where(high > low, high - low, 1.0)
            self._table[list(steps).index(name), : len(rates)] = scaled

        self.units, size = list(settings.fit_units or range(len(low))), policy.settings.core_size
        if len(set(self.units)) != len(low) or len(self.units) != len(low) or max(self.units) >= size:
            raise UsageError(
                f"{settings.fit_rates} has {len(low)} neurons, and each needs a unit of its own out of {size}. "
                "Check fit_units and core_size."
            )

    def at(self, windows: Windows) -> np.ndarray:
        """[T, B, N], NaN where nothing was recorded."""
        signals = windows.inputs.obs[ROOT][:-1, :, None, self._channel]
        conditions = np.abs(signals - self._signals).sum(-1).argmin(-1)
        return self._table[conditions, windows.ages[:-1]]
