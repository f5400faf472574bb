"""Extra losses that push a recurrent actor towards brain-like activity. Their equations are in `maths/`."""

from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tropism.capture import Captured
from tropism.devices import without_cudnn
from tropism.envs.task import Task
from tropism.errors import UsageError
from tropism.experience.windows import ExtraLoss, Windows
from tropism.fused import FusedObserver
from tropism.maths import regularisers
from tropism.nets.memory import Memory
from tropism.nets.taps import choose, submodules, tapped
from tropism.nets.user_memory import UserMemory
from tropism.policy import Inputs, Policy
from tropism.settings import Settings
from tropism.settings.penalties import PENALTIES, PenaltySettings
from tropism.spaces import ROOT

_LAZINESS = 4  # updates for each that has the penalties, at that many times their weight (Karras et al. 2020)
_FITTED_RANGE = 0.8  # each neuron's rates are scaled to span plus and minus this, which a tanh can reach


def make_penalties(settings: Settings, task: Task, policy: Policy) -> list[ExtraLoss]:
    """Those that the settings ask for, if the learner's settings include penalties at all."""
    if isinstance(settings, PenaltySettings) and any(getattr(settings, name) for name in (*PENALTIES, "fit_rates")):
        return [Regulariser(settings, policy, task)]
    return []


class Regulariser:
    def __init__(self, settings: PenaltySettings, policy: Policy, task: Task) -> None:
        self.weights = {name: weight for name in PENALTIES if (weight := getattr(settings, name))}
        taps = choose(settings.activity_of, submodules(policy), "activity_of")
        if not policy.recurrent and (lacking := self.weights.keys() - {"activity_penalty" if taps else ""}):
            raise UsageError(
                f"{min(lacking)} is for a recurrent actor. Set core to rnn, gru or lstm, or for the activity of your "
                "own modules, name some in activity_of."
            )
        if bool(settings.fit_penalty) != bool(settings.fit_rates):
            raise UsageError("fit_rates and fit_penalty go together: give a file of rates and a weight above 0.")
        self._rates = RecordedRates(settings, policy, task) if settings.fit_rates else None
        self.every = 1 if self._rates else _LAZINESS
        units = self._rates.units if self._rates else []
        self._captured = Captured(partial(_gradient, policy, self.weights, units, taps), "The penalties' loss")
        if not getattr(settings, "fused", True) or policy.observer.images or policy.device.type != "cpu":
            self._captured.refusal = "it is not wanted"
        self._observer = FusedObserver(policy.observer)

    def backward(self, windows: Windows, weight: float = 1.0) -> dict[str, float]:
        """Add the weighted penalties' gradients to the actor's, and return each penalty before its weight."""
        rates, windows = self._rates.at(windows) if self._rates else np.zeros((0, 0, 0)), windows.padded()
        inputs, rates = windows.inputs.select(np.s_[:-1]), np.resize(rates, (len(windows.valid), *rates.shape[1:]))
        inputs = inputs._replace(obs=self._observer.prepared(inputs.obs))
        return dict(zip(self.weights, self._captured(inputs, windows.state, windows.trained, rates, weight).tolist()))


def _gradient(
    policy: Policy,
    weights: dict[str, float],
    units: list[int],
    taps: dict[str, nn.Module],
    inputs: Inputs,
    first: Tensor,
    valid: Tensor,
    rates: Tensor,
    scale: Tensor,
) -> Tensor:
    """Penalise the steps [T, B] that are `valid`, unrolled from the state `first`. `units` are fitted to `rates`."""
    memory, inputs = policy.memory, inputs.tensors(policy.device)
    first, valid, rates = (x.to(policy.device) for x in (first, valid, rates))
    found = {}
    if taps and "activity_penalty" in weights:
        found["activity_penalty"] = _tapped_activity(policy, taps, inputs, first, valid)
    if found.keys() != weights.keys():
        x = memory.drive(policy.encode(inputs), inputs)
        if isinstance(memory, UserMemory):
            states = memory.unroll(x, inputs.starts, first, whole="dynamics_penalty" in weights)[1]
            hidden, layers = states[..., : memory.units], list(memory.modules())
        else:
            assert memory.core is not None
            states = hidden = memory.core(x, inputs.starts, first)[0]
            layers = [*memory.modules(), *policy.mlp.modules()]
    if "activity_penalty" in weights and not taps:
        active = [hidden] if isinstance(memory, UserMemory) else [hidden, x]
        found["activity_penalty"] = torch.stack([regularisers.activity(each, valid) for each in active]).sum()
    if "weight_penalty" in weights:  # on the weights into the core and out of it
        inward = [w for part in layers for name, w in part.named_parameters(recurse=False) if "weight_ih" in name]
        linear = [part.weight for part in layers if isinstance(part, nn.Linear)]
        found["weight_penalty"] = regularisers.weights(*inward, *linear)
    if "dynamics_penalty" in weights:
        with without_cudnn(policy.device):
            found["dynamics_penalty"] = _dynamics(memory, x, states, first * ~inputs.starts[0, :, None], valid)
    if "fit_penalty" in weights:
        found["fit_penalty"] = regularisers.rate_fit(hidden[..., units], rates, valid)
    (scale * torch.stack([weight * found[name] for name, weight in weights.items()]).sum()).backward()
    return torch.stack([found[name] for name in weights]).detach()


def _tapped_activity(
    policy: Policy, taps: dict[str, nn.Module], inputs: Inputs, first: Tensor, valid: Tensor
) -> Tensor:
    """A submodule is called once for all the steps, or once for each."""
    outputs: dict[str, list[Tensor]] = {name: [] for name in taps}

    def keep(name: str, output: Tensor) -> Tensor:
        outputs[name].append(output.flatten().clone())  # the next layer may work in place
        return output

    with tapped(taps, keep):
        policy(inputs, first)
    if unused := [name for name, found in outputs.items() if not found]:
        raise UsageError(f"activity_of names {unused[0]!r}, which gives no tensor when the policy acts.")
    if repeated := [name for name, found in outputs.items() if len(found) not in (1, len(valid))]:
        raise UsageError(f"activity_of names {repeated[0]!r}, which is called several times in a step.")
    by_step = [torch.cat(found).reshape(*valid.shape, -1) for found in outputs.values()]
    return regularisers.activity(torch.cat(by_step, -1), valid)


def _dynamics(memory: Memory | UserMemory, x: Tensor, after: Tensor, first: Tensor, valid: Tensor) -> Tensor:
    """`after` has the state after each step, or for a built-in LSTM only its h."""
    core = memory.core
    if core is not None and core.kind == "rnn":
        return regularisers.tanh_dynamics(after, core.layer.weight_hh_l0, valid)
    before = [first]
    for x_t, state in zip(x[:-1], after):
        before.append(state if state.shape == first.shape else memory.step(x_t, before[-1]))
    states = torch.stack(before).flatten(0, 1)
    signs = 2 * torch.randint_like(states, 2) - 1
    return regularisers.dynamics(partial(memory.step, x.flatten(0, 1)), states, signs, valid.flatten())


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

        self.units, size = list(settings.fit_units or range(len(low))), policy.memory.units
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
