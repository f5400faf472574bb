"""`maximize`: any searcher on any function of a vector or of a module."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tropism.errors import RunError, UsageError, suggest
from tropism.search.ars import ARS
from tropism.search.cem import CEM
from tropism.search.checks import as_start, whole
from tropism.search.cma import CMA
from tropism.search.es import ES

Searcher = ES | ARS | CEM | CMA

_METHODS: dict[str, Callable[..., Searcher]] = {"es": ES, "ars": ARS, "cem": CEM, "cma": CMA}
_BATCH = 1 << 24  # the most numbers handed to a batched function at once


class Best(NamedTuple):
    """The best point that was evaluated."""

    x: Any  # a vector, or a module if the search started from one
    value: float
    evaluations: int  # how many the search spent


def maximize(
    f: Callable[[Any], Any],
    x0: Any,
    method: str = "cem",
    *,
    evaluations: int = 10_000,
    seed: int = 0,
    bounds: tuple[ArrayLike | None, ArrayLike | None] | None = None,
    batched: bool = False,
    **settings: Any,
) -> Best:
    """Search for the highest `f(x)`, from `x0`, with at most `evaluations` points.

    Args:
        f: Gives a point's score. If `batched`, it takes several points, [K, n], and gives K scores.
        x0: A vector, or an `nn.Module`. Then `f` scores a copy of it, in eval mode, whose trainable parameters are
            searched. Either way `x0` is left as it is.
        method: `es`, `ars`, `cem` or `cma`.
        bounds: (low, high), each a number, a vector or None. `f` sees no point outside them. Unless `sigma` is given,
            a coordinate with both bounds is searched at the scale of its range.
        settings: Keywords of the method's class, such as `population` and `sigma`.
    """
    if not callable(f):
        raise UsageError(f"f should be a function that scores a point, not {f!r}.")
    module = _FlatModule(x0) if hasattr(x0, "named_parameters") else None
    if module and batched:
        raise UsageError("A function of a module scores one module at a time: leave out `batched`.")
    if module and "noise_rank" in settings:
        settings.setdefault("shapes", [tuple(parameter.shape) for parameter in module.parameters])
    start = module.start if module else as_start(x0)
    box = _Box(bounds, start, rescale="sigma" not in settings)
    searcher = _make_searcher(method, start / box.unit, seed, settings)
    # The start and the final mean take an evaluation each.
    generations = (whole("evaluations", evaluations, searcher.population + 2) - 2) // searcher.population
    as_argument = module.load if module else np.ndarray.copy  # `f` may write to its argument
    objective = _Objective(f, as_argument, start, batched)

    with module.torch.no_grad() if module else nullcontext():
        objective.score(start[None], lambda _: "x0")
        for generation in range(generations):
            searcher.tell(np.concatenate(list(_scores(searcher, box, objective))), 1 - generation / generations)
        objective.score(box.fold(searcher.mean[None]), lambda _: "the final mean")
    return Best(as_argument(objective.best), objective.value, objective.evaluations)


def _make_searcher(method: str, start: np.ndarray, seed: int, settings: dict[str, Any]) -> Searcher:
    if method not in _METHODS:
        hint = suggest(str(method), _METHODS)
        raise UsageError(f"Unknown method {method!r}: choose from {', '.join(_METHODS)}.{hint}")
    known = [name for name in inspect.signature(_METHODS[method]).parameters if name not in ("x0", "seed")]
    for name in settings:
        if name not in known:
            hint = suggest(name, [*known, "evaluations", "bounds", "batched", "seed"])
            raise UsageError(f"{method} has no setting {name!r}: it takes {', '.join(known)}.{hint}")
    return _METHODS[method](start, seed=seed, **settings)


def _scores(searcher: Searcher, box: "_Box", objective: "_Objective") -> Iterator[np.ndarray]:
    members, chunk = searcher.ask(), max(1, _BATCH // len(searcher.mean))
    for start in range(0, len(members), chunk):
        yield objective.score(
            box.fold(members[start : start + chunk]),
            lambda row, start=start: f"member {start + row} of generation {searcher.generation}",
        )


class _FlatModule:
    """A working copy of a module, whose parameters are set from a vector. PyTorch loads only if one is searched."""

    def __init__(self, module: Any) -> None:
        import torch

        self.torch = torch
        self.module = copy.deepcopy(module).eval()
        self.parameters = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        if not self.parameters:
            raise UsageError("The module has no trainable parameters to search.")
        flat = torch.cat([parameter.detach().cpu().flatten() for parameter in self.parameters])
        self.start = as_start(flat if flat.dtype == torch.float64 else flat.float())

    def load(self, x: np.ndarray) -> Any:
        pieces = self.torch.from_numpy(x).split([parameter.numel() for parameter in self.parameters])
        for parameter, piece in zip(self.parameters, pieces):
            parameter.detach().copy_(piece.view(parameter.shape))
        return self.module


class _Box:
    """Reflects the searcher's unbounded points into the bounds. Clipping would leave a plateau to get lost on."""

    def __init__(self, bounds: Any, start: np.ndarray, rescale: bool) -> None:
        try:
            low, high = (None, None) if bounds is None else bounds
            self.low = np.broadcast_to(np.asarray(-np.inf if low is None else low, start.dtype), start.shape)
            self.high = np.broadcast_to(np.asarray(np.inf if high is None else high, start.dtype), start.shape)
        except (TypeError, ValueError) as error:
            raise UsageError(f"bounds should be (low, high), each a number, {len(start)} numbers or None.") from error
        if not (self.low < self.high).all():
            raise UsageError("bounds should be (low, high), with every low below its high.")
        if ((start < self.low) | (start > self.high)).any():
            raise UsageError("x0 lies outside the bounds (low, high).")
        self.open = bounds is None
        self.closed = np.isfinite(self.low) & np.isfinite(self.high)
        self.unit = np.where(self.closed & rescale, (self.high - self.low) / 4, 1)

    def fold(self, points: np.ndarray) -> np.ndarray:
        if self.open:
            return points
        x = points * self.unit
        low, high = self.low[self.closed], self.high[self.closed]
        x[:, self.closed] = low + (x[:, self.closed] - low) % (2 * (high - low))
        x = np.where(x > self.high, 2 * self.high - x, np.where(x < self.low, 2 * self.low - x, x))
        return np.clip(x, self.low, self.high)  # against rounding


