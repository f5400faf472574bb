"""A user's network as they wrote it: how it is called, and its outputs as the one tensor that a head takes."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple, Protocol

import torch
from gymnasium.spaces import MultiBinary
from torch import Tensor, nn
from torch.distributions import Distribution

from tropism.actions import Actions
from tropism.capture.trees import leaves, mapped
from tropism.nets import outputs
from tropism.nets.graphs import weights_behind
from tropism.nets.outputs import SKIP, TRIAL_ROWS, Reading


class Convention(NamedTuple):
    """How a module is called."""

    takes_state: bool
    keyword: str | None = None  # of its state, if that has a default, which then begins an episode
    time_axis: int | None = None  # where its input has an axis of one step

    def call(self, module: Callable[..., Any], x: Any, state: Any) -> Any:
        if (axis := self.time_axis) is not None:
            x = mapped(lambda leaf: leaf.unsqueeze(axis), Tensor, x)
        if self.keyword is None:
            return module(x, state) if self.takes_state else module(x)
        return module(x) if state is None else module(x, **{self.keyword: state})


class StateTensor:
    """Where one tensor of a module's state has its rows."""

    def __init__(self, example: Tensor, axis: int) -> None:
        self.axis, self.dtype = axis, example.dtype
        self.shape = tuple(example.movedim(axis, 0).shape[1:])  # of a row
        self.size = example.numel() // example.shape[axis]


class StateLayout:
    """A module's state, in whatever nesting and layout it has, as one tensor [N, size]."""

    def __init__(self, tree: Any) -> None:
        """`tree` is the state, with a `StateTensor` for each tensor."""
        self._tree, self._tensors = tree, [each for each in leaves(tree) if each is not None]
        self.size = sum(each.size for each in self._tensors)
        first = self._tensors[0].size
        self.units = first if all(each.size == first for each in self._tensors) else self.size
        """As an LSTM's h and c do, tensors of one size describe the same units."""

    def flat(self, state: Any, rows: int) -> Tensor:
        parts = []
        for x, own in zip((x for x in leaves(state) if x is not None), self._tensors):
            x = x.reshape(*own.shape[: own.axis], rows, *own.shape[own.axis :])  # in case one row was squeezed away
            parts.append(x.movedim(own.axis, 0).reshape(rows, own.size))
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    def nested(self, flat: Tensor) -> Any:
        parts = iter(flat.split([each.size for each in self._tensors], 1))

        def shaped(own: StateTensor) -> Tensor:
            x = next(parts).reshape(-1, *own.shape).movedim(0, own.axis)
            x = x if own.dtype.is_floating_point else x.to(own.dtype)
            return x.clone(memory_format=torch.contiguous_format)  # a module may work in place

        return mapped(shaped, StateTensor, self._tree)


class Tried(Protocol):
    """What trial calls have shown of a module. `conventions.py` makes them."""

    module: nn.Module
    convention: Convention
    nested: list[int]
    parts: list[outputs.Part]
    layouts: dict[int, StateLayout]

    def has_rows(self, k: int) -> bool: ...


class UserNetwork(nn.Module):
    """Its outputs are [N, width]: any logits, means and log standard deviations, and then `value_size` values."""

    def __init__(self, trials: Tried, names: Reading, actions: Actions) -> None:
        super().__init__()
        self.module, self.convention, self.names = trials.module, trials.convention, names
        self._nested = trials.nested
        self._shared = [
            isinstance(part.value, Tensor) and part.is_shared and not trials.has_rows(k)
            for k, part in enumerate(trials.parts)
        ]
        self._bits = isinstance(actions.space, MultiBinary)
        self._bits &= all(part.width == actions.size for part, name in zip(trials.parts, names) if name == "probs")
        self.layout = trials.layouts[names.index("state")] if "state" in names else None

        by_kind = self._by_kind([part.value for part in trials.parts], TRIAL_ROWS)
        self.width = sum(x.shape[1] for group in by_kind.values() for x in group)
        self.value_size = sum(x.shape[1] for x in by_kind["value"])
        self.is_squashed = any(outputs.is_squashed(part.value) for part in trials.parts)
        of_policy = (weights_behind(x) for kind in by_kind.keys() - {"value"} for x in by_kind[kind])
        of_value = set[Tensor]().union(*map(weights_behind, by_kind["value"])).difference(*of_policy)
        self.value_weights = [name for name, weights in self.module.named_parameters() if weights in of_value]
        """The names of the weights that only its value has."""

    def forward(self, x: Any) -> Tensor:
        return self.step(x, None)[0]

    def step(self, x: Any, state: Tensor | None) -> tuple[Tensor, Any]:
        """Its outputs, and its next state [N, size] if it has one. A `state` of None begins an episode."""
        rows = next(leaves(x)).shape[0]
        own_state = None if state is None or self.layout is None else self.layout.nested(state)
        parts = flattened(self.convention.call(self.module, x, own_state), self._nested)
        found = [x for group in self._by_kind(parts, rows).values() for x in group]
        joined = torch.cat(found, 1) if len(found) > 1 else found[0]
        if self.layout is None:
            return joined, None
        return joined, self.layout.flat(parts[self.names.index("state")], rows).to(joined.dtype)

    def logits_and_means(self, x: Any) -> list[Tensor]:
        """As the module gave them, without those that it gave as probabilities."""
        found = []
        for name, part in zip(self.names, flattened(self.convention.call(self.module, x, None), self._nested)):
            part = outputs.unwrapped(part) if name == "distribution" else part
            if name in ("logits", "mean") or (name == "distribution" and hasattr(part, "loc")):
                found.append(getattr(part, "loc", part))
            elif name == "distribution" and "probs" not in vars(part):
                found.append(part.logits)
        return found

    def all_parts(self, x: Any) -> list[Any]:
        """Everything that the module returns in an episode's first two steps, with distributions as their tensors."""
        state = self.layout and self.layout.nested(self.step(x, None)[1])
        steps = [flattened(self.convention.call(self.module, x, each), self._nested) for each in (None, state)]
        return [vars(outputs.unwrapped(part)) if isinstance(part, Distribution) else part for part in leaves(steps)]

    def _by_kind(self, parts: list[Any], rows: int) -> dict[str, list[Tensor]]:
        found: dict[str, list[Tensor]] = {"logits": [], "mean": [], "log_std": [], "value": []}
        for name, part, is_shared in zip(self.names, parts, self._shared, strict=True):
            for kind, x in outputs.parameters_of(name, part, self._bits) if name not in (SKIP, "state") else ():
                found[kind].append(x.reshape(1, -1).expand(rows, -1) if is_shared else x.reshape(rows, -1))
        found["log_std"] = [x.expand_as(mean) for x, mean in zip(found["log_std"], found["mean"], strict=False)]
        return found


def flattened(output: Any, nested: Collection[int]) -> list[Any]:
    """Its parts, with those that are `nested` replaced by their own."""
    return [x for k, part in enumerate(outputs.parts_of(output)[0]) for x in (part if k in nested else [part])]
