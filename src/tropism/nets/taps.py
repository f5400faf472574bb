"""Reading and editing what a user's submodules give, by their names."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from tropism.errors import UsageError, suggest
from tropism.nets.cores import Probe
from tropism.nets.network import PolicyNetwork


def submodules(policy: PolicyNetwork, taken: Collection[str] = ()) -> dict[str, nn.Module]:
    """Each by its own name. That has "encoder." or "network." before it if both have it, or if it is `taken`."""
    found = [
        (keyword, name, part)
        for keyword, module in policy.given_modules().items()
        for name, part in getattr(module, "_orig_mod", module).named_modules()
        if name
    ]
    names = [name for _, name, _ in found]
    return {f"{key}.{name}" if name in taken or names.count(name) > 1 else name: part for key, name, part in found}


def choose(names: Collection[str], known: Mapping[str, nn.Module], setting: str) -> dict[str, nn.Module]:
    for name in names:
        if name not in known:
            listed = f"They are {', '.join(known)}." if known else "This policy has no modules of your own."
            raise UsageError(f"{setting} names {name!r}, which is no submodule.{suggest(str(name), known)} {listed}")
    return {name: known[name] for name in names}


@contextmanager
def tapped(modules: Mapping[str, nn.Module], probe: Probe) -> Iterator[None]:
    """`probe` gets each one's output, or the first tensor of a tuple, and what it returns takes that one's place."""

    def hook(name: str, module: nn.Module, inputs: Any, output: Any) -> Any:
        if type(output) is tuple and output and isinstance(output[0], Tensor):
            return probe(name, output[0]), *output[1:]
        return probe(name, output) if isinstance(output, Tensor) else None

    with ExitStack() as hooks:
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_hook(partial(hook, name)))
        yield
