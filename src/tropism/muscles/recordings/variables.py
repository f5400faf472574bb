"""Choosing among the variables and fields of a file of arrays, by FILE:VARIABLE, `columns` and `ignore`."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tropism.errors import UsageError, reads_as_before, refuse_ambiguous, suggest
from tropism.muscles.recordings.columns import find_label
from tropism.muscles.recordings.conditions import joined
from tropism.muscles.recordings.labels import FRAME_NAME, role_of, split_label, with_unit_of
from tropism.muscles.recordings.reading import Reading, is_place
from tropism.muscles.recordings.series import Series


def describes(key: Any) -> bool:
    """Whether a variable of this name says when the data were sampled or what they are called, and is not data."""
    return role_of(str(key)) in ("time", "rate", "condition") or split_label(str(key))[0] == "dt"


def counts_frames(key: Any, value: Any) -> bool:
    """Whether a variable holds the frames' numbers: in one vector, or in a list with one for each condition."""
    if reads_as_before() or not FRAME_NAME.fullmatch(split_label(str(key))[0]):
        return False
    vectors = value if isinstance(value, list) else [value]
    return all(isinstance(x, np.ndarray) and x.dtype.kind in "iuf" and x.size in x.shape for x in vectors)


def _about(node: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in node.items() if describes(key) or counts_frames(key, value)}


def names_in(node: Any) -> Iterator[str]:
    """The names of all variables, fields and columns of tables, at any depth."""
    if isinstance(node, Mapping) or hasattr(node, "columns"):
        yield from map(str, node)
    if isinstance(node, Mapping | list | tuple):
        for item in node.values() if isinstance(node, Mapping) else node:
            yield from names_in(item)


def relabelled(node: Any, reading: Reading, where: str) -> Any:
    """Variables under the names that `columns` gives them, without those that `ignore` names."""
    known = list(dict.fromkeys(names_in(node)))
    wanted = [("columns", column) for _, column in reading.labelled_columns] + [("ignore", c) for c in reading.ignore]
    for setting, name in wanted:
        if not is_place(name) and all(find_label(name, [key]) is None for key in known):
            raise UsageError(
                f"`{setting}` names {name!r}, and {where} has no such variable.{suggest(str(name), known)} "
                f"It has {joined(known)}. The columns of an array go by their numbers, from 0."
            )
    return _relabelled(node, reading, where) if wanted else node


def _relabelled(node: Any, reading: Reading, where: str) -> Any:
    if isinstance(node, list | tuple):
        return [_relabelled(item, reading, where) for item in node]
    if not isinstance(node, Mapping):
        return node
    node = {key: value for key, value in node.items() if all(find_label(c, [str(key)]) is None for c in reading.ignore)}
    for label, column in reading.labelled_columns:
        if label and describes(label) and (key := _key(column, node)) is not None:
            others = {k: v for k, v in node.items() if k != key and not _same_role(str(k), label)}
            node = others | {with_unit_of(str(key), label): node[key]}
    return {key: _relabelled(value, reading, where) for key, value in node.items()}


def _same_role(key: str, label: str) -> bool:
    return describes(key) and (role_of(key) == "condition") == (role_of(label) == "condition")


def _key(wanted: Any, node: Mapping[Any, Any]) -> Any:
    place = None if is_place(wanted) else find_label(wanted, [str(key) for key in node])
    return None if place is None else list(node)[place]


def side_by_side(node: Any, reading: Reading, where: str) -> Any:
    """The vectors that `columns` names as data, joined into one table wherever they stand together."""
    wanted = [(label, c) for label, c in reading.labelled_columns if not (is_place(c) or (label and describes(label)))]
    if wanted and isinstance(node, list | tuple):
        return [side_by_side(item, reading, where) for item in node]
    if not (wanted and isinstance(node, Mapping)):
        return node
    about = _about(node)
    keys = [_key(column, node) for _, column in wanted]
    if all(key is None for key in keys):
        holders = {k: v for k, v in node.items() if find_label(wanted[0][1], list(set(names_in(v)))) is not None}
        return about | {key: side_by_side(value, reading, where) for key, value in holders.items()}
    vectors: list[Any] = [node.get(key) for key in keys]
    try:
        values = np.stack([np.atleast_1d(np.squeeze(vector)) for vector in vectors], axis=1).astype(np.float64)
        if values.ndim != 2 or None in keys:
            raise ValueError("not vectors")
    except (ValueError, TypeError) as error:
        raise UsageError(
            f"`columns` names {joined(str(column) for _, column in wanted)}, which are not vectors of one length in "
            f"{where}. Choose an array with FILE:VARIABLE, or one for each axis with {{x: FILE:X, y: FILE:Y}}."
        ) from error
    labels = tuple(with_unit_of(str(key), label) if label else str(key) for (label, _), key in zip(wanted, keys))
    return {key: value for key, value in about.items() if key not in keys} | {"data": Series("", values, None, labels)}


def narrowed(node: Any, variable: str, where: str) -> Any:
    """Only `variable`, and what describes it. It is a name, a struct's field, or a path such as "S.*.hand"."""
    if not isinstance(node, Mapping):
        raise UsageError(f"{where} holds one unnamed array, so it has no variable {variable!r}.")
    path = [variable] if variable in node else variable.split(".")
    if len(path) == 1 and variable not in node:
        holders = [key for key in node if not describes(key) and _along(node[key], path) is not None]
        path = [*holders[:1], variable]
        if holders[1:]:
            refuse_ambiguous(
                f"{where} has {variable!r} in each of {joined(holders)}. Write FILE:{holders[0]}.{variable} for the "
                f"first, or FILE:*.{variable} for a condition from each."
            )
    if (found := _along(node, path)) is None:
        raise UsageError(
            f"{where} has no variable {variable!r}.{suggest(path[-1], names_in(node))} It has {joined(map(str, node))}."
            " A field is chosen as FILE:STRUCT.FIELD."
        )
    return found


def _along(node: Any, path: list[str]) -> Any:
    """The tree with only the branches that `path` follows. None if there are none."""
    if not path:
        return node
    if isinstance(node, list):
        items = [_along(item, path) for item in node]
        return items if items and all(item is not None for item in items) else None
    if not isinstance(node, Mapping):
        return None
    keys = [key for key in node if key == path[0] or (path[0] == "*" and not describes(key))]
    branches = {key: found for key in keys if (found := _along(node[key], path[1:])) is not None}
    about = {key: value for key, value in _about(node).items() if key not in branches}
    # Firing rates may well be called "rate".
    return about | {"data" if describes(key) else key: found for key, found in branches.items()} if branches else None
