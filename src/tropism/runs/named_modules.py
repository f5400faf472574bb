"""Makes the modules that settings name as `module:function`."""

import inspect
import sys
from pathlib import Path

from gymnasium import Space
from torch import nn

from tropism.errors import UsageError, imported
from tropism.policy import Policy, load_policy
from tropism.randomness import Draws, learning_thread
from tropism.runs import saved
from tropism.runs.layout import CONFIG
from tropism.seeding import derive


def make_module(keyword: str, name: str, spaces: tuple[Space, Space], seed: int) -> nn.Module:
    """The function gets as many of the two spaces as it needs arguments. What it draws follows from the seed."""
    if ":" not in name:
        raise UsageError(f"{keyword} names a function that makes your module, as module:function, and not as {name!r}.")
    _refuse_pythons_own(keyword, name, name.partition(":")[0])
    function = imported(name, keyword)
    if isinstance(function, nn.Module) or not callable(function):
        raise UsageError(f"{keyword}={name} must be a function or a class that makes a new module each time.")
    _refuse_pythons_own(keyword, name, getattr(function, "__module__", None) or "builtins")
    try:
        parameters = inspect.signature(function).parameters.values() if not inspect.isbuiltin(function) else ()
        needed = [each for each in parameters if each.default is each.empty and each.kind < each.VAR_POSITIONAL]
        with learning_thread(Draws(derive(seed, keyword))):
            module = function(*spaces[: len(needed)])
    except Exception as error:
        raise UsageError(
            f"{keyword}={name} raised {error!r}. It is called with no arguments, or if it needs some, with the "
            "observation space and the action space."
        ) from error
    if not isinstance(module, nn.Module):
        raise UsageError(f"{keyword}={name} must return a torch.nn.Module, and not a {type(module).__name__}.")
    return module


def _refuse_pythons_own(keyword: str, name: str, module: str) -> None:
    """A stored run could otherwise have any such function called."""
    if module.partition(".")[0] in sys.stdlib_module_names - {"__main__"}:
        raise UsageError(
            f"{keyword}={name} is part of Python itself, and makes no module. Name a function of your own."
        )


def open_policy(
    file: Path,
    encoder: nn.Module | str | None = None,
    network: nn.Module | str | None = None,
    may_import: bool = True,
    max_items: int | None = None,
) -> Policy:
    """A policy's file. A module that it names is made again, unless it is given or its code came with the run."""
    folder = file.parent.parent if (file.parent.parent / CONFIG).is_file() else file.parent  # of a snapshot, the run's
    given = {"encoder": encoder, "network": network}

    def make(keyword: str, stored_name: str | None, spaces: tuple[Space, Space]) -> nn.Module | None:
        if isinstance(name := given[keyword], str):
            return make_module(keyword, name, spaces, seed=0)
        if not isinstance(stored_name, str):
            return None
        saved.refuse_code_from(folder, stored_name)
        if not may_import and stored_name.partition(":")[0] not in sys.modules:
            raise UsageError(
                f"{file} names {stored_name} as its {keyword}, and tropism.load imports nothing that a file names. "
                f"To allow it, give {keyword}={stored_name!r}."
            )
        return make_module(keyword, stored_name, spaces, seed=0)

    encoder, network = (None if isinstance(module, str) else module for module in (encoder, network))
    return load_policy(file, encoder, network, make, max_items or saved.latest_max_items(file))
