"""The results as Markdown. Each table replaces what lies between its pair of markers in the page."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from statistics import geometric_mean, median
from typing import Any

from benchmarks.speed import marks
from benchmarks.speed.players import ENTRANTS
from benchmarks.speed.scaling import LONG_RUNS, TENFOLD
from benchmarks.speed.throughput import BACKEND_SIZES
from benchmarks.speed.workloads import COMPARED, RACES, WORKLOADS

Records = dict[str, Any]
_UNMEASURED = "Not measured."


def figure(value: float) -> str:
    """Three significant digits, with k for thousands and M for millions."""
    value = float(f"{value:.3g}")
    scale, suffix = (1e6, "M") if value >= 1e6 else (1e3, "k") if value >= 1e3 else (1, "")
    return f"{value / scale:.3g}{suffix}"


def _spread(values: Sequence[float]) -> str:
    ends = f" ({figure(min(values))} to {figure(max(values))})"
    return figure(median(values)) + ends * (len(values) > 1)


def _table(head: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    if not (rows := list(rows)):
        return _UNMEASURED
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [head, ["---"] * len(head), *rows])


def _machine(records: Records) -> str:
    if not (machine := records.get("machine")):
        return _UNMEASURED
    versions = [*map(" ".join, machine["versions"].items()), *(pin.replace("==", " ") for pin in machine["peers"])]
    limit = f" Large float32 matrix products run at {figure(records['gflops'])} GFLOP/s." if "gflops" in records else ""
    hardware = f"{machine['processor']}, {machine['cores']} cores, {machine['gigabytes']} GB."
    return f"{hardware}{limit}\n\nVersions: {', '.join(versions)}."


def _throughput(workload: str, records: Records) -> str:
    found = {name: records[key] for name in ENTRANTS if (key := f"{workload}/{name}") in records}
    rates = {name: median(record["rates"]) for name, record in found.items() if isinstance(record, dict)}
    limit = records.get("gflops", 0) * 1e9 / WORKLOADS[workload].flops_per_step
    head = ["library", "steps a second", "Tropism's ratio", "of the limit", "threads", "start-up, s", "peak MB"]
    rows = []
    for name, record in found.items():
        entrant = ENTRANTS[name]
        if name not in rates:
            rows.append([entrant.title, record, *[""] * (len(head) - 2)])
            continue
        ratio = figure(rates["tropism"] / rates[name]) if "tropism" in rates and not entrant.ours else ""
        share = f"{figure(100 * rates[name] / limit)}%" if limit else ""
        costs = (
            record["threads"] or "its own choice",
            f"{record['start_seconds']:.1f}",
            f"{record['peak_megabytes']:.0f}",
        )
        rows.append([entrant.title, _spread(record["rates"]), ratio, share, *costs])
    notes = [f"The arithmetic limit is {figure(limit)} steps a second."] if limit and rows else []
    for name, how in ("tropism-python", "On Python environments"), ("tropism-module", "With a user's modules"):
        if name in rates and "sb3" in rates:
            notes.append(f"{how}, Tropism is {figure(rates[name] / rates['sb3'])} times as fast as Stable-Baselines3.")
    return "\n\n".join(filter(None, [_table(head, rows), "\n".join(notes)]))


def _median_is_a_bound(runs: list[dict[str, Any]]) -> bool:
    """A run that ended short of the mark needs more than its seconds, which may or may not move the median."""
    at_worst = median(run["seconds"] if run["reached"] else float("inf") for run in runs)
    return at_worst > median(run["seconds"] for run in runs)


def _ratio(value: float, too_low: bool, too_high: bool) -> str:
    return "unknown" if too_low and too_high else "more than " * too_low + "less than " * too_high + figure(value)


def _marks(records: Records) -> str:
    rows, ratios = [], []
    for name, race in RACES.items():
        ours, theirs = sides = [marks.runs(records, name, library) for library in ("tropism", "sb3")]
        row = [race.title, f"{race.mark:g}"]
        for runs in sides:
            if not runs:
                row += ["not measured", "", ""]
                continue
            seconds = "more than " * _median_is_a_bound(runs) + _spread([run["seconds"] for run in runs])
            reached = f"{sum(run['reached'] for run in runs)} of {len(runs)}"
            row += [seconds, figure(median(run["steps"] for run in runs)), reached]
        if ours and theirs:
            ratio = median(run["seconds"] for run in theirs) / median(run["seconds"] for run in ours)
            ratios.append((ratio, _median_is_a_bound(theirs), _median_is_a_bound(ours)))
        if ours or theirs:
            rows.append([*row, _ratio(*ratios[-1]) if ours and theirs else ""])
    head = ["task", "mark", "Tropism, s", "steps", "reached", "Stable-Baselines3, s", "steps", "reached", "ratio"]
    if len(ratios) < len(RACES):
        return _table(head, rows)
    values, too_low, too_high = zip(*ratios)
    mean = _ratio(geometric_mean(values), any(too_low), any(too_high))
    return f"{_table(head, rows)}\n\nThe geometric mean of the ratios is {mean}."


def _backends(records: Records) -> str:
    rows = [
        [
            size,
            *map(_spread, (rates["sync"], rates["process"])),
            figure(median(rates["process"]) / median(rates["sync"])),
        ]
        for size in BACKEND_SIZES
        if (rates := records.get(f"backends/{size}"))
    ]
    return _table(["environments", "`sync`, steps a second", "`process`, steps a second", "ratio"], rows)


def _startup(records: Records) -> str:
    if not (times := records.get("startup")):
        return _UNMEASURED
    rows = [['`python -c "import torch"`', _spread(times["import"]), ""]]
    for cache in "warm", "cold":
        more = median(times[cache]) - median(times["import"])
        rows.append([f"`tropism train ppo CartPole-v1 --stop-at 475`, {cache}", _spread(times[cache]), f"{more:.1f}"])
    return _table(["command", "seconds", "more than the import"], rows)


def _tenfold(records: Records) -> str:
    rows = []
    for name, (workload, *runs) in TENFOLD.items():
        if times := records.get(f"tenfold/{name}"):
            sizes = [next(iter(changes.values()), count * WORKLOADS["wide"].rollout_size) for count, changes in runs]
            ratio = figure(median(times["large"]) / median(times["small"]))
            grown = f"{name}, {sizes[0]:,} to {sizes[1]:,}"
            rows.append([grown, workload, _spread(times["small"]), _spread(times["large"]), ratio])
    return _table(["what grows", "workload", "seconds before", "seconds after", "ratio"], rows)


def _memory(records: Records) -> str:
    rows = [
        [workload, figure(record["steps"]), *(f"{record['megabytes'][part]:.1f}" for part in (0, 4, -1))]
        for workload in LONG_RUNS
        if (record := records.get(f"memory/{workload}"))
    ]
    return _table(["workload", "steps", "MB after a tenth", "halfway", "at the end"], rows)


TABLES: dict[str, Callable[[Records], str]] = {
    "machine": _machine,
    **{workload: partial(_throughput, workload) for workload in COMPARED},
    "backends": _backends,
    "marks": _marks,
    "startup": _startup,
    "tenfold": _tenfold,
    "memory": _memory,
}


def as_text(records: Records) -> str:
    tables = {name: table(records) for name, table in TABLES.items()}
    return "".join(f"\n## {name}\n\n{text}\n" for name, text in tables.items() if text != _UNMEASURED)


def fill(page: str, records: Records) -> str:
    """The page, with what lies between each `<!-- speed:NAME -->` and the next `<!-- /speed -->` brought up to date."""
    return re.sub(
        r"(<!-- speed:(\w+) -->).*?(<!-- /speed -->)",
        lambda found: f"{found[1]}\n\n{TABLES[found[2]](records)}\n\n{found[3]}",
        page,
        flags=re.DOTALL,
    )
