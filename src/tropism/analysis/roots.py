"""Batched root finding for F(h) - h: many cheap descent steps, then a few Newton steps. Everything is float64."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

Step = Callable[[Tensor, Tensor], Tensor]  # inputs [N, I] and states [N, H] -> states [N, H], each row on its own

_MEMORY = 6  # curvature pairs that L-BFGS keeps
_STRIDE = 0.1  # the longest move along any axis, as a share of the starts' spread
_NEWTON_STEPS = 60
_NEAR = 1e-4  # a residual under which a point is always worth Newton's method
_LONG_SHOTS = 2**31  # divided by H^3, the cost of a Newton step: how many points above that also get it
_JACOBIAN_ENTRIES = 2**21  # in memory at once


def jacobians(function: Callable[[Tensor], Tensor], points: Tensor) -> Tensor:
    """d function / d point for each row, [N, K, H]. Rows are independent, so it takes K backward passes in all."""
    points = points.detach().requires_grad_()
    outputs = function(points)
    rows = [_gradient(column.sum(), points) for column in outputs.unbind(1)]
    return torch.stack(rows, dim=1)


def _gradient(total: Tensor, points: Tensor) -> Tensor:
    if not total.requires_grad:
        return torch.zeros_like(points)
    return torch.autograd.grad(total, points, retain_graph=True, materialize_grads=True)[0].detach()


def residuals(step: Step, inputs: Tensor, states: Tensor) -> Tensor:
    """|F(h) - h| for each row; infinite where the map is not defined."""
    with torch.no_grad():
        return (step(inputs, states) - states).norm(dim=1).nan_to_num(torch.inf, torch.inf)


def descend(step: Step, inputs: Tensor, starts: Tensor, iterations: int, goal: float) -> Tensor:
    """Minimise |F(h) - h|^2 from each start by an L-BFGS of its own, until the residual is under `goal` or stalls.

    Moves are short, so that a start stays in its basin, and small basins such as an unstable point's are found.
    """

    def measure(inputs: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        states = states.detach().requires_grad_()
        energy = 0.5 * (step(inputs, states) - states).square().sum(1)
        return energy.detach(), _gradient(energy.sum(), states)

    ends, rows, states = starts.clone(), torch.arange(len(starts)), starts
    energy, slope = measure(inputs, states)
    stride = _STRIDE * max(float(starts.std(0, correction=0).max()), 1.0)
    boldness, scale = torch.ones_like(energy), torch.ones_like(energy)
    pairs: list[tuple[Tensor, Tensor, Tensor]] = []
    for _ in range(iterations):
        move = -_inverse_hessian_times(slope, pairs, scale)
        move *= (boldness * (stride / move.abs().amax(1)).clamp(max=1))[:, None]
        new_energy, new_slope = measure(inputs, states + move)
        better = (new_energy < energy) & new_slope.isfinite().all(1)
        change = (new_slope - slope).nan_to_num_(0, 0, 0)
        curvature = _dot(move, change)
        convex = better & (curvature > 1e-100)
        pairs = [*pairs[1 - _MEMORY :], (move, change, torch.where(convex, 1 / curvature, 0))]
        scale = torch.where(convex, curvature / _dot(change, change), torch.where(better, 2 * scale, scale))
        boldness = torch.where(better, (4 * boldness).clamp(max=1), boldness / 4)
        states, energy = torch.where(better[:, None], states + move, states), torch.where(better, new_energy, energy)
        slope = torch.where(better[:, None], new_slope, slope)

        going = (2 * energy > goal**2) & (boldness > 1e-6)
        if not going.any():
            break
        if going.sum() < 0.8 * len(going):
            ends[rows] = states
            rows, inputs, states, energy, slope, boldness, scale = (
                tensor[going] for tensor in (rows, inputs, states, energy, slope, boldness, scale)
            )
            pairs = [(s[going], y[going], rho[going]) for s, y, rho in pairs]
    ends[rows] = states
    return ends


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return torch.bmm(a[:, None], b[:, :, None]).view(-1)


def _inverse_hessian_times(slope: Tensor, pairs: list[tuple[Tensor, Tensor, Tensor]], scale: Tensor) -> Tensor:
    """The two-loop recursion (Nocedal 1980), a row at a time. A pair whose rho is 0 has no effect."""
    q, alphas = slope.clone(), []
    for s, y, rho in reversed(pairs):
        alphas.append(rho * _dot(s, q))
        q.addcmul_(y, alphas[-1][:, None], value=-1)
    q *= scale[:, None]
    for (s, y, rho), alpha in zip(pairs, reversed(alphas)):
        q.addcmul_(s, (alpha - rho * _dot(y, q))[:, None])
    return q


def newton_moves(step: Step, inputs: Tensor, states: Tensor) -> Tensor:
    """Newton's step towards F(h) = h from each row.

    It is damped by the squared residual, capped (Levenberg-Marquardt), which keeps convergence quadratic and
    lets it settle on a line attractor, where the plain step is singular.
    """
    moves, size = [], states.shape[1]
    rows = max(1, _JACOBIAN_ENTRIES // size**2)
    for held, chunk in zip(inputs.split(rows), states.split(rows)):
        slope = jacobians(partial(step, held), chunk) - torch.eye(size, dtype=states.dtype)
        with torch.no_grad():
            error = (step(held, chunk) - chunk)[:, :, None]
        normal = slope.mT @ slope
        normal.diagonal(dim1=1, dim2=2).mul_(1 + 1e-13).add_(error.square().sum(1).clamp(1e-300, _NEAR**2))
        moves.append(-torch.cholesky_solve(slope.mT @ error, torch.linalg.cholesky_ex(normal).L)[:, :, 0])
    return torch.cat(moves)


def polish(step: Step, inputs: Tensor, states: Tensor, goal: float) -> Tensor:
    """Newton steps from the most promising rows, while they bring the residual down quickly and it is above `goal`."""
    states, errors = states.clone(), residuals(step, inputs, states)
    rows = errors.argsort(stable=True)[: int((errors < _NEAR).sum()) + max(16, _LONG_SHOTS // states.shape[1] ** 3)]
    rows = rows[(errors[rows] > goal) & errors[rows].isfinite()]
    for _ in range(_NEWTON_STEPS):
        if not len(rows):
            break
        held, origins, before = inputs[rows], states[rows], errors[rows]
        moves = newton_moves(step, held, origins)
        for fraction in (1, 1 / 2, 1 / 4, 1 / 8):
            trial = origins + fraction * moves
            after = residuals(step, held, trial)
            better = after < errors[rows]
            states[rows[better]], errors[rows[better]] = trial[better], after[better]
        rows = rows[(errors[rows] > goal) & (errors[rows] < 0.8 * before)]
    return states


def distinct(step: Step, inputs: Tensor, states: Tensor, radius: float) -> Tensor:
    """The index of the best row in each cluster of rows that share an input and lie within `radius`, best first."""
    kinds = inputs.unique(dim=0, return_inverse=True)[1] if inputs.shape[1] else torch.zeros(len(states))
    kept, left = [], residuals(step, inputs, states).argsort(stable=True)
    while len(left):
        best, left = left[0], left[1:]
        kept.append(int(best))
        left = left[((states[left] - states[best]).norm(dim=1) > radius) | (kinds[left] != kinds[best])]
    return torch.tensor(kept, dtype=torch.long)
