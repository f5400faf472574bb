"""Names of conditions, which a task, its files and its arguments each spell in their own way."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar
from unicodedata import normalize

import numpy as np

from tropism.errors import UsageError

Value = TypeVar("Value")
Meaning = tuple[tuple[str, float], ...]  # a name's parts in turn: ("left", 0) for a word, and ("", 90) for a number

_PART = re.compile(
    r"(?P<number>(?:(?<![^\s_=(])[+-])?(?:\d+(?:[.,]\d+)?|(?<!\w)\.\d+)(?:e[+-]?\d+)?)(?:\s*(?:°|deg(?:rees)?\b))?"
    r"|(?P<gap>[\s_]+|(?<=\w)-(?=\w))"
    r"|[^\W\d_]+|."
)


def spelt(label: Any) -> str:
    """A name as text. A whole number keeps every digit, and any other keeps six, as the built-in tasks' names do."""
    if isinstance(label, int | float | np.integer | np.floating):
        return str(int(label)) if float(label).is_integer() else f"{label:g}"
    return (label.decode(errors="replace") if isinstance(label, bytes) else str(label)).strip()


def meaning(label: Any) -> Meaning:
    """What every spelling of a name shares: "Reach 90.0" and "reach_090" give the same. Numbers sort by size."""
    text = normalize("NFKC", spelt(label)).casefold().replace("\N{MINUS SIGN}", "-")
    parts = [part for part in _PART.finditer(text) if not part["gap"]]
    return tuple(
        ("", float(spelt(float(part["number"].replace(",", "."))))) if part["number"] else (part[0], 0.0)
        for part in parts
    )


def name_order(name: str) -> tuple[Meaning, str]:
    """A key to sort by, since the order in which conditions first came up differs from session to session."""
    return meaning(name), name


def joined(names: Iterable[str], most: int = 12) -> str:
    names = list(names)
    return ", ".join(names[:most]) + (", ..." if names[most:] else "") or "none"


def find_condition(label: Any, known: Sequence[str]) -> str | None:
    """The one of `known` that `label` names, however it is spelt. None if there is none, or more than one."""
    if isinstance(label, str) and label in known:
        return str(label)
    wanted = meaning(label)
    alike = [name for name in known if meaning(name) == wanted]
    return alike[0] if len(alike) == 1 else None


def choose_conditions(labels: Any, known: Iterable[str], argument: str) -> list[str]:
    """One name or several, as `known` spells them. `argument` is what the user gave them as."""
    known, chosen = list(known), []
    for label in [labels] if np.isscalar(labels) else labels:
        if (name := find_condition(label, known)) is None:
            raise UsageError(
                f"There is no condition {spelt(label)!r}, which `{argument}` names. The conditions are {joined(known)}."
            )
        chosen.append(name)
    return chosen


def for_each_condition(values: Mapping[Any, Value], known: Iterable[str], argument: str) -> list[Value]:
    """Values that were given by name, in the order of `known`."""
    known = list(known)
    names = choose_conditions(list(values), known, argument)
    for name in known:
        if names.count(name) != 1:
            raise UsageError(f"`{argument}` has {names.count(name)} entries for condition {name!r}. Give it one.")
    by_name = dict(zip(names, values.values()))
    return [by_name[name] for name in known]


def pair_by_distinct_parts(names: Sequence[str], known: Sequence[str]) -> list[str] | None:
    """Pair m1_left and m1_right with kin_right and kin_left. None unless every name on both sides finds its partner."""
    ours, theirs = _distinct_parts(names), _distinct_parts(known)
    if len(set(ours)) < len(ours) or sorted(ours) != sorted(theirs):
        return None
    return [known[theirs.index(parts)] for parts in ours]


def _distinct_parts(names: Sequence[str]) -> list[Meaning]:
    """Each name without the beginning and the ending that they all have."""
    meanings = [meaning(name) for name in names]
    for end, rest in ((0, slice(1, None)), (-1, slice(-1))):
        while all(len(parts) > 1 for parts in meanings) and len({parts[end] for parts in meanings}) == 1:
            meanings = [parts[rest] for parts in meanings]
    return meanings
