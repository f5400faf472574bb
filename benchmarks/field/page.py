"""A table for each half of the tasks, with its verdict."""

from statistics import geometric_mean, median

from benchmarks.field.tasks import HALVES, LIBRARIES, SEEDS, Field
from benchmarks.long_runs import Results, write_tables
from benchmarks.speed.tables import figure, table


def _of(results: Results, library: str, field: Field, what: str) -> list[float]:
    """Empty until every seed has been run."""
    runs = results.get(f"{library} {field.task}", {})
    return [run[what] for run in runs.values()] if len(runs) == SEEDS else []


def verdict(ours: list[float], theirs: list[float]) -> str:
    """One median is ahead only if it lies beyond all of the other's seeds."""
    return "behind" if median(ours) < min(theirs) else "ahead" if median(ours) > max(theirs) else "level"


def _spread(scores: list[float]) -> str:
    return f"{figure(median(scores))} ({figure(min(scores))} to {figure(max(scores))})" if scores else "not run"


def half(results: Results, fields: list[Field]) -> str:
    rows, verdicts, shares = [], [], []
    for field in fields:
        ours, theirs = (_of(results, library, field, "score") for library in LIBRARIES)
        compared = ["", ""]
        if ours and theirs:
            mine, peers = (median(_of(results, "tropism", field, what)) for what in ("cpu_seconds", "peer_seconds"))
            verdicts.append(verdict(ours, theirs))
            shares.append(mine / peers)
            compared = [verdicts[-1], f"{mine:.0f} against {peers:.0f}"]
        rows.append([field.package, field.task, figure(field.steps), _spread(ours), _spread(theirs), *compared])
    text = table(
        ["package", "task", "the peer's steps", "Tropism, in half", "Stable-Baselines3", "Tropism is", "CPU seconds"],
        rows,
    )
    if len(shares) < len(fields):
        return text
    counts = ", ".join(f"{word} on {verdicts.count(word)}" for word in ("ahead", "level", "behind"))
    return f"{text}\n\nTropism is {counts}, in {geometric_mean(shares):.0%} of the CPU time as a geometric mean."


def write(results: Results) -> None:
    write_tables("field", {name: half(results, fields) for name, fields in HALVES.items()})
