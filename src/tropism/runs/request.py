"""What `auto` was asked to do. It is the `config.yaml` of a run until the learner is chosen."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tropism.capture.trees import leaves
from tropism.errors import UsageError
from tropism.runs import saved, yaml_file
from tropism.runs.config import AUTO, ConfigFile, Objects
from tropism.runs.folder import Folder, settled
from tropism.runs.layout import CONFIG
from tropism.runs.plan import MOVABLE
from tropism.settings import MODULES


@dataclass
class Request:
    env: Any
    given: dict[str, Any]  # the user's settings
    objects: Objects
    display: bool
    progress: bool

    def unsaved(self) -> dict[str, Any]:
        """The settings that no file holds, and that a trial is given again when it goes on."""
        given = {name: self.given.get(name) for name in ("wrappers", "opponents")}
        return {name: value for name, value in given.items() if not yaml_file.survives(_plain(value))}

    def text(self) -> str:
        """The `config.yaml` of a run that is still choosing."""
        values = {name: _plain(value) for name, value in self.given.items()}
        unsaved = [name for name, value in values.items() if not yaml_file.survives(value)]
        env, objects = self.env if isinstance(self.env, str) else None, [*self.objects.given(), *unsaved]
        kept = {name: value for name, value in values.items() if name not in unsaved}
        return yaml_file.dump({"algo": AUTO, "env": env, "objects": objects} | kept)


def is_meant(algo: Any) -> bool:
    return isinstance(algo, str) and algo.lower() == AUTO


def unfinished_request(
    folder: Folder, env: Any, changes: Mapping[str, Any], objects: Objects, display: bool, progress: bool
) -> Request | None:
    """What a run was asked to do, if it was stopped while it was choosing."""
    file = ConfigFile.read(settled(folder.path) / CONFIG)
    if not is_meant(file.header.get("algo")):
        return None
    if missing := [f"{name}=" for name in file.header.get("objects") or () if name not in (*objects.given(), *changes)]:
        raise UsageError(f"This run was given {', '.join(missing)} in Python. Hand them over again to tropism.resume.")
    if refused := changes.keys() - {*MOVABLE, "wrappers", "opponents"}:
        raise UsageError(
            f"This run is still choosing its learner, so {min(refused)} cannot be given yet. Resume it as it is, and "
            "it goes on to the end of its budget."
        )
    saved.refuse_code_from(folder.path, *leaves([file.values.get(name) for name in (*MODULES, "wrappers")]))
    if file.values.get("ray_address") and "ray_address" not in changes:
        raise UsageError(
            "This run used a Ray cluster, and Tropism joins none that a file names: give ray_address again."
        )
    env = saved.trusted(file.header.get("env"), file.values.get("env_args") or {}, folder.path) if env is None else env
    return Request(env, file.values | dict(changes), objects, display, progress)


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else str(value) if isinstance(value, Path) else value
