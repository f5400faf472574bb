"""Finds out, by trying it, how a user's network is called and what it returns."""

import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution

from tropism.actions import Actions
from tropism.capture.trees import leaves, mapped
from tropism.errors import UsageError
from tropism.nets import outputs
from tropism.nets.encoder import call_in_place, eval_mode, evaluating, moved_to
from tropism.nets.graphs import weights_behind
from tropism.nets.module_checks import are_close, no_blank_layers, with_graph
from tropism.nets.outputs import SKIP, TRIAL_ROWS, Part, Reading
from tropism.nets.user_network import Convention, StateLayout, StateTensor, UserNetwork, flattened
from tropism.randomness import Draws

RandomInputs = Callable[[Tensor], Any]
"""From some numbers under 8, each of which stands for one random input, to a batch of those inputs."""

_FEWER_ROWS = 3
_LIKE_A_STATE = re.compile("state|hid|mem|cache|carry|rnn|past|prev|^[hcsuvz]x?s?[0_]?$", re.IGNORECASE)
_ONE_STATE = "A state of several parts is one argument, a tuple, and is returned as one."


class _UnsuitedError(Exception):
    """The module cannot be called in this way."""


class _UncarriedError(_UnsuitedError):
    """It has a state, of a kind that cannot be carried."""


