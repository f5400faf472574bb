"""Printing that cannot fail a run."""

import os
from contextlib import suppress
from typing import Any, TextIO


class Forgiving:
    """A text stream that escapes what it cannot encode, and falls silent once its pipe or terminal has gone."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        try:
            self._attempt("write", text)
        except UnicodeEncodeError:
            self._attempt("write", text.encode(self.encoding, "backslashreplace").decode(self.encoding))
        return len(text)

    def flush(self) -> None:
        self._attempt("flush")

    def isatty(self) -> bool:
        return bool(self._attempt("isatty"))

    @property
    def encoding(self) -> str:
        return getattr(self._stream, "encoding", None) or "ascii"

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _attempt(self, method: str, *args: str) -> Any:
        if self._stream is None or getattr(self._stream, "closed", False):
            return None
        try:
            return getattr(self._stream, method)(*args)
        except OSError:
            # Python flushes the stream again as it exits, and would turn a second failure into status 120.
            with suppress(OSError), open(os.devnull, "w") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self._stream.fileno())
            return None
