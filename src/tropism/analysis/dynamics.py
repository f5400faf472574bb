"""Fixed points of a recurrent network, and its linear dynamics about each (Sussillo and Barak 2013)."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tropism.analysis import roots
from tropism.errors import UsageError
from tropism.nets.encoder import evaluating
from tropism.policy import Inputs, Policy

_HANDOVER = 1e-7  # the residual at which descent has told the points apart, and Newton's method takes over
_MARGIN = 1e-7  # an eigenvalue this close to the unit circle is not counted as inside it


@dataclass(frozen=True, eq=False)
class FixedPoints:
    """N fixed points of a state of size H, stable ones first. Slow points are kept apart from them."""

    states: np.ndarray
    """[N, H]."""
    residuals: np.ndarray
    """|F(h) - h|, [N]."""
    jacobians: np.ndarray
    """dF/dh, [N, H, H]."""
    input_jacobians: np.ndarray | None
    """dF/dx, [N, H, I], where an input was held."""
    eigenvalues: np.ndarray
    """Of each Jacobian, largest modulus first, complex [N, H]."""
    stable: np.ndarray
    """Whether every eigenvalue is inside the unit circle, bool [N]."""
    slow_states: np.ndarray
    """Where a search ended with the state moving slowly, but not at rest, slowest first, [M, H]."""
    slow_residuals: np.ndarray
    """[M]."""
    origins: np.ndarray
    """The row of `starts` that led to each fixed point, and so whose input it was found under, [N]."""
    slow_origins: np.ndarray
    """[M]."""

    def __len__(self) -> int:
        return len(self.states)

    def __repr__(self) -> str:
        return f"FixedPoints({len(self)} fixed, {self.stable.sum()} of them stable; {len(self.slow_states)} slow)"


def fixed_points(
    step: Callable[..., Any],
    starts: Any,
    inputs: Any = None,
    *,
    obs: Any = None,
    tolerance: float = 1e-9,
    slow: float = 1e-2,
    distinct: float = 1e-3,
    iterations: int = 500,
) -> FixedPoints:
    """Search from each of `starts` [N, H] for states that `step` leaves where they are.

    `step` is a PyTorch function or module: `step(states)`, or `step(inputs, states)` with `inputs` held.
    They are one input [I] for all, or one for each start [N, I], which gives the fixed points along a movement.
    It must take any number of rows. It runs in float64 whatever its weights are, and is left as it was.
    Or it is a recurrent policy, with `starts` from a recording's `states`, and either `inputs` from its `inputs` or
    an observation `obs`, which is taken as at an episode's start, with no previous action.

    A point is fixed if its residual is under `tolerance`, and slow if it is only under `slow`. Points closer than
    `distinct` under one input count as one. `iterations` bounds the descent that comes before Newton's method.
    """
    if not (tolerance > 0 and slow >= 0 and distinct > 0 and iterations >= 0):
        raise UsageError("`tolerance` and `distinct` must be positive, and `slow` and `iterations` not negative.")
    with torch.inference_mode(False), torch.enable_grad():
        states, origins = _matrix(starts, "starts")
        if isinstance(step, Policy):
            step, inputs = _core_and_input(step, states, inputs, obs)
        elif obs is not None:
            raise UsageError("`obs` is for a policy. For a function, give the input to hold as `inputs`.")
        held = _input_for_each(inputs, origins)
        function = _in_float64(step)

        def advance(held: Tensor, states: Tensor) -> Tensor:
            return function(states) if inputs is None else function(held, states)

        _check(lambda rows: advance(held[:1].expand(len(rows), -1), rows), states)
        states = roots.descend(advance, held, states, iterations, _HANDOVER)
        kept = roots.distinct(advance, held, states, distinct)
        held, origins = held[kept], origins[kept]
        states = roots.polish(advance, held, states[kept], tolerance / 1000)
        kept = roots.distinct(advance, held, states, distinct)
        held, origins, states = held[kept], origins[kept], states[kept]
        errors = roots.residuals(advance, held, states)
        fixed = errors <= tolerance
        if fixed.any():  # a residual can also fade away along a slope with no root, and Newton's step then stays long
            fixed[fixed.clone()] = roots.newton_moves(advance, held[fixed], states[fixed]).norm(dim=1) <= distinct
        lingering = ~fixed & (errors <= max(slow, tolerance))

        points, held, size = states[fixed], held[fixed], states.shape[1]
        jacobians = np.empty((0, size, size))
        input_jacobians = None if inputs is None else np.empty((0, size, held.shape[1]))
        if len(points):
            jacobians = roots.jacobians(lambda h: advance(held, h), points).numpy()
        if len(points) and inputs is not None:
            input_jacobians = roots.jacobians(lambda x: advance(x, points), held).numpy()

    eigenvalues = np.linalg.eigvals(jacobians).astype(np.complex128)
    eigenvalues = np.take_along_axis(eigenvalues, np.argsort(-np.abs(eigenvalues), axis=1, kind="stable"), axis=1)
    order = np.argsort(np.abs(eigenvalues[:, 0]), kind="stable")
    return FixedPoints(
        states=points.numpy()[order],
        residuals=errors[fixed].numpy()[order],
        jacobians=jacobians[order],
        input_jacobians=None if input_jacobians is None else input_jacobians[order],
        eigenvalues=eigenvalues[order],
        stable=np.abs(eigenvalues[order, 0]) < 1 - _MARGIN,
        slow_states=states[lingering].numpy(),
        slow_residuals=errors[lingering].numpy(),
        origins=origins[fixed].numpy()[order],
        slow_origins=origins[lingering].numpy(),
    )


def _input_for_each(inputs: Any, origins: Tensor) -> Tensor:
    """[N, I], for the starts that were given in rows `origins`. With no inputs, I is 0."""
    if inputs is None:
        return torch.zeros(len(origins), 0, dtype=torch.float64)
    held, rows = _matrix(inputs, "inputs")
    if len(held) > 1 and not torch.equal(rows, origins):
        raise UsageError(
            f"`inputs` has {len(held)} rows, which do not pair up with the {len(origins)} of `starts`. "
            "Give one input for all, or one for each start."
        )
    return held.expand(len(origins), -1).contiguous()


def _core_and_input(policy: Policy, starts: Tensor, inputs: Any, obs: Any) -> tuple[Callable[..., Tensor], Any]:
    memory = policy.memory
    if not policy.recurrent:
        raise UsageError("This policy has no state, so it has no fixed points. Train with core='rnn', 'gru' or 'lstm'.")
    if (inputs is None) == (obs is None):
        raise UsageError("Say what to hold: either `inputs`, such as recording.inputs[0, 10], or an observation `obs`.")
    if obs is not None:
        leaves = {path: leaf[None, None] for path, leaf in policy.observer.observations.flatten(obs).items()}
        first = Inputs(leaves, [[True]], torch.zeros(1, 1, policy.actions.size), [[0.0]]).tensors(policy.device)
        with evaluating(policy):
            inputs = policy.memory.drive(policy.encode(first), first)
    given, wanted = (starts.shape[1], _matrix(inputs, "inputs")[0].shape[1]), (memory.state_size, memory.inputs)
    if given != wanted:
        raise UsageError(
            f"The core has a state of {wanted[0]} and an input of {wanted[1]}, as in a recording's `states` and "
            f"`inputs`, but was given starts of {given[0]} and an input of {given[1]}."
        )
    return copy.deepcopy(memory).to("cpu", torch.float64).eval().requires_grad_(False).step, inputs


def _matrix(values: Any, name: str) -> tuple[Tensor, Tensor]:
    """A float64 copy with one vector to a row, less the rows of NaN that pad a recording, and the rows' indices."""
    array = values.detach().cpu().double().numpy() if isinstance(values, Tensor) else np.asarray(values, np.float64)
    if not array.size or not array.ndim:
        raise UsageError(f"`{name}` must hold at least one vector, but has shape {array.shape}.")
    rows = array.reshape(-1, array.shape[-1])
    kept = np.flatnonzero(~np.isnan(rows).all(axis=1))
    rows = rows[kept]
    if not len(rows) or not np.isfinite(rows).all():
        raise UsageError(f"`{name}` holds NaN or infinite values.")
    return torch.tensor(rows), torch.tensor(kept)


