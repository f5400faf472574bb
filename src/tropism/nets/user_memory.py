"""A user's network that has a state of its own, in the place of the built-in memory and of the layers after it."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tropism.capture import Unroll
from tropism.capture.trees import leaves
from tropism.nets.cores import Probe
from tropism.nets.encoder import evaluating
from tropism.nets.lookup import Id
from tropism.nets.module_checks import are_close, as_in_training, no_blank_layers
from tropism.nets.observer import Observer
from tropism.nets.user_network import UserNetwork
from tropism.randomness import Draws
from tropism.rollout import Inputs

_CELLS = {torch.rnn_tanh_cell: "rnn", torch.gru_cell: "gru", torch.lstm_cell: "lstm"}
_LAYERS = {torch.rnn_tanh: "rnn", torch.gru: "gru", torch.lstm: "lstm"}


class FlatObservations(nn.Module):
    """The encoder before such a network: all that a user's module is given, side by side, so that it can be held."""

    ids: tuple[Id, ...] = ()

    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._observations, example = observer.observations, observer.for_module(observer.example(1))
        self._dtypes = {path: x.dtype for path, x in example.items() if not x.is_floating_point()}
        self._sizes = {path: math.prod(leaf.shape) for path, leaf in observer.observations.leaves.items()}
        self.features = sum(self._sizes.values())

    def forward(self, observer: Observer, obs: Mapping[str, Tensor]) -> Tensor:
        given = observer.for_module(obs)
        parts = [given[path].reshape(-1, size).to(observer.like.dtype) for path, size in self._sizes.items()]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    def nested(self, features: Tensor) -> Any:
        """What `Observer.nested` gave."""
        parts = dict(zip(self._sizes, features.split(list(self._sizes.values()), 1)))
        found = {path: x.reshape(-1, *self._observations.leaves[path].shape) for path, x in parts.items()}
        return self._observations.nest({p: x.to(self._dtypes.get(p, x.dtype), copy=True) for p, x in found.items()})


