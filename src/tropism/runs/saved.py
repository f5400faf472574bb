"""Opening what a run left behind, perhaps on someone else's machine, without running any code from it."""

import os
import sys
from collections.abc import Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import gymnasium as gym

from tropism import storage
from tropism.envs.task import Task
from tropism.errors import FormatError, UsageError
from tropism.policy import Policy
from tropism.runs import paths
from tropism.runs.config import Config, merge
from tropism.runs.foreign import refuse_foreign
from tropism.runs.layout import BEST, CONFIG, POLICY
from tropism.runs.validation import validate_common
from tropism.settings.pixels import PixelSettings

PathLike = str | os.PathLike[str]

_PREPROCESSING = (*PixelSettings.model_fields, "image_layout")
_SHAPING = ("env_args", "max_episode_steps", *_PREPROCESSING)
"""The settings that decide what an environment is, as opposed to how it is stepped."""


def notes(config: Config) -> dict[str, Any]:
    """What a policy file says about its origin: enough to make its environment again."""
    shaping = {name: config.stored()[name] for name in _SHAPING}
    if config.settings.backend == "envpool":  # the one backend that has environments of its own
        shaping["backend"] = "envpool"
    origin: dict[str, Any] = {"algo": config.algo, "env": config.env, "task": shaping}
    return origin | ({paths.KEY: config.relative_paths.model_dump()} if config.relative_paths else {})


def preprocessing(policy: Policy) -> dict[str, Any]:
    """The settings of the pixel pipeline that a policy was trained behind."""
    return {name: value for name, value in policy.notes.get("task", {}).items() if name in _PREPROCESSING}


def is_run(env: Any) -> bool:
    """Whether what was given as an environment is a run's folder or a policy file, and not an id."""
    if not isinstance(env, str):
        return isinstance(env, os.PathLike)
    path = Path(env).expanduser()
    return env not in gym.registry and (path.suffix == ".safetensors" or os.path.isdir(path))  # noqa: PTH112


def policy_file(path: PathLike, best: bool = False) -> Path:
    """The file that `path` means, where that is a run's folder or itself a policy file."""
    path = Path(path).expanduser()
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
        raise UsageError(
            f"The run in {path} has no {file.name}: it has had no {'evaluation' if best else 'checkpoint'}."
        )
    return file


def open_task(path: PathLike, env: Any = None, **changes: Any) -> Task:
    """The task of a run folder or a policy file. `env` stands in for the saved id, as a function must."""
    path = Path(path).expanduser()
    if (path / CONFIG).is_file():
        folder, saved = path, notes(Config.read(path / CONFIG))
    else:
        path = policy_file(path)
        folder, saved = path.parent, storage.load(path, "policy")["notes"]
        folder = folder.parent if (folder.parent / CONFIG).is_file() else folder  # a snapshot
    try:
        env_id, shaping = saved["env"], {name: value for name, value in saved["task"].items() if name in _SHAPING}
        shaping["backend"] = "envpool" if saved["task"].get("backend") == "envpool" else "auto"
    except (KeyError, AttributeError) as error:
        raise FormatError(f"{path} does not say which environment it was trained on.") from error
    if relative := paths.RelativePaths.read(saved.get(paths.KEY), path):
        shaping = relative.find(shaping, folder if (folder / CONFIG).is_file() else None)
    settings = validate_common(merge([shaping, changes]))
    return Task(trusted(env_id, settings.env_args, folder) if env is None else env, settings)


def trusted(env_id: str | None, env_args: Mapping[str, Any], folder: Path) -> str:
    """A saved id, unless making it could import a module that came with the run."""
    if not isinstance(env_id, str):
        raise UsageError(
            f"The run in {folder} was given its environment as an object, which is not saved. "
            "In Python, hand it over again as env=."
        )
    for name in (env_id, *env_args.values()):  # some environments wrap another, which an argument names
        refuse_code_from(folder, name)
    return env_id


def refuse_code_from(folder: Path, name: Any) -> None:
    """Refuse a `module:Name` whose module came with the run."""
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
