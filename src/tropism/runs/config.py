"""What a run was asked to do: the objects that it was handed, its config file, and `config.yaml`."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from tropism import storage
from tropism.errors import FormatError, UsageError
from tropism.learners.protocol import OptimizerFactory
from tropism.learners.registry import Algo
from tropism.migrations import upgrade_settings
from tropism.runs import paths, yaml_file
from tropism.runs.paths import RelativePaths
from tropism.runs.validation import validate, validate_stored
from tropism.settings import NOT_SAVED, Settings

AUTO = "auto"
"""In place of a learner's name."""
_HEADER = ("format", "algo", "env", "objects", "why", "score_to_beat", "scored_over", paths.KEY)


@dataclass(frozen=True)
class Objects:
    """What a user may hand to a run that no file can hold."""

    eval_env: Any = None
    encoder: nn.Module | None = None
    network: nn.Module | None = None
    critic: nn.Module | None = None
    optimizer: OptimizerFactory | None = None
    demonstrations: Any = None  # where they are not named by the setting

    def __post_init__(self) -> None:
        for name in ("encoder", "network", "critic"):
            if not isinstance(module := getattr(self, name), nn.Module | None):
                raise UsageError(
                    f"{name} must be an instance of torch.nn.Module, or 'module:function', not {module!r}."
                )
        if self.optimizer is not None and not callable(self.optimizer):
            raise UsageError(
                "optimizer must be a function from parameters to an optimiser, such as "
                f"`lambda parameters: torch.optim.SGD(parameters, lr=0.01)`, "
                f"not an instance of {type(self.optimizer).__name__}."
            )

    @classmethod
    def among(cls, settings: dict[str, Any], eval_env: Any, optimizer: Any, **modules: Any) -> "Objects":
        """Part objects from names. A module's name, and a name or a path of demonstrations, is left in `settings`."""
        settings |= {keyword: name for keyword, name in modules.items() if isinstance(name, str)}
        modules = {keyword: module for keyword, module in modules.items() if keyword not in settings}
        is_a_name = isinstance(settings.get("demonstrations"), str | os.PathLike | None)
        demonstrations = None if is_a_name else settings.pop("demonstrations")
        return cls(eval_env, optimizer=optimizer, demonstrations=demonstrations, **modules)

    def modules(self) -> list[nn.Module]:
        return [module for module in (self.encoder, self.network, self.critic) if module is not None]

    def given(self) -> tuple[str, ...]:
        return tuple(field.name for field in fields(self) if getattr(self, field.name) is not None)


class Chance(NamedTuple):
    """The score of a policy that has learnt nothing. If its episode had not ended, that is over `steps`."""

    score: float
    steps: int | None = None

    def over(self, length: float) -> float:
        """In an episode that lasts at least this long."""
        return self.score * max(length / self.steps, 1) if self.steps else self.score


class Choice(NamedTuple):
    """`auto`'s account of its choice, and what the run must beat."""

    why: tuple[str, ...] = ()
    chance: Chance | None = None


