"""Tuned settings, kept as data in `presets/*.yaml`.

Each file is a list of entries, `{when: {...}, set: {...}}`. An entry applies if all of its conditions hold: `algo`
and `env` (a glob, or a list of them), the traits `recurrent`, `images`, `continuous` and `curiosity` (a truth value,
or for curiosity a name), `own_modules` (whether the user gave an encoder, network or critic), and what a built-in task
says of itself in `Task.facts` (a truth value, or the least count). Entries that ask for neither `env` nor such a fact
apply first, then the rest, each by file name and then in order. `per: {SETTING: [VALUE, FACT]}` sets their product.
"""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from tropism.runs import yaml_file

_FOLDER = Path(__file__).parents[1] / "presets"
_GENERAL = {"algo", "recurrent", "images", "continuous", "curiosity", "own_modules"}


@cache
def entries() -> list[dict[str, Any]]:
    found = [entry for path in sorted(_FOLDER.glob("*.yaml")) for entry in yaml_file.read(path).value or ()]
    return sorted(found, key=lambda entry: not entry["when"].keys() <= _GENERAL)


def matching(facts: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The settings of each entry that applies, in order. A condition on something not among the facts fails."""
    return [
        entry["set"] | {name: value * facts[fact] for name, (value, fact) in entry.get("per", {}).items()}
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