class Trials:
    """What a module gives for random inputs, when it is called in one way."""

    def __init__(self, module: nn.Module, inputs: RandomInputs, convention: Convention) -> None:
        self.module, self.convention, self._inputs = module, convention, inputs
        with with_graph(), eval_mode(module):
            output = self._call(torch.arange(TRIAL_ROWS), None)
        with no_blank_layers(module), evaluating(module):
            first, fewer = self._parts(TRIAL_ROWS), self._parts(_FEWER_ROWS)
            again = self._parts(TRIAL_ROWS, seed=1)
            drawn = [k for k, (x, y) in enumerate(zip(first, again)) if not _are_alike(x, y)]
            samples = drawn if len(drawn) < sum(bool(_tensors(x)) for x in first) else []
            top = self._states(first, fewer, samples) if convention.takes_state else {}

        values, self.keys = outputs.parts_of(output)
        is_plain = self.keys is None
        self.nested = [k for k, x in enumerate(values) if is_plain and type(x) in (tuple, list) and k not in top]
        self._places = [k for k, x in enumerate(values) for _ in (x if k in self.nested else [x])]
        self.layouts = {self._places.index(k): layout for k, layout in top.items()}
        values, first, self._fewer, again = (flattened(each, self.nested) for each in (values, first, fewer, again))
        self._first = first
        random = [isinstance(x, Tensor) and not torch.equal(x, y) for x, y in zip(first, again)]
        if all(is_random for is_random, x in zip(random, first) if isinstance(x, Tensor | Distribution)):
            random = [False] * len(first)  # the noise is the network's own, and no sample of its distribution
        self.parts = [self._part(k, value, random[k]) for k, value in enumerate(values)]

    def has_rows(self, k: int) -> bool:
        return self._first[k].numel() * _FEWER_ROWS == self._fewer[k].numel() * TRIAL_ROWS

    def has_rows_first(self, k: int) -> bool:
        """Or after a time axis of one step, or not at all."""
        return not self.has_rows(k) or self._first[k].squeeze().shape[1:] == self._fewer[k].squeeze().shape[1:]

    def with_skipped_state(self, names: Reading, keyword: str) -> Reading | None:
        """The names with `state` for a skipped part, if handing that back as `keyword` changes a part that is used."""
        used = {k for k, name in zip(self._places, names) if name != SKIP}
        with no_blank_layers(self.module), evaluating(self.module):
            for k in sorted(set(self._places) - used, reverse=True):
                part, fresh = self._parts(TRIAL_ROWS)[k], self._parts(TRIAL_ROWS, first=_FEWER_ROWS)
                with suppress(_UnsuitedError):
                    after = self._parts(TRIAL_ROWS, first=_FEWER_ROWS, more={keyword: part})
                    if not all(_are_alike(x, y) for j, (x, y) in enumerate(zip(after, fresh)) if j in used):
                        start = self._places.index(k)
                        return *names[:start], "state", *names[start + self._places.count(k) :]
        return None

    def _part(self, k: int, value: Any, is_random: bool) -> Part:
        if not (isinstance(value, Tensor) and value.is_floating_point() and value.numel()):
            return Part(value, None, is_random=is_random)
        x = self._first[k]
        rows = x.reshape(TRIAL_ROWS, -1) if self.has_rows(k) else x.reshape(1, -1).expand(TRIAL_ROWS, -1)
        is_weight = value.requires_grad and all(weights.ndim < 3 for weights in weights_behind(value))
        is_shared = is_weight and len(weights_behind(value)) == 1 and bool((rows == rows[0]).all())
        return Part(value, rows, is_shared or not self.has_rows(k), is_random)

    def _call(self, numbers: Tensor, state: Any, more: dict[str, Any] | None = None) -> Any:
        module = partial(self.module, **more or {})
        try:
            return self.convention.call(module, *moved_to(self.module, (self._inputs(numbers), state)))
        except Exception as error:
            raise _UnsuitedError(f"it failed with {error!r}") from error

    def _parts(self, rows: int, state: Any = None, seed: int = 0, first: int = 0, more: Any = None) -> list[Any]:
        """Copies, since a part may be a view of a weight."""
        with Draws(seed):
            output = self._call(torch.arange(first, first + rows), mapped(Tensor.clone, Tensor, state), more)
        return mapped(Tensor.clone, Tensor, outputs.parts_of(output)[0])

    def _states(self, first: list[Any], fewer: list[Any], samples: list[int]) -> dict[int, StateLayout]:
        """The parts that it takes back as its state, and that then make a difference."""
        fresh = self._parts(TRIAL_ROWS, first=_FEWER_ROWS)
        found, carried, obstacle = dict[int, StateLayout](), list[int](), ""
        for k, part in enumerate(first):
            tensors = [x for x in leaves(part) if x is not None]
            is_sample = k in samples and isinstance(part, Tensor) and part.numel() <= TRIAL_ROWS
            if is_sample or all(isinstance(x, Tensor) and not x.numel() for x in tensors):
                continue
            try:
                after = self._parts(TRIAL_ROWS, part, first=_FEWER_ROWS)
            except _UnsuitedError:
                continue
            if all(_are_alike(x, y) for x, y in zip(after, fresh) if y is not None):
                continue
            if _shapes(after[k]) != _shapes(part):
                obstacle = "its state changes its shape from step to step, and must have a fixed one"
                continue
            if strange := [x for x in tensors if not isinstance(x, Tensor)]:
                obstacle = f"its state holds a Python {type(strange[0]).__name__}, and must hold only tensors with rows"
                continue
            axes = [
                [d for d, sizes in enumerate(zip(x, y)) if sizes == (TRIAL_ROWS, _FEWER_ROWS)]
                for x, y in zip(_shapes(part), _shapes(fewer[k]))
            ]
            if any(len(each) != 1 for each in axes):
                obstacle = "its state has no row for each observation"
                continue
            for other in [other for other in found if _are_alike(first[other], part)]:
                del found[other]
            each_axis = iter(axes)
            found[k] = StateLayout(mapped(lambda x, axis=each_axis: StateTensor(x, next(axis)[0]), Tensor, part))  # type: ignore[misc]
            carried += [k] * (not _are_alike(after[k], fresh[k]))
        if obstacle and not any(k in carried for k in found):
            raise _UncarriedError(obstacle)
        return {k: layout for k, layout in found.items() if k in carried or not carried}


def _shapes(tree: Any) -> list[torch.Size]:
    return [x.shape for x in leaves(tree) if isinstance(x, Tensor)]


def _tensors(tree: Any) -> list[Tensor]:
    """With a distribution's parameters in its place."""
    parts = [vars(outputs.unwrapped(x)) if isinstance(x, Distribution) else x for x in leaves(tree)]
    return [x.flatten().double() for x in leaves(parts) if isinstance(x, Tensor)]


def _are_alike(first: Any, second: Any) -> bool:
    ours, theirs = _tensors(first), _tensors(second)
    return len(ours) == len(theirs) and all(map(are_close, ours, theirs))


