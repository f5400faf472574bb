"""Trials of a user's module, for what it may do without an error and yet make training wrong."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from tropism.actions import Actions
from tropism.capture import users_line
from tropism.capture.trees import leaves
from tropism.errors import UsageError
from tropism.nets.encoder import eval_mode, evaluating, set_training
from tropism.nets.graphs import WITHOUT_SLOPE, beneath, last_nodes, name_of, weights_behind
from tropism.randomness import Draws, hides_draws

_ROWS = 4
_GUARDS = ("Clamp", "ClampMin", "Add")
RETURN_NO_SAMPLE = "Learners draw the actions, so return the distribution or its parameters, and not a sample of it."
_FREEZE = "If it is not meant to learn, freeze it with requires_grad_(False)."

Trial = Callable[[Tensor], Tensor]
"""From some numbers [N], each of which stands for one random input, to a module's outputs for those inputs."""


def check_module(module: nn.Module, keyword: str, trial: Trial, by_gradient: bool = True) -> None:
    """Refuse a module that would run, but would train to nothing. It is the one that was given as `keyword`."""
    with no_blank_layers(module):
        try:
            with Draws(0), evaluating(module):
                has_values = not trial(torch.arange(_ROWS)).is_meta
        except Exception as error:
            raise UsageError(f"The module given as {keyword}= failed on a batch of {_ROWS} inputs: {error}") from error
        if has_values:
            _refuse_stray_weights(module, keyword, trial)
            _refuse_mixed_rows(module, keyword, trial)
    if has_values and by_gradient:
        refuse_cut_gradients(module, keyword, trial)


def _outputs(module: nn.Module, trial: Trial, numbers: Tensor) -> Tensor:
    with Draws(0), evaluating(module):  # the same draws each time, if it takes any
        return trial(numbers).reshape(_ROWS, -1).double().clone()


def are_close(first: Tensor, second: Tensor, tolerance: float = 1e-5) -> bool:
    size = float(first.detach().nan_to_num(0, 0, 0).clamp(-1e20, 1e20).abs().max()) if first.numel() else 0.0
    return first.shape == second.shape and torch.allclose(first, second, rtol=0, atol=tolerance * size, equal_nan=True)


def _refuse_mixed_rows(module: nn.Module, keyword: str, trial: Trial) -> None:
    """A row's output must depend on that row alone: on no other row, and on no earlier call."""
    rows = torch.arange(_ROWS)
    first = _outputs(module, trial, rows)
    among_others = [_outputs(module, trial, torch.where(rows == k, rows, rows + _ROWS))[k] for k in (0, _ROWS - 1)]
    remedy = "For memory, write network= as forward(obs, state), or pass an encoder= with core='gru'."
    if not are_close(first, _outputs(module, trial, rows)):
        raise UsageError(
            f"The module given as {keyword}= gave two outputs for one input, so it keeps a state between calls. "
            f"Its batches mix environments and episodes, so that cannot serve as memory. {remedy}"
        )
    if not are_close(first, torch.cat([among_others[0][None], first[1:-1], among_others[1][None]])):
        raise UsageError(
            f"In the module given as {keyword}=, one row's output depends on the other rows of its batch, which are "
            "other environments. Look for a softmax, mean or norm over dimension 0, or a recurrent or attention layer "
            f"that takes the batch for a sequence. {remedy}"
        )


def _refuse_stray_weights(module: nn.Module, keyword: str, trial: Trial) -> None:
    """Weights that are not among its parameters would be neither trained nor saved."""
    made: list[str] = []

    def note(layer: nn.Module, *_: Any) -> None:
        made.append(f"a {type(layer).__name__} ({users_line()})")

    with with_graph(), eval_mode(module):
        first = weights_behind(trial(torch.arange(_ROWS)))
        with register_module_parameter_registration_hook(note):
            second = weights_behind(trial(torch.arange(_ROWS)))
    with Draws(0), evaluating(module):
        trial(torch.arange(_ROWS))  # a module that keeps a tensor with a graph cannot be copied
    if made and second - first:
        raise UsageError(
            f"The module given as {keyword}= makes {made[0]} anew at each call, so those weights could never learn. "
            "Make it once, in __init__."
        )
    if strays := (first & second) - set(module.parameters()):
        raise UsageError(
            f"The module given as {keyword}= uses weights that are not among its parameters{_holder(module, strays)}, "
            "so they would be neither trained nor saved. Keep layers in an nn.ModuleList or nn.ModuleDict, and tensors "
            f"as nn.Parameter. {_FREEZE}"
        )


