"""What a comparison found, as tables for the terminal and the page, and as CSV files."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from tropism import storage
from tropism.experiments.estimates import Estimate, bootstrap, interquartile_mean, probability_of_improvement
from tropism.experiments.results import RunGroup


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""


class Standings:
    """The groups that have scores, best first, and how each fares against each one below it."""

    def __init__(self, groups: Iterable[RunGroup]) -> None:
        scored = [(group, bootstrap(interquartile_mean, group.scores)) for group in groups if len(group.scores)]
        self.ranked = sorted(scored, key=lambda pair: -pair[1].value)
        self.pairs = [
            (first.name, second.name, bootstrap(probability_of_improvement, first.scores, second.scores))
            for (first, _), (second, _) in combinations(self.ranked, 2)
        ]

    def tables(self) -> list[Table]:
        scores = [
            [group.name, str(len(group.scores)), *_shown(estimate, ".5g"), f"{steps:,.0f}", f"{seconds:,.1f}"]
            for group, estimate in self.ranked
            for steps, seconds in [_cost(group)]
        ]
        note = "Return is the interquartile mean of the runs' scores. Steps and training seconds are medians."
        if len({group.config.settings.steps for group, _ in self.ranked}) > 1:
            note += " The budgets differ: --steps gives every algorithm the same."
        if any(len(group.scores) < 10 for group, _ in self.ranked):
            note += " With fewer than ten seeds, bootstrap intervals tend to be too narrow."
        chances = [[f"{first} beats {second}", *_shown(estimate, ".2f")] for first, second, estimate in self.pairs]
        meaning = "How often a run of the first scores more than a run of the second. A tie counts as half."
        tables = [
            Table(["", "runs", "return", "95% interval", "steps", "seconds"], scores, note),
            Table(["", "probability", "95% interval"], chances, meaning),
        ]
        return [table for table in tables if table.rows]

    def write_csv(self, folder: Path, failures: Mapping[tuple[str, int], str]) -> None:
        runs: list[Sequence[Any]] = [
            (group.name, run.config.settings.seed, run.score.mean_return, run.steps, run.seconds, "")
            for group, _ in self.ranked
            for run in group.runs
            if run.score
        ]
        runs += [(name, seed, "", "", "", error.partition("\n")[0]) for (name, seed), error in failures.items()]
        summary = [(group.name, len(group.scores), *_cells(found), *_cost(group)) for group, found in self.ranked]
        pairs = [(first, second, *_cells(estimate)) for first, second, estimate in self.pairs]
        _write(folder / "runs.csv", "name,seed,score,steps,train_seconds,error", runs)
        _write(folder / "summary.csv", "name,runs,iqm,low,high,steps,train_seconds", summary)
        _write(folder / "improvement.csv", "first,second,probability,low,high", pairs)


def _cost(group: RunGroup) -> tuple[float, float]:
    scored = [run for run in group.runs if run.score]
    return median(run.steps for run in scored), median(run.seconds for run in scored)


def _shown(estimate: Estimate, style: str) -> list[str]:
    value, low, high = (format(float(number), style) for number in estimate)
    return [value, "" if np.isnan(estimate.low) else f"{low} to {high}"]


def _cells(estimate: Estimate) -> list[float | str]:
    return ["" if np.isnan(number) else float(number) for number in estimate]


def _inert(cell: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front. Numbers keep their signs."""
    if not isinstance(cell, str):
        return cell
    text = cell.replace("\r", " ")  # csv leaves a bare return unquoted, ending the row
    text = text.encode(errors="replace").decode()
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _write(path: Path, header: str, rows: Iterable[Sequence[Any]]) -> None:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([header.split(","), *(map(_inert, row) for row in rows)])
    storage.write_text(path, text.getvalue())
