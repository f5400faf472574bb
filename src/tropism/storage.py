"""Atomic, versioned, checksummed files of nested data. Reading one runs no code.

A tree is made of dicts, lists, tuples, JSON scalars, NumPy arrays and PyTorch tensors. Its arrays go into a
safetensors file, and its skeleton into that file's header as JSON.
"""

import json
import math
import os
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from tropism.errors import FormatError, RunError, UsageError
from tropism.migrations import upgrade

FORMAT = 3
"""The newest version of the stored formats that this release reads, and the one it writes."""

_PAUSES = (0.01, 0.03, 0.1, 0.3, 1.0, 1.0, 2.0, 5.0)  # seconds between tries at replacing a file
_PIECE = 1 << 24  # bytes read at once


@dataclass(frozen=True)
class Deferred:
    """An array that `load` has checked and left in its file, because there may be no room for a second copy."""

    path: Path
    start: int  # in bytes
    shape: tuple[int, ...]
    dtype: np.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def pieces(self) -> Iterator[np.ndarray]:
        """Its entries in order, as flat arrays."""
        size, step = math.prod(self.shape), _PIECE // self.dtype.itemsize
        with self.path.open("rb") as file:
            file.seek(self.start)
            for done in range(0, size, step):
                yield np.fromfile(file, self.dtype, min(step, size - done))


def fill(target: np.ndarray, source: np.ndarray | Deferred) -> None:
    """Copy an array, in memory or deferred, into a contiguous one of the same shape."""
    if target.shape != source.shape:
        raise ValueError(f"an array of shape {source.shape} was saved where one of {target.shape} belongs")
    flat, done = target.reshape(-1), 0
    for piece in _pieces(source):
        flat[done : done + len(piece)] = piece
        done += len(piece)


def _pieces(array: np.ndarray | Deferred) -> Iterable[np.ndarray]:
    return array.pieces() if isinstance(array, Deferred) else [array.reshape(-1)]


def destination(path: str | os.PathLike[str], *suffixes: str) -> Path:
    """The path to write, which must have one of these suffixes and be in a folder that exists."""
    path = Path(path).expanduser()
    if path.suffix.lower() not in suffixes or not os.path.isdir(path.parent):  # noqa: PTH112 (never raises)
        endings = " or ".join(f"ends in {suffix}" for suffix in suffixes)
        raise UsageError(f"Cannot write {path}: give a name that {endings}, in a folder that exists.")
    return path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `path`, whole or not at all, when the block ends."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        _replace(partial, path)
    except (OSError, SafetensorError) as error:
        raise RunError(f"Could not write {path}: {error}. Any earlier version of it is intact.") from error
    finally:
        with suppress(OSError):
            partial.unlink(missing_ok=True)


def _replace(partial: Path, path: Path) -> None:
    """Windows refuses for as long as anything has either file open: a reader, a virus scanner, a backup."""
    for pause in _PAUSES:
        with suppress(PermissionError):
            partial.replace(path)
            return
        time.sleep(pause)
    partial.replace(path)


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically."""
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def save(path: Path, kind: str, tree: Any) -> None:
    """Write a tree atomically, labelled as a `kind` such as "policy"."""
    arrays: dict[str, np.ndarray] = {}
    skeleton = _pack(tree, "", arrays)
    header = {"kind": kind, "format": FORMAT, "checksum": _checksum(FORMAT, skeleton, arrays), "tree": skeleton}
    with replacing(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode
        save_file(arrays, str(partial), metadata={"tropism": json.dumps(header)})
        partial.chmod(mode)  # safetensors makes its files private, whatever the umask


def load(path: Path, kind: str, deferred: str | None = None) -> Any:
    """Read a tree written by `save`, or say what is wrong with the file.

    NumPy arrays in the branch `deferred`, such as "agent/replay/", come as `Deferred`. The file must then stay as it is
    until they have been read.
    """
    if not path.is_file():
        raise UsageError(f"There is no {kind} file at {path}.")
    try:
        with safe_open(str(path), framework="numpy") as file:
            header = json.loads((file.metadata() or {}).get("tropism", "null"))
            _check_header(path, kind, header)
            arrays: dict[str, Any] = _locate(path, deferred) if deferred else {}
            arrays |= {name: file.get_tensor(name) for name in file.keys() if name not in arrays}  # noqa: SIM118
        if _checksum(header["format"], header["tree"], arrays) != header["checksum"]:
            raise FormatError(f"{path} was altered or damaged after it was written: its checksum does not match.")
        tree = _unpack(header["tree"], arrays)
        return tree if header["format"] == FORMAT else upgrade(kind, tree, header["format"])
    except FormatError:
        raise
    except (SafetensorError, OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise FormatError(f"{path} is cut short, damaged or not a Tropism {kind} file ({error}).") from error


def _locate(path: Path, branch: str) -> dict[str, Deferred]:
    """Where a branch's arrays lie. safetensors would read them through a map, which costs as many addresses again."""
    with path.open("rb") as file:
        entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start, found = file.tell(), {}
    for name, entry in entries.items():
        if name.startswith(branch):
            code = entry["dtype"]  # such as F32 or U8
            dtype = np.dtype(bool if code == "BOOL" else f"<{code[0].lower()}{int(code[1:]) // 8}")
            found[name] = Deferred(path, start + entry["data_offsets"][0], tuple(entry["shape"]), dtype)
    return found


