"""Turning what went wrong in an environment, here or in a worker, into an error that names the cause."""

import traceback
from pathlib import Path
from typing import NamedTuple

from tropism.errors import RunError, TooManyItemsError, TropismError, UsageError, env_index_of, in_env

OLD_API = (
    "That is the old Gym API. In Gymnasium, reset(*, seed=None, options=None) returns (observation, info), and "
    "step(action) returns (observation, reward, terminated, truncated, info). Update the environment, or wrap it in "
    "shimmy's GymV21CompatibilityV0."
)
_OLD_API_SIGNS = ("(expected 5, got 4)", "unexpected keyword argument 'seed'", "unexpected keyword argument 'options'")
_PACKAGE = str(Path(__file__).parents[1])


def blame(error: Exception, where: str) -> TropismError:
    """The error to raise when an environment has raised `error`, or has returned something that does not fit."""
    if isinstance(error, UsageError):
        return _kind(error)(f"{where}: {error}")
    if isinstance(error, TypeError | ValueError) and any(sign in str(error) for sign in _OLD_API_SIGNS):
        return UsageError(f"{where}: {error}. {OLD_API}")
    return RunError(f"{where}: {type(error).__name__}: {error}")


def _kind(error: BaseException) -> type[TropismError]:
    """The class to raise in its place."""
    return next((kind for kind in (TooManyItemsError, UsageError) if isinstance(error, kind)), RunError)


def without_our_frames(frames: list[str]) -> list[str]:
    """The entries of a printed stack that lie outside Tropism."""
    return [frame for frame in frames if f'File "{_PACKAGE}' not in frame and 'File "<string>"' not in frame]


class Failure(NamedTuple):
    """A worker's exception as text, since the exception itself may not survive pickling."""

    kind: type[TropismError]
    message: str
    env_index: int | None  # of the environment that caused it, where that is known

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if isinstance(error, TropismError):
            message = str(error)
            frames = without_our_frames(traceback.format_tb((error.__cause__ or error).__traceback__))
        else:
            message, frames = f"{type(error).__name__}: {error}", traceback.format_tb(error.__traceback__)
        stack = "\nIts traceback, most recent call last:\n" + "".join(frames).rstrip() if frames else ""
        return cls(_kind(error), message + stack, env_index_of(error))

    def error(self, worker: str) -> TropismError:
        return in_env(self.kind(f"{worker} failed. {self.message}"), self.env_index)
