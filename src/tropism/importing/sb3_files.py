"""The two files that Stable-Baselines3 writes, read without it: a model's zip, and the pickle of a `VecNormalize`."""

import base64
import io
import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor

from tropism import headroom
from tropism.errors import FormatError, TropismError, UsageError
from tropism.importing import pickles
from tropism.spaces import ROOT

_MOST_GROWTH, _SMALL = 20, 256 << 20  # weights hardly compress, though the bounds of an image do


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Someone else's file can be wrong in any way, and each is a fault of the file."""
    try:
        yield
    except TropismError:
        raise
    except Exception as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0][:200]
        raise FormatError(f"{path} is damaged, or is not {kind}: {cause or type(error).__name__}.") from error


@dataclass(frozen=True)
class Model:
    path: Path
    policy_class: tuple[str, str]  # its module and name
    policy_kwargs: dict[str, Any]
    observation_space: Space  # as the network had it: stacked, and with an image's channels first
    action_space: Space
    weights: dict[str, Tensor]
    steps: int
    last_obs: dict[str, np.ndarray]  # by leaf, [environments, ...]. Empty if it never trained
    last_original_obs: dict[str, np.ndarray]
    returns: list[float]  # of the last episodes of training


def read_model(path: Path) -> Model:
    if not path.is_file() and (with_suffix := Path(f"{path}.zip")).is_file():  # as `save` adds it
        path = with_suffix
    if not path.is_file():
        raise UsageError(f"There is no file at {path}. Give the zip that Stable-Baselines3's `save` wrote.")
    with reading(path, "a Stable-Baselines3 model"), zipfile.ZipFile(path) as archive:
        if not {"data", "policy.pth"} <= set(archive.namelist()):
            raise ValueError("a model's zip holds `data` and `policy.pth`")
        _refuse_bomb(archive, path.stat().st_size)
        data = json.loads(_member(archive, "data"))

        def value(name: str) -> Any:
            """What JSON cannot hold is a pickle. Only those that are asked for are looked at."""
            found = data.get(name)
            is_pickle = isinstance(found, dict) and ":serialized:" in found
            return pickles.read(base64.b64decode(found[":serialized:"])) if is_pickle else found

        returns = []
        with suppress(Exception):  # they only serve as a check, and may hold anything that an environment reported
            returns = [float(pickles.array(episode["r"])) for episode in value("ep_info_buffer").members]
        return Model(
            path=path,
            policy_class=pickles.origin(value("policy_class")),
            policy_kwargs=pickles.mapping(value("policy_kwargs") or {}),
            observation_space=pickles.space(value("observation_space")),
            action_space=pickles.space(value("action_space")),
            weights=_weights(_member(archive, "policy.pth")),
            steps=int(pickles.array(value("num_timesteps") or 0)),
            last_obs=_arrays(value("_last_obs")),
            last_original_obs=_arrays(value("_last_original_obs")),
            returns=returns,
        )


def _refuse_bomb(archive: zipfile.ZipFile, size: int) -> None:
    unpacked = sum(member.file_size for member in archive.infolist())
    if unpacked > max(_MOST_GROWTH * size, _SMALL):
        raise ValueError(f"its {size:,} bytes would unpack to {unpacked:,}")
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in archive.infolist()):
        raise ValueError("it is compressed in an unusual way")  # which Python would unpack with no limit
    headroom.ensure(unpacked, "The model", "Import it on a larger machine.")


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    with archive.open(name) as member:
        return member.read(archive.getinfo(name).file_size)  # and no more, whatever it would unpack to


def _weights(data: bytes) -> dict[str, Tensor]:
    if data.startswith(b"PK"):  # since PyTorch 1.6
        _refuse_bomb(zipfile.ZipFile(io.BytesIO(data)), len(data))
    try:
        weights = dict(torch.load(io.BytesIO(data), map_location="cpu", weights_only=True))
    except Exception as error:  # PyTorch's message advises loading it unsafely
        raise ValueError("policy.pth is not plain weights") from error
    for name, tensor in weights.items():
        if not isinstance(tensor, Tensor) or tensor.nbytes > tensor.untyped_storage().nbytes():
            raise ValueError(f"policy.pth does not hold the numbers of {name}")
    return {name: tensor.detach().double() for name, tensor in weights.items()}


def _by_leaf(value: Any) -> dict[str, Any]:
    is_dict = isinstance(value, dict) or pickles.origin(value)[1] == "OrderedDict"
    return {f"{ROOT}.{key}": part for key, part in pickles.mapping(value).items()} if is_dict else {ROOT: value}


def _arrays(obs: Any) -> dict[str, np.ndarray]:
    return {} if obs is None else {path: pickles.array(part) for path, part in _by_leaf(obs).items()}


class Statistics(NamedTuple):
    """Those of the leaves that a `VecNormalize` standardised."""

    mean: dict[str, np.ndarray]
    var: dict[str, np.ndarray]  # with its epsilon
    clip: float


NO_STATISTICS = Statistics({}, {}, np.inf)


def read_statistics(path: Path) -> Statistics:
    if not path.is_file():
        raise UsageError(f"There is no file at {path}. Give the one that `VecNormalize.save` wrote.")
    headroom.ensure(2 * path.stat().st_size, str(path), "Give the file that `VecNormalize.save` wrote.")
    with reading(path, "what `VecNormalize.save` writes"):
        wrapper = pickles.read(path.read_bytes())
        module, name = pickles.origin(wrapper)
        if not module.startswith("stable_baselines3.") or name != "VecNormalize":
            raise UsageError(f"{path} holds a {name} from {module}, not Stable-Baselines3's own VecNormalize.")
        state = wrapper.state
        if not state["norm_obs"]:
            return NO_STATISTICS
        moments, keys = _by_leaf(state["obs_rms"]), state.get("norm_obs_keys")
        if keys is not None and ROOT not in moments:
            moments = {f"{ROOT}.{key}": moments[f"{ROOT}.{key}"] for key in keys}
        epsilon, clip = (float(pickles.array(state[name])) for name in ("epsilon", "clip_obs"))
        mean = {leaf: pickles.array(each.state["mean"]).astype(float) for leaf, each in moments.items()}
        var = {leaf: pickles.array(each.state["var"]).astype(float) + epsilon for leaf, each in moments.items()}
        for leaf in moments:
            is_finite = np.isfinite(mean[leaf]).all() and np.isfinite(var[leaf]).all()
            if not (is_finite and (var[leaf] > 0).all() and mean[leaf].shape == var[leaf].shape and clip > 0):
                raise ValueError(f"its statistics of {leaf} cannot standardise anything")
        return Statistics(mean, var, clip)