def _widen(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_widen, value))
    if isinstance(value, Tensor) and value.is_floating_point():
        return value.to("cpu", torch.float64)
    return value


class _Float64(TorchFunctionMode):
    """Widens every operation's tensors, so that a closure over float32 weights needs no rewriting."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.float:
            return _widen(args[0])
        return _widen(func(*_widen(args), **{name: _widen(value) for name, value in (kwargs or {}).items()}))


def _in_float64(step: Callable[..., Any]) -> Callable[..., Tensor]:
    if isinstance(step, nn.Module):
        step = copy.deepcopy(step).to("cpu", torch.float64).eval().requires_grad_(False)

    def widened(*tensors: Tensor) -> Tensor:
        with _Float64():
            return step(*(tensor.clone() for tensor in tensors))  # copies, in case it works in place

    return widened


def _check(advance: Callable[[Tensor], Tensor], starts: Tensor) -> None:
    """Try the step on a few rows, so that a wrong one is refused by name and not from inside the search."""
    rows = starts[:2].repeat(2, 1)[:3].requires_grad_()
    try:
        first, again = advance(rows), advance(rows)
    except (RuntimeError, TypeError, ValueError) as error:
        raise UsageError(
            f"`step` failed on states of shape {tuple(rows.shape)}: {error}\nIt must be written in PyTorch, take any "
            "number of rows, and be step(states), or step(inputs, states) if `inputs` is given."
        ) from error
    if not isinstance(first, Tensor) or first.shape != rows.shape:
        got = f"shape {tuple(first.shape)}" if isinstance(first, Tensor) else f"a {type(first).__name__}"
        raise UsageError(
            f"`step` must give one tensor shaped like the states, {tuple(rows.shape)}, but gave {got}. "
            "For an LSTM, put h and c side by side."
        )
    if not torch.allclose(first, again, equal_nan=True):
        raise UsageError("`step` gives different results for the same states. Turn off its noise or dropout (.eval()).")
    if not first.requires_grad and not torch.equal(first, advance(rows + 1)):
        raise UsageError("`step` hides its gradient. Take any no_grad, detach or NumPy out of it.")
