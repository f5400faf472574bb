"""The errors that Tropism raises on purpose. Each says what was wrong, where, and what to do."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType
from typing import Any, TypeVar

E = TypeVar("E", bound="TropismError")


class TropismError(Exception):
    """Something failed, and the message names the cause. The command line exits with status 1."""

    _env_index: int | None = None


def in_env(error: E, env_index: int | None) -> E:
    """The same error, marked with the index of the environment that caused it."""
    error._env_index = None if env_index is None else int(env_index)
    return error


def env_index_of(error: BaseException) -> int | None:
    return error._env_index if isinstance(error, TropismError) else None


class UsageError(TropismError, ValueError):
    """A wrong call, setting or input file, refused before any work. The command line exits with status 2."""


class TooManyItemsError(UsageError):
    """A Sequence or a Graph does not fit in `max_items`. A run that meets one is saved, and can go on with more."""


class RunError(TropismError, RuntimeError):
    """A failure while running: a broken environment, a lost worker, a diverging loss, a full disk."""


class DivergenceError(RunError):
    """A gradient is NaN or infinite."""

    @classmethod
    def unless_finite(cls, norm: float) -> float:
        if not math.isfinite(norm):
            raise cls(
                "The loss diverged: its gradient is NaN or infinite. That step was not taken, and the last checkpoint "
                "is intact. Try a lower lr, or scale the rewards down."
            )
        return norm


class FormatError(TropismError, ValueError):
    """A stored file that is cut, altered, foreign or too new."""


class MissingExtraError(UsageError, ImportError):
    """An optional dependency is not installed."""


_AS_IT_WAS_READ = ContextVar("as_it_was_read", default=False)


def reads_as_before() -> bool:
    """Whether this is inside `as_it_was_read`, for a run from before format 3."""
    return _AS_IT_WAS_READ.get()


def refuse_ambiguous(message: str) -> None:
    """Refuse an input that can be read in two ways. Inside `as_it_was_read`, return, so that the first way is taken."""
    if not reads_as_before():
        raise UsageError(message)


@contextmanager
def as_it_was_read(is_old: bool) -> Iterator[None]:
    """Surrounds the reading of a run's files. A run from before format 3 must go on as it began, ambiguous or not."""
    token = _AS_IT_WAS_READ.set(is_old)
    try:
        yield
    finally:
        _AS_IT_WAS_READ.reset(token)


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


def imported(name: str, kind: str) -> Any:
    """What `module:attribute` names. `kind` says what that is meant to be, for messages."""
    module, _, path = name.partition(":")
    try:
        found: Any = import_module(module)
    except (ImportError, TypeError, ValueError) as error:
        raise UsageError(
            f"Could not import {module!r} for the {kind} {name!r}: {error}. "
            + ("Leave out the .py." if module.endswith(".py") else "Install it, or put its folder on PYTHONPATH.")
        ) from error
    except Exception as error:
        raise RunError(f"Importing {module!r} for the {kind} {name!r} raised {error!r}.") from error
    known = dir(found)
    for part in path.split("."):
        found = getattr(found, part, None)
    if found is None:
        raise UsageError(f"The module {module!r} has no {kind} {path!r}.{suggest(path, known)}")
    return found
