"""Models' files: hostile, damaged and old."""

import base64
import io
import json
import pickle
import sys
import zipfile

import numpy as np
import pytest
import torch

import tropism as tp
from tests.importing.models import assert_acts_alike, make_model, noise, normalized
from tropism.errors import FormatError
from tropism.importing import pickles


class MakesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def rewritten(path, changes):
    with zipfile.ZipFile(edited := path.with_name("edited.zip"), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in (members(path) | changes).items():
            archive.writestr(name, content)
    return edited


def with_pickles(path, **pickled):
    data = json.loads(members(path)["data"])
    data |= {name: {":serialized:": base64.b64encode(value).decode()} for name, value in pickled.items()}
    return rewritten(path, {"data": json.dumps(data)})


def saved_by_torch(value, **options):
    torch.save(value, stream := io.BytesIO(), **options)
    return stream.getvalue()


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_a_pickle_that_would_run_code_runs_none(tmp_path):
    model, statistics = make_model(tmp_path, "A2C", noise(), [normalized()], learn=5)
    path, marker = tmp_path / "model.zip", tmp_path / "marker"
    hostile = pickle.dumps(MakesAFile(marker))
    pickle.loads(hostile).close()
    marker.unlink()  # so it would

    needed = {"policy_class", "observation_space", "action_space", "_last_obs", "_last_original_obs", "num_timesteps"}
    for name in needed:
        with pytest.raises(tp.TropismError):
            tp.import_sb3(with_pickles(path, **{name: hostile}), noise(), vec_normalize=statistics)
    unused = json.loads(members(path)["data"]).keys() - needed - {"policy_kwargs"}
    policy = tp.import_sb3(with_pickles(path, **dict.fromkeys(unused, hostile)), noise(), vec_normalize=statistics)
    assert_acts_alike(model, policy, noise()())
    with pytest.raises(tp.UsageError, match="activation_fn"):
        tp.import_sb3(with_pickles(path, policy_kwargs=pickle.dumps({"activation_fn": MakesAFile(marker)})), noise())
    for weights in hostile, saved_by_torch({"log_std": MakesAFile(marker)}):
        with pytest.raises(FormatError, match="not plain weights"):
            tp.import_sb3(rewritten(path, {"policy.pth": weights}), noise())
    statistics.write_bytes(hostile)
    with pytest.raises(tp.UsageError, match="holds a open"):
        tp.import_sb3(path, noise(), vec_normalize=statistics)
    assert not marker.exists()


def test_a_pickle_imports_nothing(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'marker')!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    assert pickles.origin(pickles.read(b"cplanted\nthing\n)R.")) == ("planted", "thing")
    assert "planted" not in sys.modules and not (tmp_path / "marker").exists()


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_arrays_are_read_in_any_layout(protocol):
    cube = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    for value in cube, cube.T, cube.transpose(2, 0, 1), cube[:, ::2], cube.astype(">i2"), cube > 3, np.float64(2.5):
        np.testing.assert_array_equal(pickles.array(pickles.read(pickle.dumps(value, protocol))), value)
    with pytest.raises(ValueError, match="does not hold numbers"):
        pickles.array(pickles.read(pickle.dumps(np.array([None]), protocol)))


def test_damaged_files_are_named(tmp_path):
    _, statistics = make_model(tmp_path, "PPO", noise(), [normalized()], net_arch=[4])
    path, broken = tmp_path / "model.zip", tmp_path / "broken"
    whole, weights = path.read_bytes(), torch.load(io.BytesIO(members(path)["policy.pth"]))
    middle = whole.index(b"policy.pth") + 500
    for content in b"", b"hello", whole[:-30], whole[:middle] + b"????" + whole[middle + 4 :], statistics.read_bytes():
        broken.write_bytes(content)
        with pytest.raises(FormatError, match="broken is damaged"):
            tp.import_sb3(broken, noise())
    for content in b"", statistics.read_bytes()[:-40], whole, b"Nr\xff\xff\xff\x7f.":
        broken.write_bytes(content)
        with pytest.raises(FormatError, match="broken is damaged"):
            tp.import_sb3(path, noise(), vec_normalize=broken)
    for changes in (
        {"data": "{}"},
        {"policy.pth": saved_by_torch({})},
        {"policy.pth": saved_by_torch({name: value for name, value in weights.items() if name != "action_net.bias"})},
        {"policy.pth": saved_by_torch({name: value for name, value in weights.items() if name != "log_std"})},
        {"policy.pth": saved_by_torch(weights | {"action_net.weight": torch.zeros(5, 4)})},
        {"policy.pth": saved_by_torch(weights | {"log_std": torch.zeros(1).expand(10**6)})},
    ):
        with pytest.raises(FormatError, match=r"edited\.zip is damaged"):
            tp.import_sb3(rewritten(path, changes), noise())
    with pytest.raises(tp.UsageError, match="NaN"):
        diverged = saved_by_torch(weights | {"log_std": torch.full((2,), torch.nan)})
        tp.import_sb3(rewritten(path, {"policy.pth": diverged}), noise())


def test_a_zip_bomb_is_not_unpacked(tmp_path, monkeypatch):
    make_model(tmp_path, "PPO", noise(), net_arch=[4])
    monkeypatch.setattr("tropism.importing.sb3_files._SMALL", 1 << 20)
    with zipfile.ZipFile(inner := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data/0", bytes(4 << 20))
    for changes in {"data": bytes(4 << 20)}, {"policy.pth": inner.getvalue()}:
        with pytest.raises(FormatError, match="would unpack to"):
            tp.import_sb3(rewritten(tmp_path / "model.zip", changes), noise())


def test_a_file_as_version_1_wrote_it(tmp_path):
    """It has Gym's spaces, a layer that the value shares, one features extractor, and PyTorch's first format."""
    model, _ = make_model(tmp_path, "PPO", "CartPole-v1", net_arch=[5, 5])
    renamed = {
        name.replace("policy_net.0", "shared_net.0").replace("policy_net.2", "policy_net.0"): value
        for name, value in model.policy.state_dict().items()
    }
    spaces = {}
    for name in "observation_space", "action_space":
        space = getattr(model, name)
        old = {key: value for key, value in vars(space).items() if key in ("low", "high", "dtype")}
        old |= {"shape": space.shape} | ({"n": 2} if name == "action_space" else {})
        kind = type(space).__name__
        spaces[name] = (
            f"cgym.spaces.{kind.lower()}\n{kind}\n)\x81".encode("latin-1") + pickle.dumps(old, 3)[2:-1] + b"b."
        )
    path = with_pickles(tmp_path / "model.zip", **spaces).rename(tmp_path / "old.zip")
    path = rewritten(path, {"policy.pth": saved_by_torch(renamed, _use_new_zipfile_serialization=False)})
    tp.import_sb3(path, "CartPole-v1", out=tmp_path / "moved")
    assert_acts_alike(model, tp.load(tmp_path / "moved"), tp.make_env(tmp_path / "moved"))
