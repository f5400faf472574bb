"""Extra losses that push a recurrent actor towards brain-like activity. Their equations are in `maths/`."""

from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tropism.capture import Captured
from tropism.envs.task import Task
from tropism.errors import UsageError
from tropism.experience.replay import ExtraLoss, Windows
from tropism.fused import FusedObserver
from tropism.maths import regularisers
from tropism.nets.cores import Core
from tropism.policy import Inputs, Policy
from tropism.settings import Settings
from tropism.settings.penalties import PenaltySettings
from tropism.spaces import ROOT

_PENALTIES = ("activity_penalty", "weight_penalty", "dynamics_penalty", "fit_penalty")
_FITTED_RANGE = 0.8  # each neuron's rates are scaled to span plus and minus this, which a tanh can reach


def make_penalties(settings: Settings, task: Task, policy: Policy) -> list[ExtraLoss]:
    """Those that the settings ask for, if the learner's settings include penalties at all."""
    if isinstance(settings, PenaltySettings) and any(getattr(settings, name) for name in (*_PENALTIES, "fit_rates")):
        return [Regulariser(settings, policy, task)]
    return []


class Regulariser:
    def __init__(self, settings: PenaltySettings, policy: Policy, task: Task) -> None:
        self.weights = {name: weight for name in _PENALTIES if (weight := getattr(settings, name))}
        if self.weights and not policy.recurrent:
            raise UsageError(f"{next(iter(self.weights))} is for a recurrent actor. Set core to rnn, gru or lstm.")
        if bool(settings.fit_penalty) != bool(settings.fit_rates):
            raise UsageError("fit_rates and fit_penalty go together: give a file of rates and a weight above 0.")
        self._rates = RecordedRates(settings, policy, task) if settings.fit_rates else None
        units = self._rates.units if self._rates else []
        self._captured = Captured(partial(_gradient, policy, self.weights, units), "The penalties' loss")
        if not getattr(settings, "fused", True) or policy.observer.images or policy.device.type != "cpu":
            self._captured.refusal = "it is not wanted"
        self._observer = FusedObserver(policy.observer)

    def backward(self, windows: Windows) -> dict[str, float]:
        """Add the weighted penalties' gradients to the actor's, and return each penalty before its weight."""
        rates, windows = self._rates.at(windows) if self._rates else np.zeros((0, 0, 0)), windows.padded()
        inputs, rates = windows.inputs.select(np.s_[:-1]), np.resize(rates, (len(windows.valid), *rates.shape[1:]))
        inputs = inputs._replace(obs=self._observer.prepared(inputs.obs))
        return dict(zip(self.weights, self._captured(inputs, windows.state, windows.trained, rates).tolist()))


def _gradient(
    policy: Policy,
    weights: dict[str, float],
    units: list[int],
    inputs: Inputs,
    first: Tensor,
    valid: Tensor,
    rates: Tensor,
) -> Tensor:
    """Penalise the steps [T, B] that are `valid`, unrolled from the state `first`. `units` are fitted to `rates`."""
    memory, core, inputs = policy.memory, policy.memory.core, inputs.tensors(policy.device)
    assert core is not None
    first, valid, rates = (x.to(policy.device) for x in (first, valid, rates))
    x = memory.drive(policy.encode(inputs), inputs)
    hidden = core(x, inputs.starts, first)[0]

    found = {}
    if "activity_penalty" in weights:
        found["activity_penalty"] = regularisers.activity(hidden, valid) + regularisers.activity(x, valid)
    if "weight_penalty" in weights:  # on the weights into the core and out of it
        layers = [part for part in (*memory.input_layer, *policy.mlp.modules()) if isinstance(part, nn.Linear)]
        found["weight_penalty"] = regularisers.weights(core.layer.weight_ih_l0, *(part.weight for part in layers))
    if "dynamics_penalty" in weights:
        found["dynamics_penalty"] = _dynamics(core, x, hidden, first * ~inputs.starts[0, :, None], valid)
    if "fit_penalty" in weights:
        found["fit_penalty"] = regularisers.rate_fit(hidden[..., units], rates, valid)
    torch.stack([weight * found[name] for name, weight in weights.items()]).sum().backward()
    return torch.stack([found[name] for name in weights]).detach()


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

    def __init__(self, settings: PenaltySettings, policy: Policy, task: Task) -> None:
        from tropism.muscles.recordings.rates import read_rates  # not above, since it loads SciPy

        with closing(task.make()) as env:
            inner: Any = env.unwrapped
            first = env.reset(seed=0)[0]
        if "condition" not in getattr(inner, "channels", {}) or task.settings.action_repeat != 1:
            raise UsageError("fit_rates needs one of the Reach and Track tasks, with no action_repeat around it.")
        self._channel = inner.channels["condition"]
        self._signals = np.array([condition.signal for condition in inner.conditions.values()], np.float32)
        if len(np.unique(self._signals, axis=0)) < len(self._signals):
            raise UsageError("fit_rates tells conditions apart by their `signals`, and two of them are the same.")
        if np.ndim(first) != 1 or not any(np.array_equal(first[self._channel], s) for s in self._signals):
            raise UsageError("fit_rates reads the condition signal from the observation, and a wrapper has changed it.")

        steps = {name: len(condition.targets) - 1 for name, condition in inner.conditions.items()}
        phases = {name: one.phases[:-1] for name, one in inner.conditions.items() if one.phases is not None}
        found = read_rates(
            settings.fit_rates, settings.fit_sample_rate, steps, inner.dt, reading=settings.fit_reading, phases=phases
        )
        trained = [name for name in found if name not in inner.held_out]
        if not trained:
            raise UsageError(f"{settings.fit_rates} has rates only for held-out conditions, which training never sees.")
        policy.notes["fitted"] = sorted({*policy.notes.get("fitted", ()), *trained})  # for comparisons with neurons
        samples = np.concatenate([found[name] for name in trained])
        low, high = np.fmin.reduce(samples), np.fmax.reduce(samples)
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
