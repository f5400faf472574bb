"""Tuned settings, kept as data in `presets/*.yaml`.

Each file is a list of entries, `{when: {...}, set: {...}}`. An entry applies if all of its conditions hold: `algo`
and `env` (a glob, or a list of them), the traits `recurrent`, `images`, `continuous` and `curiosity` (a truth value,
or for curiosity a name), and of a muscle task, `muscles` (the fewest) and `senses_force` (with no delay). Entries with
neither `env` nor `muscles` apply first, then the rest, each by file name and then in order. An entry's `per_muscle`
settings are multiplied by the number of muscles. `own_modules` is whether the user gave an encoder, network or critic.
"""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from tropism.runs import yaml_file

_FOLDER = Path(__file__).parents[1] / "presets"


@cache
def entries() -> list[dict[str, Any]]:
    found = [entry for path in sorted(_FOLDER.glob("*.yaml")) for entry in yaml_file.read(path).value or ()]
    return sorted(found, key=lambda entry: "env" in entry["when"] or "muscles" in entry["when"])


def matching(facts: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The settings of each entry that applies, in order. A condition on something not among the facts fails."""
    return [
        entry["set"] | {name: value * facts["muscles"] for name, value in entry.get("per_muscle", {}).items()}
        for entry in entries()
        if all(name in facts and _holds(wanted, facts[name]) for name, wanted in entry["when"].items())
    ]


def _holds(wanted: Any, fact: Any) -> bool:
    if isinstance(wanted, bool):
        return bool(fact) == wanted
    if isinstance(wanted, int):
        return fact >= wanted
    patterns = wanted if isinstance(wanted, list) else [wanted]
    return fact is not None and any(fnmatchcase(fact, pattern) for pattern in patterns)
