import os
import time
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from tropism import storage
from tropism.errors import FormatError, RunError


def test_a_tree_comes_back_whole(tmp_path):
    arrays = {"a/b": np.arange(6).reshape(2, 3).T, "a": {"b": np.zeros((2, 0), bool)}, 3: np.array(1.5)}
    tensors = [torch.ones(2, dtype=torch.bfloat16), torch.tensor(4)]
    plain = (None, 2**100, "text", [float("inf"), True])
    storage.save(tmp_path / "f", "test", [arrays, tensors, plain])
    found = storage.load(tmp_path / "f", "test")
    np.testing.assert_equal(found[0], arrays)
    torch.testing.assert_close(found[1], tensors)
    assert found[2] == plain


def test_every_cut_and_every_altered_byte_is_noticed(tmp_path):
    path, tree = tmp_path / "f", {"x": np.arange(4.0), "n": 12}
    storage.save(path, "test", tree)
    whole = path.read_bytes()
    for at in range(len(whole)):
        for damaged in whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]:
            path.write_bytes(damaged)
            with pytest.raises(FormatError):
                storage.load(path, "test")


def test_foreign_mislabelled_and_newer_files_are_named(tmp_path, monkeypatch):
    save_file({"x": np.zeros(1)}, tmp_path / "foreign")
    storage.save(tmp_path / "other", "checkpoint", {})
    with monkeypatch.context() as patch:
        patch.setattr(storage, "FORMAT", 99)
        storage.save(tmp_path / "newer", "policy", {})
    for name, message in ("foreign", "not one that Tropism wrote"), ("other", "a checkpoint"), ("newer", "format 99"):
        with pytest.raises(FormatError, match=message):
            storage.load(tmp_path / name, "policy")


def test_a_failed_write_leaves_the_last_file_and_nothing_else(tmp_path):
    storage.write_text(tmp_path / "f", "old")
    with pytest.raises(RunError, match="No space"), storage.replacing(tmp_path / "f") as partial:
        partial.write_text("ne")
        raise OSError(28, "No space left on device")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(("refusals", "kept"), [(3, "new"), (1000, "old")])
def test_a_file_that_a_reader_holds_open_is_tried_again(refusals, kept, tmp_path, monkeypatch):
    storage.write_text(tmp_path / "f", "old")
    replace, pauses = os.replace, []

    def as_on_windows(source, target):
        if len(pauses) < refusals:
            raise PermissionError(13, "Access is denied")
        replace(source, target)

    monkeypatch.setattr(os, "replace", as_on_windows)
    monkeypatch.setattr(time, "sleep", pauses.append)
    with nullcontext() if kept == "new" else pytest.raises(RunError, match=r"Access is denied.*intact"):
        storage.write_text(tmp_path / "f", "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == [kept]


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int8, np.int32, np.int64, np.float16, np.float64])
def test_a_deferred_array_is_checked_and_then_read_in_pieces(dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "_PIECE", 16)
    path, array = tmp_path / "f", (np.arange(42) % 5).reshape(7, 6).astype(dtype)
    storage.save(path, "test", {"big": {"x": array, "empty": array[:, :0]}})
    found, target = storage.load(path, "test", deferred="big/")["big"], np.zeros_like(array)
    storage.fill(target, found["x"])
    np.testing.assert_array_equal(target, array)
    assert found["empty"].shape == (7, 0)
    path.write_bytes(path.read_bytes()[:-1] + b"\xff")
    with pytest.raises(FormatError, match="checksum"):
        storage.load(path, "test", deferred="big/")
