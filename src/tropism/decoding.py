"""The one place where the bytes of a file that a person saved become text."""

import codecs
import json
from pathlib import Path
from typing import Any, TextIO


def decode(data: bytes) -> str:
    """Read UTF-8, -16 or -32, told apart by the rule that JSON and YAML share. Any other byte is Windows-1252's."""
    return data.decode(json.detect_encoding(data), "tropism.windows")


def open_text(path: Path) -> TextIO:
    """The same, a line at a time, with any kind of line end as a newline."""
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    return path.open(encoding=encoding, errors="tropism.windows")


def _as_windows(error: Any) -> tuple[str, int]:
    if error.encoding != "utf-8":
        return "\0", error.end  # which every reader refuses as not text
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("tropism.windows", _as_windows)