class UserMemory(nn.Module):
    """As `Memory`, from features [T, B, F] to the network's outputs. The state is the network's own, flattened."""

    core, ids, later_layers = None, (), ()

    def __init__(self, network: UserNetwork, nested: Callable[[Tensor], Any] | None, example: Tensor) -> None:
        """`nested` makes the network's input of the features, unless they are it. `example` is some, [N, F]."""
        super().__init__()
        assert network.layout is not None
        self.network, self._nested, self._at_once = network, nested, False
        self.features, self.state_size, self.units = network.width, network.layout.size, network.layout.units
        self.inputs = example.shape[1]
        with no_blank_layers(self), evaluating(self):
            example = example.to(next(self.parameters(), example).device)
            self._starts_at_zero = self._agree(
                lambda: self._call(example, None),
                lambda: self._call(example, example.new_zeros(len(example), self.state_size)),
            )

    def forward(
        self, features: Tensor, inputs: Inputs, state: Tensor, probe: Probe | None = None
    ) -> tuple[Tensor, Tensor]:
        if probe is None:
            outputs, states = self.unroll(features, inputs.starts, state)
            return outputs, states[-1]
        steps = []
        for x, starts in zip(features, inputs.starts):
            outputs, state = self._advance(probe("input", x), starts, state, is_one_row=len(x) == 1)
            steps.append(outputs)
            state = probe("state", state)
        return torch.stack(steps), state

    def drive(self, features: Tensor, inputs: Inputs) -> Tensor:
        return features

    def step(self, x: Tensor, state: Tensor) -> Tensor:
        """The next state: a pure function of the features [N, F] and the state [N, S]."""
        return self._call(x, state)[1]

    def unroll(self, features: Tensor, starts: Tensor, state: Tensor, whole: bool = False) -> tuple[Tensor, Tensor]:
        """The outputs and the state after each step. Unless `whole`, only the last state has more than its `units`."""
        state = state.to(features.dtype)
        if self._at_once and len(features) > 1 and not whole and features.is_cpu and features.dtype == torch.float32:
            return self._all_steps(features, starts, state)
        steps = []
        for x, start in zip(features, starts):
            steps.append(self._advance(x, start, state))
            state = steps[-1][1]
        outputs, states = zip(*steps)
        return torch.stack(outputs), torch.stack(states)

    def _call(self, x: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        return self.network.step(x.clone() if self._nested is None else self._nested(x), state)

    def _advance(self, x: Tensor, starts: Tensor, state: Tensor, is_one_row: bool = False) -> tuple[Tensor, Tensor]:
        """A network whose first state is not zeros is called both ways, since a batch has rows of each kind."""
        if self._starts_at_zero:
            return self._call(x, state * ~starts[:, None])
        if is_one_row and not torch._C._functorch.is_batchedtensor(starts):
            return self._call(x, None if starts else state)
        (outputs, fresh), begins = self._call(x, None), starts[:, None]
        carried = self._call(x, torch.where(begins, fresh.detach(), state))
        return torch.where(begins, outputs, carried[0]), torch.where(begins, fresh, carried[1])

    def _all_steps(self, features: Tensor, starts: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """One call on every step's rows, in which only PyTorch's recurrent layers go step by step.

        The states that are not yet known are NaN, so that nothing else can use them unnoticed.
        """
        unknown = torch.full(((len(features) - 1) * len(state), self.state_size), math.nan)
        with _Unrolling(starts):
            outputs, states = self._call(features.flatten(0, 1), torch.cat([state, unknown]))
        return outputs.unflatten(0, starts.shape), states.unflatten(0, starts.shape)

    def try_all_steps_at_once(self, example: Tensor) -> None:
        """Unroll in that way from now on, if it gives what going step by step does. `example` is features [8, F]."""
        features, starts = example.view(4, 2, -1), torch.tensor([[1, 0], [0, 0], [0, 1], [0, 0]], dtype=torch.bool)
        if not (self._starts_at_zero and example.is_cpu):
            return

        def unrolled(how: Callable[..., tuple[Tensor, Tensor]]) -> tuple[Tensor, ...]:
            """With the gradients, which a `detach` of the state would change."""
            with torch.enable_grad():
                outputs, states = how(features, starts, state)
                slopes = torch.autograd.grad(outputs.sin().sum(), weights, materialize_grads=True) if weights else ()
            return (
                outputs,
                states[..., : self.units],
                states[-1],
                torch.cat([outputs[0, 0], *map(torch.flatten, slopes)]),
            )

        weights = [each for each in self.parameters() if each.requires_grad]
        with no_blank_layers(self), evaluating(self):
            with Draws(0):
                state = self._call(example[:2], None)[1]
            try:
                is_same = self._agree(lambda: unrolled(self.unroll), lambda: unrolled(self._all_steps))
                with Draws(0), as_in_training(self), _Unrolling(torch.zeros(1, 2, dtype=torch.bool)) as seen:
                    after = self._call(example[2:4], state)[1]
            except Exception:  # whatever a module makes of states that are NaN
                return
        self._at_once = is_same and _same_numbers(seen.before, state) and _same_numbers(seen.after, after)

    @staticmethod
    def _agree(*calls: Callable[[], tuple[Tensor, ...]]) -> bool:
        results = []
        for call in calls:
            with Draws(0):
                results.append(call())
        return all(map(are_close, *results, [1e-4] * len(results[0])))


def _same_numbers(parts: list[Tensor], whole: Tensor) -> bool:
    """Whether a state passes between the network and its recurrent layers untouched, as by noise in train mode."""
    return bool(parts) and torch.equal(torch.cat(parts, 1).sort().values, whole.sort().values)


class _Unrolling(TorchFunctionMode):
    """Takes a recurrent layer's batch of T * B single steps for B sequences, which begin from its first B states."""

    def __init__(self, starts: Tensor) -> None:
        super().__init__()
        self._starts = starts
        self.before: list[Tensor] = []  # each layer's first state, and its last
        self.after: list[Tensor] = []

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if function in _CELLS:
            x, state, *weights = args
            after = self._cell(_CELLS[function], x, list(leaves(state)), *weights, **kwargs or {})
            return tuple(after) if len(after) > 1 else after[0]
        if function not in _LAYERS:
            return function(*args, **kwargs or {})
        x, state, weights, has_biases, layers, dropout, training, is_bidirectional, is_batch_first = args
        if x.shape[is_batch_first] != 1 or is_bidirectional or len(weights) != layers * (4 if has_biases else 2):
            raise ValueError("This layer does not take one step forwards.")
        x, count, states = x.squeeze(int(is_batch_first)), len(weights) // layers, []
        for layer in range(layers):
            x = functional.dropout(x, dropout, training) if layer and dropout else x
            own = weights[layer * count : (layer + 1) * count]
            states.append(self._cell(_LAYERS[function], x, [part[layer] for part in leaves(state)], *own))
            x = states[-1][0]
        return x.unsqueeze(int(is_batch_first)), *map(torch.stack, zip(*states))

    def _cell(
        self, kind: str, x: Tensor, state: list[Tensor], w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
    ) -> list[Tensor]:
        """h after each step, and for an LSTM its last c in each step's place."""
        (steps, rows), size = self._starts.shape, w_hh.shape[1]
        driven = functional.linear(x, w_ih, b_ih).unflatten(0, (steps, rows))
        first = torch.cat([part[:rows] for part in state], 1)
        bias = torch.zeros(len(w_hh)) if b_hh is None else b_hh
        h, last = Unroll.apply(kind, driven, w_hh, bias, self._starts, first)
        self.before.append(first)
        self.after.append(last)
        return [h.flatten(0, 1), last[:, size:].repeat(steps, 1)][: len(state)]