def check_format(path: Path, version: Any) -> None:
    """Refuse a file from a later release by name."""
    if not isinstance(version, int) or version < 1:
        raise FormatError(f"{path} has the format version {version!r}, which no release has written.")
    if version > FORMAT:
        raise FormatError(f"{path} has format {version}, and this release reads up to {FORMAT}. Upgrade Tropism.")


def _check_header(path: Path, kind: str, header: Any) -> None:
    if not isinstance(header, dict):
        raise FormatError(f"{path} is a safetensors file, but not one that Tropism wrote.")
    check_format(path, header["format"])
    if header["kind"] != kind:
        raise FormatError(f"{path} holds a {header['kind']}, not a {kind}.")


def _checksum(version: int, skeleton: Any, arrays: Mapping[str, np.ndarray | Deferred]) -> int:
    total = zlib.crc32(json.dumps(skeleton).encode(), version if version > 2 else 0)
    for name, array in sorted(arrays.items()):
        total = zlib.crc32(f"{name}{array.dtype}{array.shape}".encode(), total)
        for piece in _pieces(array):
            total = zlib.crc32(piece.view(np.uint8).data, total)
    return total


def _pack(node: Any, name: str, arrays: dict[str, np.ndarray]) -> Any:
    """Scalars stand for themselves, and everything else becomes a [tag, content] pair."""
    if isinstance(node, np.generic):
        node = node.item()
    if node is None or isinstance(node, bool | int | float | str):
        return node
    if isinstance(node, dict):
        return ["dict", [[_pack(k, name, arrays), _pack(v, f"{name}/{k}", arrays)] for k, v in node.items()]]
    if isinstance(node, list | tuple):
        items = [_pack(item, f"{name}/{i}", arrays) for i, item in enumerate(node)]
        return ["list" if isinstance(node, list) else "tuple", items]
    if isinstance(node, np.ndarray):
        tag = "array"
    elif not hasattr(node, "detach"):
        raise RunError(f"Cannot save {name or 'this'}, a {type(node).__name__}, without pickling it.")
    elif str(node.dtype) == "torch.bfloat16":
        tag, node = "bfloat16", node.detach().float().cpu().numpy()
    else:
        tag, node = "tensor", node.detach().cpu().numpy()
    name = name.lstrip("/")
    while name in arrays:
        name += "'"
    arrays[name] = np.asarray(node, order="C")
    return [tag, name]


def _unpack(node: Any, arrays: dict[str, Any]) -> Any:
    if not isinstance(node, list):
        return node
    tag, content = node
    if tag == "dict":
        return {_unpack(key, arrays): _unpack(value, arrays) for key, value in content}
    if tag in ("list", "tuple"):
        items = [_unpack(item, arrays) for item in content]
        return items if tag == "list" else tuple(items)
    if tag == "array":
        return arrays[content]
    import torch

    tensor = torch.tensor(arrays.pop(content))  # a copy, aligned as PyTorch aligns: BLAS rounds by alignment
    return tensor.bfloat16() if tag == "bfloat16" else tensor
