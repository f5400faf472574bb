"""Opening what a run left behind, perhaps on someone else's machine, without running any code from it."""

import os
import sys
import zipfile
from collections.abc import Collection, Mapping
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import gymnasium as gym

from tropism import storage
from tropism.envs.task import Task
from tropism.errors import FormatError, TropismError, UsageError
from tropism.policy import Policy
from tropism.policy.files import MODULE_NAMES
from tropism.runs import paths
from tropism.runs.config import Config, merge
from tropism.runs.folder import settled
from tropism.runs.layout import BEST, CHECKPOINT, CHOOSING, CONFIG, POLICY
from tropism.runs.opponents import make_task
from tropism.runs.validation import validate_common
from tropism.settings import NOT_SAVED, GameSettings, PixelSettings

PathLike = str | os.PathLike[str]

UNSCORED = "unscored"
"""The note of a policy whose run has had no evaluation since its task changed."""
SET_ENV = "set_env"
"""The note of what `run.set_env` had set when a policy was saved."""
_PREPROCESSING = (*PixelSettings.model_fields, "image_layout", "wrappers", "obs_keys")
_SHAPING = ("env_args", "old_readings", "max_episode_steps", *_PREPROCESSING)
"""The settings that decide what an environment is, as opposed to how it is stepped."""
_WRAPPERS: WeakKeyDictionary[Policy, tuple] = WeakKeyDictionary()  # not on the policy, which must stay picklable
_FOREIGN_SUFFIXES = (".zip", ".pt", ".pth", ".ckpt", ".pkl", ".pickle", ".onnx", ".cleanrl_model")
_OWN_MODULE = (
    "Tropism unpickles nothing. If you trust the file, load it into your module yourself, and train with that as "
    "network= or encoder=: see docs/own-network.md."
)


def notes(config: Config) -> dict[str, Any]:
    """What a policy file says about its origin: enough to make its environment again."""
    shaping = {name: config.stored()[name] for name in _SHAPING}
    if config.settings.backend == "envpool":  # the one backend that has environments of its own
        shaping["backend"] = "envpool"
    if config.settings.opponents or config.settings.game_kind:
        shaping |= {name: config.stored()[name] for name in GameSettings.model_fields}
    origin: dict[str, Any] = {"algo": config.algo, "env": config.env, "task": shaping}
    if names := {keyword: name for keyword in ("encoder", "network") if (name := getattr(config.settings, keyword))}:
        origin[MODULE_NAMES] = names
    if _explores_by_sampling(config):
        origin["greedy"] = False
    return origin | ({paths.KEY: config.relative_paths.model_dump()} if config.relative_paths else {})


def _explores_by_sampling(config: Config) -> bool:
    """With no reward, nothing makes the likeliest action a good one: the policy's skill is in how it samples.

    DQN and greedy evolution never trained their samples.
    """
    settings = config.settings
    return settings.extrinsic_weight == 0 and config.algo != "dqn" and not getattr(settings, "greedy", False)


def note_origin(policy: Policy, config: Config, task: Task) -> None:
    """Have a policy in training remember what it is trained on. Wrappers that have no name last only as long as it."""
    policy.notes |= notes(config) | {SET_ENV: {}}
    if config.settings.wrappers:
        policy.notes["wrapper_layers"], _WRAPPERS[policy] = task.wrapper_layers, config.settings.wrappers


def preprocessing(policy: Policy, env: Any, wrappers_given: bool = False) -> dict[str, Any]:
    """The settings of what a policy was trained behind, for use on `env`: wrappers, `obs_keys` and the pixels'."""
    found = {name: value for name, value in policy.notes.get("task", {}).items() if name in _PREPROCESSING}
    if wrappers_given:
        found.pop("wrappers", None)
    elif policy in _WRAPPERS:
        found["wrappers"] = _WRAPPERS[policy]
    elif NOT_SAVED in found.get("wrappers", ()) and not isinstance(env, str):  # an id is refused for it
        del found["wrappers"]  # the environment must have them, which `refuse_if_unwrapped` checks
    elif policy._read_from is not None:
        refuse_code_from(policy._read_from, *found.get("wrappers", ()))
    return found


def refuse_if_unwrapped(policy: Policy, present: Collection[str]) -> None:
    """A wrapper that was given as an object is not saved, so it must be among the names of an environment's layers."""
    unsaved = NOT_SAVED in policy.notes.get("task", {}).get("wrappers", ())
    if unsaved and (lacking := [name for name in policy.notes.get("wrapper_layers", ()) if name not in present]):
        raise UsageError(
            f"This policy was trained behind {', '.join(lacking)}, which was given as an object and so is not saved. "
            "Give an environment that is wrapped as it was in training."
        )