def _holder(module: nn.Module, strays: set[Tensor]) -> str:
    """Which attribute keeps some of them, if one does."""
    for part in module.modules():
        for name, value in vars(part).items():
            held = [each for each in leaves(value) if isinstance(each, nn.Module | Tensor)]
            tensors = [
                x for each in held for x in (weights_behind(each) if isinstance(each, Tensor) else each.parameters())
            ]
            if strays.intersection(tensors):
                return f", in the plain {type(value).__name__} {type(part).__name__}.{name}"
    return ""


def refuse_cut_gradients(module: nn.Module, keyword: str, trial: Trial) -> None:
    """A weight that moves the output must get a gradient."""
    with no_blank_layers(module):
        if name := _without_gradient(module, trial):
            raise UsageError(
                f"In the module given as {keyword}=, {name} moves the output but gets no gradient, so it would never "
                f"learn. Look for detach, no_grad, .data, torch.tensor, NumPy or rounding. {_FREEZE}"
            )


def _without_gradient(module: nn.Module, trial: Trial) -> str | None:
    rows = torch.arange(_ROWS)
    with with_graph(), as_in_training(module):
        reached = weights_behind(trial(rows), not_through=WITHOUT_SLOPE)
    before, noise = _outputs(module, trial, rows), torch.Generator().manual_seed(0)
    for name, weights in module.named_parameters():
        if weights.requires_grad and weights not in reached and not nn.parameter.is_lazy(weights):
            kept = weights.detach().clone()
            weights.data.add_(torch.randn(kept.shape, generator=noise).to(kept))
            after = _outputs(module, trial, rows)
            weights.data.copy_(kept)
            if not are_close(before, after):
                return name.rpartition("module.")[2]  # without the modules of ours that hold the user's
    return None


def warn_of_unused_weights(module: nn.Module, keyword: str, call: Callable[[], Any]) -> None:
    """`call` gives all that the module returns."""
    with with_graph(), as_in_training(module):
        parts = list(leaves(call()))
    with Draws(0), evaluating(module):
        call()
    used = set[Tensor]().union(*(weights_behind(x) for x in parts if isinstance(x, Tensor)))
    if unused := [name for name, x in module.named_parameters() if x.requires_grad and x not in used]:
        warnings.warn(
            f"Nothing that your {keyword} returns comes from {', '.join(unused[:4])}{', ...' * (len(unused) > 4)}, so "
            f"that will not learn. {_FREEZE}",
            stacklevel=1,
        )


@contextmanager
def with_graph() -> Iterator[None]:
    """Gradients on, whatever the caller had, and always the same random draws."""
    with Draws(0), torch.inference_mode(False), torch.enable_grad():
        yield


@contextmanager
def as_in_training(module: nn.Module) -> Iterator[None]:
    """Train mode, which leaves no trace in its buffers, or in the caller's random numbers."""
    modes = [(part, part.training) for part in module.modules()]
    buffers = [(x, x.clone()) for x in module.buffers() if not nn.parameter.is_lazy(x)]
    device = next((x.device for x in module.parameters() if not x.is_meta), torch.device("cpu"))
    set_training(module)
    try:
        with Draws(0).lent(device) if hides_draws(module) else nullcontext():
            yield
    finally:
        for part, training in modes:
            part.training = training
        for x, before in buffers:
            x.data.copy_(before)