def arguments_of(module: nn.Module) -> tuple[list[str], list[str]]:
    """The arguments that its `forward` needs, and those that could be a state, since they are empty by default."""
    forward: Any = getattr(module, "_orig_mod", module).forward  # `torch.compile` wraps it in one that takes anything
    if isinstance(module, torch.jit.ScriptModule):
        return [each.name for each in forward.schema.arguments[1:] if not each.has_default_value()], []
    every = inspect.signature(forward).parameters.values()
    named = [each for each in every if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    empty = [
        each.name
        for each in named[1:]
        if each.default is None or (isinstance(each.default, tuple) and not each.default)
    ]
    return [each.name for each in named if each.default is each.empty], empty


def _likely_states(module: nn.Module) -> list[str]:
    """Those of the latter that are taken for a state with no word from the user."""
    empty = arguments_of(module)[1]
    return [name for name in empty if _LIKE_A_STATE.search(name)] or empty * bool(_recurrent_layers(module))


def _recurrent_layers(module: nn.Module) -> list[nn.Module]:
    return [part for part in module.modules() if isinstance(part, nn.RNNBase | nn.RNNCellBase)]


def read_network(module: nn.Module, inputs: RandomInputs, actions: Actions, names: Reading) -> nn.Module:
    """The module itself if it takes one argument and returns one tensor, and otherwise a `UserNetwork` around it."""
    (needed, empty), optional = arguments_of(module), _likely_states(module)
    if len(needed) > 2:
        raise UsageError(
            f"The forward of the module given as network= needs ({', '.join(needed)}), but is given only the "
            f"observations and any state. Give {' and '.join(needed[2:])} defaults. {_ONE_STATE}"
        )
    if len(needed) < 2 and not names and _gives_one_tensor(module, inputs):
        return module
    others = [name for name in empty if name not in optional and "state" in names]
    keywords = [None] if len(needed) == 2 else optional + others
    ways = [Convention(True, keyword, axis) for keyword in keywords for axis in (None, 1, 0)]
    wants_state = "state" in names if names else len(needed) == 2 or bool(optional and _recurrent_layers(module))
    failures: list[_UnsuitedError] = []
    for convention in ways or [Convention(False)]:
        try:
            trials = Trials(module, inputs, convention)
            if wants_state and not trials.layouts and not any(part.value is None for part in trials.parts):
                raise _UnsuitedError("it returns no state that it can take back")
        except _UnsuitedError as error:
            failures.append(error)
            wants_state |= not names and isinstance(error, _UncarriedError)
            continue
        network = UserNetwork(trials, _checked(names or _reading(trials, actions), trials, actions), actions)
        has_cells = any(isinstance(part, nn.LSTM | nn.LSTMCell) for part in _recurrent_layers(module))
        if has_cells and network.layout and network.layout.units == network.layout.size and len(needed + optional) > 2:
            raise UsageError(f"The module given as network= would get back its LSTM's h, and not its c. {_ONE_STATE}")
        for keyword in () if names else empty:
            is_carried = network.layout is not None and keyword == convention.keyword
            if not is_carried and (with_state := trials.with_skipped_state(network.names, keyword)):
                raise _doubt(network, keyword, with_state, inputs, actions)
        return network
    shapes = ["[N, ...]", "[N, 1, ...]", "[1, N, ...]"]
    causes = "; ".join(f"with observations of {shape}, {error}" for shape, error in zip(shapes, failures))
    if obstacles := [error for error in failures if isinstance(error, _UncarriedError)]:
        causes = str(obstacles[0])
    elif second := [*needed, *optional, *others][1:2]:
        causes += f". Its {second[0]} is None at an episode's start, and after that the state that it returned"
    raise UsageError(f"The module given as network= cannot be used: {causes}.") from failures[0].__cause__


def _doubt(
    network: UserNetwork, keyword: str, with_state: Reading, inputs: RandomInputs, actions: Actions
) -> Exception:
    """No trial can tell a state from an input that happens to fit, such as a goal."""
    try:
        read_network(network.module, inputs, actions, with_state)
        if_it_is = f"If it is, give {outputs.spelt(with_state)}."
    except UsageError as error:
        if_it_is = f"If it is: {error}"
    return UsageError(
        f"The module given as network= returns a part that changes its other outputs when it is given back as "
        f"{keyword}, so that looks like a state. If it is none, give {outputs.spelt(network.names)}. {if_it_is}"
    )


def _gives_one_tensor(module: nn.Module, inputs: RandomInputs) -> bool:
    """True too if it fails and has no state, which `output_size` then explains."""
    try:
        with Draws(0), evaluating(module):
            return isinstance(call_in_place(module, inputs(torch.arange(2))), Tensor)
    except Exception as error:
        needed, empty = arguments_of(module)
        if _recurrent_layers(module) and len(needed + empty) == 1:
            raise UsageError(
                f"The module given as network= failed on a batch of observations: {error!r}. It has a recurrent "
                "layer: for memory, write forward(obs, state), which gets None at an episode's start and returns the "
                f"next state. {_ONE_STATE}"
            ) from error
        return not _likely_states(module)


def _reading(trials: Trials, actions: Actions) -> Reading:
    found = outputs.readings(trials.parts, list(trials.layouts), actions)
    return outputs.choose_reading(found, trials.keys, trials.parts, actions)


def _checked(names: Reading, trials: Trials, actions: Actions) -> Reading:
    """Refuse names that the parts cannot have. A distribution may be named for its parameters, and None is no part."""
    parts, given = trials.parts, f"outputs={list(names)}"
    if len(names) != len(parts):
        found = ", ".join(outputs.describe(part.value) for part in parts)
        raise UsageError(f"{given} names {len(names)} parts, but the network returns {len(parts)}: ({found}).")
    names = tuple(
        SKIP
        if part.value is None
        else "distribution"
        if name != SKIP and isinstance(part.value, Distribution)
        else name
        for name, part in zip(names, parts)
    )
    dimensions = actions.dimensions
    widths = {"mean": (dimensions, 2 * dimensions), "log_std": (1, dimensions), "std": (1, dimensions), "value": (1, 2)}
    for k, (name, part) in enumerate(zip(names, parts)):
        cause = ""
        if name == "state":
            cause = "" if k in trials.layouts else "the network does not take it back as its second argument"
        elif name == "distribution":
            cause = "" if isinstance(part.value, Distribution) else "it is no distribution"
        elif name != SKIP and (not part.width or part.width not in widths.get(name, (part.width,))):
            cause = f"that does not suit {actions.space}"
        elif name != SKIP and not trials.has_rows_first(k):
            cause = "it must have its rows on its first axis. Stack heads on axis 1, or return a list of them"
        elif name in ("logits", "probs") and (name == "probs") != outputs.gives_probabilities(part, actions):
            cause = "it comes from no softmax" if name == "probs" else "it holds probabilities"
        elif name == "std" and not (part.value > 0).all():
            cause = "it is not always positive"
        if cause:
            raise UsageError(f"The network's part {outputs.describe(part.value)} cannot be its {name}: {cause}.")
    deviations, means = names.count("log_std") + names.count("std"), names.count("mean")
    if not {"logits", "probs", "mean", "distribution"} & set(names) or deviations not in (0, means):
        raise UsageError(f"{given} needs logits, probs, a distribution, or a mean with at most one deviation.")
    if names.count("state") > 1 or (trials.layouts and "state" not in names and not trials.convention.keyword):
        raise UsageError(f"The network takes a state, so {given} must name one part as that. {_ONE_STATE}")
    _refuse_other_groups(
        [part.value for name, part in zip(names, parts) if name in ("logits", "probs", "distribution")], actions
    )
    return names


def _refuse_other_groups(parts: list[Any], actions: Actions) -> None:
    """Several heads, or a `Categorical`, say how many options each choice has. One tensor is simply cut up."""
    parts = [outputs.unwrapped(part) for part in parts]
    logits = [
        part.logits if isinstance(part, Categorical) else part
        for part in parts
        if isinstance(part, Categorical | Tensor)
    ]
    groups = tuple(x.shape[-1] for x in logits for _ in range(x.numel() // x.shape[-1] // TRIAL_ROWS))
    if (len(logits) > 1 or any(isinstance(part, Categorical) for part in parts)) and groups != tuple(actions.groups):
        raise UsageError(
            f"The network's choices have {groups} options, but those of {actions.space} have {tuple(actions.groups)}."
        )