class _Objective:
    """Calls the user's function, names the point where it fails, and remembers the best one."""

    def __init__(self, f: Callable, as_argument: Callable, start: np.ndarray, batched: bool) -> None:
        self.f, self.as_argument, self.batched = f, as_argument, batched
        self.best, self.value, self.evaluations = start, -np.inf, 0

    def score(self, points: np.ndarray, name: Callable[..., str]) -> np.ndarray:
        if self.batched:
            values = self._call(points, len(points), f"the batch that starts with {name(0)}")
        else:
            values = np.concatenate([self._call(point, 1, name(row)) for row, point in enumerate(points)])
        if not np.isfinite(values).all():
            row = int(np.argmin(np.isfinite(values)))
            raise RunError(
                f"f gave {values[row]} for {name(row)}, at {np.array2string(points[row], threshold=12)}. "
                "Give a point that fails a low, finite score, or keep it out with `bounds`."
            )
        if values.max() > self.value:
            self.best, self.value = points[values.argmax()].copy(), float(values.max())
        self.evaluations += len(points)
        return values

    def _call(self, x: np.ndarray, count: int, name: str) -> np.ndarray:
        try:
            result = self.f(self.as_argument(x))
        except Exception as error:
            raise RunError(f"f raised {error!r} for {name}.") from error
        values = np.ravel(result.tolist() if hasattr(result, "detach") else result)
        if len(values) != count or values.dtype.kind not in "biuf":
            wanted = f"one number for each of the {count} points" if self.batched else "one number"
            raise UsageError(f"f should give {wanted}, but for {name} it gave {result!r:.200}.")
        return values.astype(np.float64)