@dataclass(frozen=True)
class Config:
    algo: str  # a built-in learner's name, or module:Class
    env: str | None  # None where it was given as a function or a vector environment
    settings: Settings
    objects: tuple[str, ...] = ()  # the keywords that held objects, which must be handed over again to resume
    relative_paths: RelativePaths | None = None
    typed: Mapping[str, Any] = field(default_factory=dict)  # settings as stored, where their paths had to be found
    choice: Choice = field(default_factory=Choice)

    def stored(self) -> dict[str, Any]:
        """The settings as they go into files: with paths as they were typed, so that the run can move again."""
        wrappers = tuple(NOT_SAVED if callable(wrapper) else wrapper for wrapper in self.settings.wrappers)
        return {**dict(self.settings), "wrappers": wrappers, "opponents": self.settings.stored_opponents, **self.typed}

    def text(self) -> str:
        for name, value in self.settings.env_args.items():
            if not yaml_file.survives(value):
                raise UsageError(
                    f"env_args[{name!r}], a {type(value).__name__}, cannot be saved in config.yaml. Use plain numbers, "
                    "text and lists, or give a function that makes the environment."
                )
        header: dict[str, Any] = {"algo": self.algo, "env": self.env}
        if self.choice.why:
            header["why"] = list(self.choice.why)
        if chance := self.choice.chance:
            header |= {"score_to_beat": chance.score} | ({"scored_over": chance.steps} if chance.steps else {})
        if self.objects:
            header["objects"] = list(self.objects)
        if self.relative_paths:
            header[paths.KEY] = self.relative_paths.model_dump()
        values = {name: list(value) if isinstance(value, tuple) else value for name, value in self.stored().items()}
        for name in values.keys() - Settings.model_fields.keys():
            if name in _HEADER or not yaml_file.survives(values[name]):
                raise UsageError(
                    f"{self.algo}'s setting {name!r} cannot be saved in config.yaml. A setting holds plain numbers, "
                    f"text and lists, and is not called {', '.join(_HEADER)}."
                )
        return yaml_file.dump(header | values | {"format": storage.FORMAT})  # a file cut short lacks its last line

    @classmethod
    def read(cls, path: Path, learner: Algo | None = None, **changes: Any) -> "Config":
        """A run's saved config. Presets do not apply, since it holds every setting.

        It imports nothing. The settings of a user's own learner are checked only if that is given as `learner`.
        """
        file = ConfigFile.read(path)
        algo, env, objects = file.header.get("algo"), file.header.get("env"), file.header.get("objects") or []
        if algo == AUTO:
            raise UsageError(
                f"The run in {path.parent} is still choosing its learner. `tropism resume` goes on with it."
            )
        whole = "format" in file.header and isinstance(algo, str) and isinstance(env, str | None)
        if not whole or not isinstance(objects, list):
            raise FormatError(f"{path} is cut short, or not a run's config: it needs algo, env and format.")
        origins = {name: origin for name, origin in file.origins.items() if name not in changes}
        values = file.values | changes
        settings = validate(learner, values, origins) if learner else validate_stored(str(algo), values, origins)
        mark, over = file.header.get("score_to_beat"), file.header.get("scored_over")
        chance = Chance(mark, over if isinstance(over, int) else None) if isinstance(mark, float) else None
        choice = Choice(tuple(map(str, file.header.get("why") or ())), chance)
        return cls(str(algo), env, settings, tuple(map(str, objects)), file.relative_paths, file.typed, choice)


@dataclass
class ConfigFile:
    """A file of settings, written by a run or by hand."""

    header: dict[str, Any] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)  # each value's file and line
    relative_paths: RelativePaths | None = None
    typed: dict[str, Any] = field(default_factory=dict)  # as in `Config`

    @classmethod
    def read(cls, path: Path) -> "ConfigFile":
        document, file = yaml_file.read(path), cls()
        if not isinstance(document.value, dict | None):
            raise UsageError(f"{path}, line 1: write one `name: value` on each line, with a space after the colon.")
        for key, value in (document.value or {}).items():
            name, origin = str(key).strip().replace("-", "_"), f"{path}, line {document.lines[key]}"
            if name in file.origins:
                raise UsageError(f"{origin}: {name!r} is set a second time. Keep one.")
            (file.header if name in _HEADER else file.values)[name] = value
            file.origins[name] = origin
        storage.check_format(path, file.header.get("format", storage.FORMAT))
        if "format" in file.header:
            file.values = upgrade_settings(file.values, file.header["format"], str(file.header.get("algo")))
        file.relative_paths = RelativePaths.read(file.header.get(paths.KEY), path)
        if file.relative_paths:
            found = file.relative_paths.find(file.values, path.parent)
            file.values, file.typed = found, {name: v for name, v in file.values.items() if v != found[name]}
        return file


def merge(layers: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Later layers win, and within a dict such as `env_args` they win key by key."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for name, value in layer.items():
            both = isinstance(value, dict) and isinstance(merged.get(name), dict)
            merged[name] = merged[name] | value if both else value
    return merged
