"""Recognising what other libraries save, by its outside alone: nothing in it is unpickled."""

import zipfile
from contextlib import suppress
from pathlib import Path

from tropism.errors import FormatError

_SUFFIXES = (".zip", ".pt", ".pth", ".ckpt", ".pkl", ".pickle", ".onnx", ".cleanrl_model")
_OWN_MODULE = (
    "Tropism unpickles nothing. If you trust the file, load it into your module yourself, and train with that as "
    "network= or encoder=: see docs/learners.md."
)


def refuse_foreign(path: Path) -> None:
    """Say what a file is if another library wrote it. A folder is judged by its files, and `model` by `model.zip`."""
    found = None
    with suppress(OSError, ValueError, zipfile.BadZipFile):  # the caller says what is wrong with anything else
        if path.is_dir():
            files = sorted(file for file in path.iterdir() if file.suffix.lower() in _SUFFIXES)
        else:
            files = [path if path.exists() else path.with_name(f"{path.name}.zip")]
        for file in sorted(filter(Path.is_file, files), key=lambda file: file.suffix != ".zip"):
            if found := _identify(file):
                break
    if found:
        raise FormatError(f"{file} is {found[0]}, not a Tropism policy or run. {found[1]}")


def _identify(file: Path) -> tuple[str, str] | None:
    """What it is, and what to do."""
    with file.open("rb") as stream:
        head = stream.read(9)
    if head[4:] == b"\0\0\0\0{":
        return None  # safetensors opens with a length, whose first bytes can look like anything
    if head.startswith(b"PK"):
        with zipfile.ZipFile(file) as archive:
            names = {name.rpartition("/")[2] for name in archive.namelist()}
        if names & {"_stable_baselines3_version", "policy.pth"}:
            return "a Stable-Baselines3 model", "docs/stable-baselines3.md shows how to move over."
        if "data.pkl" in names:
            return "a PyTorch file, from torch.save or TorchScript", _OWN_MODULE
        return "a zip archive", "If it holds a run, unpack it and give the run's folder."
    if head[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"):
        return "a Python pickle", _OWN_MODULE
    if file.suffix.lower() == ".onnx":
        return "an ONNX model", "Run it with onnxruntime (see docs/export.md), or give the run that it came from."
    return None