def is_run(env: Any) -> bool:
    """Whether what was given as an environment is a run's folder or a policy file, and not an id."""
    if not isinstance(env, str):
        return isinstance(env, os.PathLike)
    path = Path(env).expanduser()
    return env not in gym.registry and (path.suffix == ".safetensors" or os.path.isdir(path))  # noqa: PTH112


def policy_file(path: PathLike, best: bool = False) -> Path:
    """The file that `path` means, where that is a run's folder or itself a policy file."""
    path = settled(Path(path).expanduser())
    if not any((path / name).exists() for name in (CONFIG, POLICY, BEST)):
        refuse_foreign(path)
    if not path.exists():
        raise UsageError(f"There is no run folder or policy file at {path}.")
    if not path.is_dir():
        if best:
            raise UsageError(f"{path} is one policy. To choose the best, give the run's folder.")
        return path
    file = path / (BEST if best else POLICY)
    if not file.exists():
        if not (path / CONFIG).exists():
            raise UsageError(f"{path} does not hold a run: it has no {file.name}.")
        if (path / CHOOSING).is_dir():
            raise UsageError(
                f"The run in {path} has not chosen its learner yet. If it was stopped, `tropism resume` goes on."
            )
        raise UsageError(
            f"The run in {path} has no {file.name}: it has had no {'evaluation' if best else 'checkpoint'}. "
            "If it was stopped, `tropism resume` goes on with it."
        )
    if best and (path / POLICY).exists():  # if the task has changed since the last evaluation, none has a score on it
        scored, latest = (storage.load(each, "policy")["notes"] for each in (file, path / POLICY))
        if latest.get(UNSCORED) and scored["steps"] <= latest["steps"]:
            return path / POLICY
    return file


def latest_max_items(file: Path) -> int | None:
    """For a run's best policy, the `max_items` of its latest, since a resumed run may have been given more."""
    if file.name == BEST:
        with suppress(TropismError):
            return storage.load(file.with_name(POLICY), "policy")["settings"].get("max_items") or None
    return None


def open_task(path: PathLike, env: Any = None, **changes: Any) -> Task:
    """The task of a run folder or a policy file. `env` stands in for the saved id, as a function must."""
    path = settled(Path(path).expanduser())
    if (path / CONFIG).is_file():
        config = Config.read(path / CONFIG)
        folder, trained = path, dict(config.settings)
        saved: dict[str, Any] = notes(config) | {SET_ENV: _last_set(path)}
    else:
        path = policy_file(path)
        tree = storage.load(path, "policy")
        folder, saved, trained = path.parent, tree["notes"], tree["settings"]
        folder = folder.parent if (folder.parent / CONFIG).is_file() else folder  # a snapshot
    try:
        known = *_SHAPING, *GameSettings.model_fields
        env_id, shaping = saved["env"], {name: value for name, value in saved["task"].items() if name in known}
        shaping["backend"] = "envpool" if saved["task"].get("backend") == "envpool" else "auto"
    except (KeyError, AttributeError) as error:
        raise FormatError(f"{path} does not say which environment it was trained on.") from error
    if relative := paths.RelativePaths.read(saved.get(paths.KEY), path):
        shaping = relative.find(shaping, folder if (folder / CONFIG).is_file() else None)
    if env is not None and NOT_SAVED in shaping.get("wrappers", ()):
        del shaping["wrappers"]  # the function that stands in must apply them
    last_set = {
        name: value for name, value in saved.get(SET_ENV, {}).items() if name not in changes.get("env_args", ())
    }
    if last_set:
        shaping["backend"] = "sync"  # which can set anything
    reading = {"observer_version": trained["observer_version"], "max_items": trained.get("max_items", 0)}
    if "opponents" in changes:
        shaping.pop("opponents", None)
    settings = validate_common(merge([shaping, reading, changes]))
    refuse_code_from(folder, *settings.wrappers)
    task = make_task(trusted(env_id, settings.env_args, folder) if env is None else env, settings)
    task.changes.add(last_set)
    return task


