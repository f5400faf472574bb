"""YAML as people write it, read as plain data within fixed limits.

PyYAML only parses. Values are built here, because its own rules (YAML 1.1) read `3e-4` as text and `010` as eight,
let a repeated key win in silence, and expand aliases without bound.
"""

import ast
import codecs
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from tropism.errors import UsageError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 16
MAX_VALUES = 20_000  # counting an alias as all that it stands for

_TOO_DEEP = f"values may nest at most {MAX_DEPTH} deep."
_WORDS = {"": None, "~": None, "null": None, "true": True, "yes": True, "on": True}
_WORDS |= {"false": False, "no": False, "off": False}
_NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?[\d_]*|\.\d[\d_]*)([eE][-+]?\d+)?|[-+]?\.(inf|nan)", re.ASCII | re.IGNORECASE)
_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


def scalar(text: str) -> Any:
    """What unquoted text stands for: None, a truth value, a number, a tuple as Python writes it, or itself."""
    if text == "None" or text.lower() in _WORDS:
        return _WORDS.get(text.lower())
    if _NUMBER.fullmatch(text):
        digits = re.sub(r"_|\.(?=[iInN])", "", text)
        for kind in (int, float):
            with suppress(ValueError):
                return kind(digits)
    if text.startswith("(") and text.count("(") + text.count("[") <= MAX_DEPTH:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if isinstance(value := ast.literal_eval(text), tuple):
                return value
    return text


class Document:
    """Parsed text: its `value`, and in `lines` the line of each top-level key."""

    def __init__(self, text: str, source: str) -> None:
        self.lines: dict[Any, int] = {}
        self.value: Any = None
        self._source, self._count = source, 0
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._events = yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        try:
            self._read()
        except yaml.MarkedYAMLError as error:
            raise self._malformed(error, text) from error
        except yaml.reader.ReaderError as error:
            line = text.encode()[: error.position].count(b"\n") + 1
            raise UsageError(f"{source}, line {line}: there is a control character. Is it a text file?") from error

    def _malformed(self, error: yaml.MarkedYAMLError, text: str) -> UsageError:
        marks = [mark.line for mark in (error.context_mark, error.problem_mark) if mark] or [0]
        if "nesting depth" in str(error.problem):  # the scanner reads ahead, and can meet its own limit first
            return UsageError(f"{self._source}, line {marks[-1] + 1}: {_TOO_DEEP}")
        line = "".join(text.split("\n")[marks[-1] :][:1])
        hint = " Indent with spaces, not tabs." if "\t" in line else f" It reads {line[:80]!r}." if line else ""
        cause = f"{error.problem}, {error.context} from line {marks[0] + 1}" if error.context else error.problem
        return UsageError(f"{self._source}, line {marks[-1] + 1}: this is not valid YAML ({cause}).{hint}")

    def _refuse(self, event: Any, cause: str) -> UsageError:
        return UsageError(f"{self._source}, line {event.start_mark.line + 1}: {cause}")

    def _read(self) -> None:
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                value = self._node(event, depth=0)
                if value is not None and self.value is not None:
                    raise self._refuse(event, "a second document starts here. Keep one, with no `---` inside it.")
                self.value = self.value if value is None else value

    def _node(self, event: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise self._refuse(event, _TOO_DEEP)
        before = self._count
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._refuse(event, f"the alias *{event.anchor} names no finished value above it.")
            value, size = self._anchors[event.anchor]
            self._count += size
            if depth + _depth(value) > MAX_DEPTH:
                raise self._refuse(event, _TOO_DEEP)
        else:
            self._count += 1
            value = self._build(event, depth)
            if event.anchor:
                self._anchors[event.anchor] = value, self._count - before
        if self._count > MAX_VALUES:
            raise self._refuse(event, f"a file may hold at most {MAX_VALUES:,} values, with its aliases expanded.")
        return value

    def _build(self, event: Any, depth: int) -> Any:
        tag = (event.tag or "").removeprefix("tag:yaml.org,2002:")
        if tag not in ("", "str", "int", "float", "bool", "null", "seq", "map"):
            raise self._refuse(event, f"the tag {tag!r} is not supported. Write plain numbers, text and lists.")
        if isinstance(event, yaml.ScalarEvent):
            return event.value if tag == "str" or (event.style and not tag) else scalar(event.value)
        if isinstance(event, yaml.SequenceStartEvent):
            items = []
            while not isinstance(item := next(self._events), yaml.SequenceEndEvent):
                items.append(self._node(item, depth + 1))
            return items
        mapping: dict[Any, Any] = {}
        while not isinstance(start := next(self._events), yaml.MappingEndEvent):
            key = self._node(start, depth + 1)
            if not isinstance(key, str | int | float):
                raise self._refuse(start, "a key should be a name.")
            if key in mapping:
                raise self._refuse(start, f"{key!r} is set a second time. Keep one.")
            if depth == 0 and start.start_mark:
                self.lines[key] = start.start_mark.line + 1
            mapping[key] = self._node(next(self._events), depth + 1)
        return mapping


def _depth(value: Any) -> int:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return max((1 + _depth(item) for item in inner), default=0)


def read(path: Path) -> Document:
    """Parse a file in UTF-8, UTF-16 or Windows-1252, with any line endings."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Could not read {path}: {error.strerror}.") from error
    if len(data) > MAX_BYTES:
        raise UsageError(f"{path} is larger than the {MAX_BYTES // 1024} KiB that a config file may be.")
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding != "utf-8-sig":
            raise UsageError(f"{path} looks like {encoding} but is not ({error.reason}). Save it as UTF-8.") from error
        text = data.decode("cp1252", errors="replace")
    text = re.sub("\r+\n|\r", "\n", text).rstrip("\x1a")
    text = re.sub("(?m)^\ufeff+", "", text)  # left where files were joined
    text = re.sub("(?m)(^|(?<=[:-]))[ \xa0]+", lambda gap: " " * len(gap[0]), text)  # pasted from a web page
    return Document(text, str(path))


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    if b"\0" in data[:2]:
        return "utf-16-be" if data[0] == 0 else "utf-16-le"
    return "utf-8-sig"


class _Dumper(yaml.SafeDumper):
    """Quotes any text that `scalar` would take for something else."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def text(self, value: str) -> yaml.Node:
        plain = scalar(value) == value and value.isprintable()
        return self.represent_scalar("tag:yaml.org,2002:str", value, None if plain else '"')

    def items(self, value: list[Any]) -> yaml.Node:
        flat = all(isinstance(item, int | float) for item in value)
        return self.represent_sequence("tag:yaml.org,2002:seq", value, flow_style=flat)


_Dumper.add_representer(str, _Dumper.text)
_Dumper.add_representer(list, _Dumper.items)
_Dumper.add_representer(tuple, lambda dumper, value: dumper.represent_scalar("tag:yaml.org,2002:str", repr(value)))


def dump(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=MAX_BYTES)


def survives(value: Any) -> bool:
    """Whether a value would be read back as it was written."""
    try:
        return bool(Document(dump({"key": {"key": value}}), "").value["key"]["key"] == value)
    except (yaml.YAMLError, ValueError):
        return False