@contextmanager
def no_blank_layers(module: nn.Module) -> Iterator[None]:
    """Weights that start at zero would hide whatever comes before them."""
    real = [p for p in module.parameters() if not (p.is_meta or nn.parameter.is_lazy(p)) and p.is_floating_point()]
    blank, generator = [p for p in real if not p.any()], torch.Generator().manual_seed(0)
    for weights in blank:
        weights.data.copy_(0.1 * torch.randn(weights.shape, generator=generator))
    try:
        yield
    finally:
        for weights in blank:
            weights.data.zero_()


def largest_input_of_a_layer(module: nn.Module, call: Callable[[], Any]) -> float:
    """The largest number that reaches any of a module's linear layers in one call."""
    found = [0.0]
    with ExitStack() as hooks, Draws(0), evaluating(module):
        for layer in module.modules():
            if type(layer) is nn.Linear:
                hooks.enter_context(
                    layer.register_forward_pre_hook(lambda _, xs: found.extend(float(x.abs().max()) for x in xs))
                )
        call()
    return max(found)


def are_probabilities(outputs: Tensor, of_bits: bool = False) -> bool:
    """Whether [N, K] comes from a softmax, perhaps kept away from 0, or else has rows that sum as such rows do.

    With `of_bits`, whether it comes from a sigmoid.
    """
    source = beneath(outputs, _GUARDS)
    if of_bits or source == "Softmax" or outputs.is_meta:
        return source == ("Sigmoid" if of_bits else "Softmax")
    sums, bounded = outputs.float().sum(1), ((outputs >= 0) & (outputs <= 1)).all()
    return bool(bounded and sums[0] > 0.5 and torch.allclose(sums, sums[0].round(), atol=1e-4))


def random_rows(numbers: Tensor, size: int, device: torch.device) -> Tensor:
    """For a `Trial` of a module that takes [N, size]."""
    return torch.rand(2 * _ROWS, size, generator=torch.Generator().manual_seed(0))[numbers].to(device) - 0.5


def refuse_sample(outputs: Tensor, actions: Actions) -> None:
    """For outputs that differ from call to call: noise that is added last, as by `gumbel_softmax`, makes a sample."""
    after_noise = ("Tanh", "Mul", "Clamp") if actions.dimensions else ("Softmax", "Div")
    if beneath(outputs, after_noise) in ("Add", "Normal", ""):
        raise UsageError(f"The module given as network= gives other outputs at each call. {RETURN_NO_SAMPLE}")


def refuse_unfit_outputs(outputs: Tensor, actions: Actions, squash: bool) -> None:
    """For outputs, with their graph, that are read as logits or as means."""
    nodes = list(islice(last_nodes(outputs), 2))
    is_normalized = bool(nodes) and name_of(nodes[0]) == "Sub" and actions.choices > 0  # by a `Categorical`
    last = "".join(map(name_of, nodes[is_normalized:][:1]))
    if last == "Cat" and actions.dimensions and _ends_in_a_deviation(nodes[0]):
        raise UsageError(
            "The module given as network= ends its one tensor with standard deviations, where their logarithms are "
            "read. Return (mean, std) as a tuple."
        )
    if squash and beneath(outputs, ("Mul", "Div", "Add", "Sub")) == "Tanh":
        cause = "a tanh, and sac applies one of its own, so actions could not reach their bounds"
    elif actions.dimensions and last in ("Sigmoid", "Relu", "Softmax", "Softplus"):
        cause = f"a {last.lower()}, and -1 to 1 spans an action's range, so it could reach only the upper half"
    elif actions.choices and last in ("Sigmoid", "Tanh", "Softmax"):
        cause = f"a {last.lower()}, and with logits so bounded the policy could never be sure of an action"
    else:
        return
    raise UsageError(f"The module given as network= ends in {cause}. Remove its last nonlinearity.")


def _ends_in_a_deviation(concatenation: Any) -> bool:
    node = concatenation.next_functions[-1][0]
    return node is not None and name_of(node) in ("Exp", "Softplus")
