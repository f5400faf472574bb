"""A perturbed weight matrix that is never built, so that a whole population shares one matrix product (EGGROLL)."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn.functional import linear


class LowRank(Tensor):
    """Stands for `centre + left^T @ right`. `linear` uses the factors, and anything else gets the matrix in full."""

    centre: Tensor  # [out, in]
    left: Tensor  # [rank, out]
    right: Tensor  # [rank, in]

    @staticmethod
    def of(centre: Tensor, left: Tensor, right: Tensor) -> "LowRank":
        weight = centre.as_subclass(LowRank)
        weight.centre, weight.left, weight.right = centre, left, right
        return weight

    @classmethod
    def __torch_function__(cls, function: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if function is linear and len(args) > 1 and isinstance(args[1], cls) and not kwargs:
            x, weight, bias = _in_full(args[0]), args[1], _in_full(args[2:])
            return linear(x, weight.centre, *bias) + (x @ weight.right.T) @ weight.left
        if function is Tensor.to and len(args) == 2 and isinstance(args[0], cls) and args[1] is args[0].centre.dtype:
            return args[0]
        return function(*_in_full(args), **{name: _in_full(value) for name, value in (kwargs or {}).items()})


def _in_full(value: Any) -> Any:
    if isinstance(value, LowRank):
        return value.centre + value.left.T @ value.right
    return type(value)(map(_in_full, value)) if type(value) in (list, tuple) else value
