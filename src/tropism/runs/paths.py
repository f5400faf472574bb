"""Finding the files that a run's settings name, from another folder or after the run has moved with them.

Settings are stored as they were typed. Beside them goes a note of which ones were relative paths, and to what.
"""

import filecmp
import os
import tempfile
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from tropism.envs.task import Task
from tropism.errors import FormatError
from tropism.settings import Settings
from tropism.settings.locations import split_variable

KEY = "relative_paths"
"""The note's name in `config.yaml`, and in a policy's notes."""
HOLDERS = ("env_args", "init_from", "fit_rates", "demonstrations")
"""The settings that can hold a path."""


class RelativePaths(BaseModel, frozen=True, defer_build=True):
    named: dict[str, list[str]]  # by where they stand, such as "fit_rates" or "env_args.xml"
    start: str  # the folder that the run was started in
    start_from_run: str | None = None  # the same, seen from the run's folder

    @classmethod
    def note(cls, env: Any, settings: Settings, folder: Path | None) -> "RelativePaths | None":
        """The paths of a run that starts here and now, if it has any."""
        named: dict[str, list[str]] = {}

        def collect(where: str, text: str) -> str:
            path = split_variable(text)[0]
            if not Path(path).is_absolute() and os.path.exists(path):  # noqa: PTH110 (never raises)
                spelt_as_one = Path(path).suffix[1:2].isalpha() or "/" in path or os.sep in path
                if where in HOLDERS or spelt_as_one or _is_opened(env, settings, where, text):
                    named.setdefault(where, []).append(text)
            return text

        _map_texts(dict(settings), collect)
        if not named:
            return None
        from_run = None
        with suppress(ValueError):  # on Windows, no path leads from one drive to another
            from_run = Path(os.path.relpath(Path.cwd(), folder)).as_posix() if folder else None
        return cls(named=named, start=str(Path.cwd()), start_from_run=from_run)

    @classmethod
    def read(cls, stored: Any, file: Path) -> "RelativePaths | None":
        try:
            return None if stored is None else cls.model_validate(stored)
        except ValidationError:
            raise FormatError(f"{file} has a {KEY} that Tropism did not write. Take it out.") from None

    def find(self, values: Mapping[str, Any], folder: Path | None) -> dict[str, Any]:
        """Settings whose paths hold from the current folder. `folder` is where the run is now."""
        starts = [(folder / self.start_from_run).resolve()] if folder and self.start_from_run else []
        starts.append(Path(self.start))

        def locate(where: str, text: str) -> str:
            if text not in self.named.get(where, ()):
                return text
            whole = any(os.path.exists(start / text) for start in starts)  # noqa: PTH110
            path = text if whole else split_variable(text)[0]
            found = [start / path for start in starts if os.path.exists(start / path)]  # noqa: PTH110
            if len(found) > 1 and all(map(Path.is_file, found)) and not filecmp.cmp(found[0], found[1], False):
                warnings.warn(
                    f"{where} is read from {found[0]}, since the run has moved, and that differs from {found[1]}, "
                    "where it was in training. If that is the wrong one, copy the other over it.",
                    stacklevel=1,
                )
            return text if not found or found[0].resolve() == Path(path).resolve() else f"{found[0]}{text[len(path) :]}"

        return _map_texts(values, locate)


def _map_texts(values: Mapping[str, Any], change: Callable[[str, str], str]) -> dict[str, Any]:
    """Settings with `change(where, text)` in place of every text that might be a path, however deep it lies."""

    def walk(where: str, node: Any) -> Any:
        if type(node) is dict:
            return {key: walk(f"{where}.{key}", item) for key, item in node.items()}
        if type(node) in (list, tuple):
            return type(node)(walk(where, item) for item in node)
        return change(where, node) if isinstance(node, str) else node

    return {name: walk(name, value) if name in HOLDERS else value for name, value in values.items()}


def _is_opened(env: Any, settings: Settings, where: str, word: str) -> bool:
    """Whether a bare word such as `train` means the folder of that name, which only the environment knows.

    It does if the environment can be made with that folder's full path, and cannot with a path to nothing.
    """

    def works_with(path: Path) -> bool:
        values = _map_texts(dict(settings), lambda at, text: str(path) if (at, text) == (where, word) else text)
        try:
            Task(env, settings.model_copy(update=values), has_warned=True)
        except Exception:
            return False
        return True

    with tempfile.TemporaryDirectory() as empty:
        return not works_with(Path(empty, "nothing")) and works_with(Path.cwd() / word)
