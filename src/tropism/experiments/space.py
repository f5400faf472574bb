"""A search space: for each setting, a list of choices or a range, as Optuna's distributions."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from tropism.errors import UsageError, require
from tropism.runs import yaml_file
from tropism.runs.config import Config, ConfigFile
from tropism.runs.plan import MOVABLE
from tropism.runs.validation import validate

_USUAL = Path(__file__).with_name("spaces.yaml")
_FIXED = ("steps", "seed", "stop_at", "eval_every", "eval_episodes", "snapshots", "env_args", "backend", *MOVABLE)
_FORMS = "a list of choices such as [32, 64], or a range such as {low: 1e-4, high: 1e-2, log: true}"


def read_space(base: Config, path: Path | None, given: Collection[str]) -> dict[str, Any]:
    """The space in a file, or else the learner's usual one, less the settings that were `given` as flags."""
    if path is None:
        spaces, free = yaml_file.read(_USUAL).value, dict(base.settings).keys() - given
        usual = spaces.get(base.algo, spaces["other"])
        file = ConfigFile(values={name: entry for name, entry in usual.items() if name in free})
    else:
        file = ConfigFile.read(path)
    if not file.values:
        raise UsageError(f"There is nothing to search. In a file for --space, give each setting {_FORMS}.")
    space = {}
    for name, entry in file.values.items():
        try:
            if name in _FIXED:
                raise UsageError(f"{name} must be the same in every trial, so it cannot be searched.")
            if name in given:
                raise UsageError(f"{name} is also fixed by a flag. Keep one of the two.")
            space[name] = _distribution(base, name, entry)
        except UsageError as error:
            raise UsageError(f"{file.origins.get(name, 'The usual search space')}: {error}") from None
    return space


def _distribution(base: Config, name: str, entry: Any) -> Any:
    kinds = require("optuna", "tune").distributions

    def checked(value: Any) -> Any:
        return getattr(validate(base.algo, dict(base.settings) | {name: value}), name)

    if isinstance(entry, list) and entry:  # a study stores only scalars, so layer sizes become text, as in a flag
        values = map(checked, entry)
        return kinds.CategoricalDistribution(list(dict.fromkeys(str(v) if type(v) is tuple else v for v in values)))
    if not isinstance(entry, dict) or entry.keys() - {"log"} != {"low", "high"}:
        raise UsageError(f"{name} should be {_FORMS}.")
    low, high, log = checked(entry["low"]), checked(entry["high"]), entry.get("log", False)
    if {type(low), type(high)} not in ({int}, {float}):
        raise UsageError(f"{name} is not a number, so it takes a list of choices and not a range.")
    if not isinstance(log, bool) or low >= high or (log and low <= 0):
        raise UsageError(f"{name} needs low < high, and log: true or false. With log: true, low must be above 0.")
    return (kinds.IntDistribution if type(low) is int else kinds.FloatDistribution)(low, high, log=log)
