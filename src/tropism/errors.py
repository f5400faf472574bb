"""The errors that Tropism raises on purpose. Each says what was wrong, where, and what to do."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType


class TropismError(Exception):
    """Something failed, and the message names the cause. The command line exits with status 1."""


class UsageError(TropismError, ValueError):
    """A wrong call, setting or input file, refused before any work. The command line exits with status 2."""


class RunError(TropismError, RuntimeError):
    """A failure while running: a broken environment, a lost worker, a diverging loss, a full disk."""


class FormatError(TropismError, ValueError):
    """A stored file that is cut, altered, foreign or too new."""


class MissingExtraError(UsageError, ImportError):
    """An optional dependency is not installed."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the extra that provides it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs {module}, which could not be imported ({error}). "
            f'Install the `{extra}` extra, tropism[{extra}]: in a clone, pip install ".[{extra}]".'
        ) from error


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or nothing when none is near."""
    nearest = get_close_matches(name, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