def _last_set(folder: Path) -> dict[str, Any]:
    """What `set_env` had set when a run last saved. Before format 3, only the checkpoint said."""
    with suppress(FormatError, UsageError, KeyError):
        return storage.load(folder / POLICY, "policy")["notes"][SET_ENV]
    with suppress(FormatError, UsageError, KeyError):
        return storage.load(folder / CHECKPOINT, "checkpoint", deferred="agent/learner/replay/")["set_env"]["values"]
    return {}


def trusted(env_id: str | None, env_args: Mapping[str, Any], folder: Path) -> str:
    """A saved id, unless making it could import a module that came with the run."""
    if not isinstance(env_id, str):
        raise UsageError(
            f"The run in {folder} was given its environment as an object, which is not saved. "
            "In Python, hand it over again as env=."
        )
    refuse_code_from(folder, env_id, *env_args.values())  # some environments wrap another, which an argument names
    return env_id


def refuse_code_from(folder: Path, *names: Any) -> None:
    """Refuse a `module:Name` whose module came with the run."""
    for name in names:
        module = name.rpartition(":")[0] if isinstance(name, str) else ""
        if module and module not in sys.modules and (place := _came_with(folder.resolve(), module)):
            raise UsageError(
                f"{name} would import from {place}, and Tropism runs no code from a run's folder, or from a package "
                "that holds it. If you trust that code, move it elsewhere on the import path."
            )


def _came_with(folder: Path, module: str) -> Path | None:
    """The place on the way to a module that is in `folder` or is a package around it. Nothing is imported."""
    parts, search, installed = module.split("."), None, Path(sys.prefix).resolve()
    for depth, part in enumerate(parts, 1):
        if loaded := sys.modules.get(".".join(parts[:depth])):
            search, files = list(getattr(loaded, "__path__", ())), []
        elif spec := PathFinder.find_spec(part, search):
            search, files = list(spec.submodule_search_locations or ()), [spec.origin] if spec.origin else []
        else:
            return None
        for place in (Path(file).parent.resolve() for file in files):
            own_venv = place.is_relative_to(installed) and installed.is_relative_to(folder)
            if place.is_relative_to(folder) and not own_venv:
                return place
        for package in map(Path, search):
            if folder.is_relative_to(package.resolve()):
                return package
    return None


def refuse_lone_policy(folder: Path) -> None:
    """For what needs a whole run: say so if the folder holds only a policy, as one that was imported does."""
    if (folder / POLICY).is_file() and not (folder / CONFIG).exists():
        raise UsageError(
            f"{folder} holds a policy, but no run: it has no {CONFIG}. Score it with `tropism eval`, or train on from "
            f"it with `tropism train ALGO ENV --init-from {folder}`."
        )


def refuse_foreign(path: Path) -> None:
    """Say what a file is if another library wrote it. A folder is judged by its files, and `model` by `model.zip`."""
    found = None
    with suppress(OSError, ValueError, zipfile.BadZipFile):  # the caller says what is wrong with anything else
        if path.is_dir():
            files = sorted(file for file in path.iterdir() if file.suffix.lower() in _FOREIGN_SUFFIXES)
        else:
            files = [path if path.exists() else path.with_name(f"{path.name}.zip")]
        for file in sorted(filter(Path.is_file, files), key=lambda file: file.suffix != ".zip"):
            if found := _identify(file):
                break
    if found:
        raise FormatError(f"{file} is {found[0]}, not a Tropism policy or run. {found[1]}")


def _identify(file: Path) -> tuple[str, str] | None:
    """What it is and what to do, by its outside alone: nothing in it is unpickled."""
    with file.open("rb") as stream:
        head = stream.read(9)
    if head[4:] == b"\0\0\0\0{":
        return None  # safetensors opens with a length, whose first bytes can look like anything
    if head.startswith(b"PK"):
        with zipfile.ZipFile(file) as archive:
            names = {name.rpartition("/")[2] for name in archive.namelist()}
        if names & {"_stable_baselines3_version", "policy.pth"}:
            return (
                "a Stable-Baselines3 model",
                f"Convert it: `tropism import {file} --env ID --out DIR`. See docs/stable-baselines3.md.",
            )
        if "data.pkl" in names:
            return "a PyTorch file, from torch.save or TorchScript", _OWN_MODULE
        return "a zip archive", "If it holds a run, unpack it and give the run's folder."
    if head[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"):
        return "a Python pickle", _OWN_MODULE
    if file.suffix.lower() == ".onnx":
        return "an ONNX model", "Run it with onnxruntime (see docs/export.md), or give the run that it came from."
    return None
