"""What autograd's graph says of a tensor: which weights it comes from, and by which operations."""

from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor

RESHAPING = ("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Clone", "ToCopy", "Expand")
WITHOUT_SLOPE = ("Sign", "Sgn", "Round", "Floor", "Ceil", "Trunc")


def name_of(node: Any) -> str:
    return node.name().partition("Backward")[0]


def ancestors(x: Tensor, not_through: Collection[str] = ()) -> set[Any]:
    """The nodes that a tensor was computed by."""
    found, waiting = set[Any](), [x.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in found and name_of(node) not in not_through:
            found.add(node)
            waiting += [each for each, _ in node.next_functions]
    return found


def weights_behind(x: Tensor, not_through: Collection[str] = ()) -> set[Tensor]:
    """The tensors that would get a gradient from it."""
    if x.requires_grad and x.grad_fn is None:
        return {x}
    return {node.variable for node in ancestors(x, not_through) if hasattr(node, "variable")}


def last_nodes(x: Tensor) -> Iterator[Any]:
    """Its operations from the last backwards, each time by the first operand, without those that only reshape."""
    node: Any = x.grad_fn
    while node is not None:
        if not name_of(node).startswith(RESHAPING):
            yield node
        node = next((each for each, _ in node.next_functions if each is not None), None)


def last_operation(x: Tensor) -> str:
    """What autograd calls the operation that gave it its values, be that a module or a function."""
    return next(map(name_of, last_nodes(x)), "")


def beneath(x: Tensor, wrappers: Collection[str]) -> str:
    """The last operation before any `wrappers` that combine it with constants, as a clamp or a scaling does."""
    return next((name_of(node) for node in last_nodes(x) if name_of(node) not in wrappers or operands(node) > 1), "")


def operands(node: Any) -> int:
    """How many of its operands come from weights."""
    return sum(each is not None for each, _ in node.next_functions)
