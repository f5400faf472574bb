"""The results as tables and as a chart. A run has a `score`, its `cpu_minutes` and a `curve`."""

from pathlib import Path
from statistics import fmean

import numpy as np

from benchmarks.long_runs import Results, write_tables
from benchmarks.off_policy.cases import ABLATED, ABLATIONS, CASES, EXPLORING, LOCOMOTION, PUBLISHED, Case
from benchmarks.speed.environments import ROOT
from benchmarks.speed.tables import table

_PUBLISHED_STEPS = (100_000, 300_000)
_NOT_RUN = "not run"


def _short(case: Case) -> str:
    return case.task.rpartition("-v")[0]


def _shown(score: float | None, case: Case) -> str:
    if score is None:
        return ""
    return f"{score:.0%}" if case.score else f"{score:,.0f}" if abs(score) >= 100 else f"{score:.3g}"


def _published(method: str, case: Case) -> float | None:
    scores = None if case.variant else PUBLISHED[method].get(_short(case))
    return scores[_PUBLISHED_STEPS.index(case.steps)] if scores and case.steps in _PUBLISHED_STEPS else None


def _of(results: Results, case: Case, field: str) -> list:
    return [run[field] for _, run in sorted(results.get(case.name, {}).items()) if field in run]


def _row(results: Results, case: Case) -> list[str]:
    scores, minutes = _of(results, case, "score"), _of(results, case, "cpu_minutes")
    runs = [results.get(case.name, {}).get(str(seed)) for seed in range(case.seeds)]
    seeds = [_shown(run["score"], case) if run else _NOT_RUN for run in runs]
    means = [_shown(fmean(scores), case) if scores else "", f"{fmean(minutes):.1f}" if minutes else ""]
    return [case.task, f"{case.steps // 1000:,}k", "; ".join(seeds), *means]


def _beside_published(results: Results) -> str:
    rows, compared = [], [case for case in CASES if _published("SAC", case) is not None]
    for case in compared:
        rows.append(_row(results, case) + [_shown(_published(method, case), case) for method in PUBLISHED])
        if _short(case) == LOCOMOTION[-1]:
            five = [other for other in compared if _short(other) in LOCOMOTION and other.steps == case.steps]
            whole = all(len(_of(results, other, "score")) == other.seeds for other in five)
            ours = fmean(fmean(_of(results, other, "score")) for other in five) if whole else None
            means = [ours, None, *(fmean(_published(method, other) for other in five) for method in PUBLISHED)]
            rows.append(["**mean of the five**", rows[-1][1], "", *(_shown(mean, case) for mean in means)])
    return table(["task", "steps", "by seed", "Tropism", "CPU minutes", *PUBLISHED], rows)


def _others(results: Results) -> str:
    cases = [case for case in CASES if not case.variant and _published("SAC", case) is None]
    head = ["learner", "task", "steps", "by seed", "mean", "CPU minutes"]
    return table(head, ([f"`{case.algo}`", *_row(results, case)] for case in cases))


def _ablation(results: Results) -> str:
    rows = []
    for name, settings in ABLATIONS.items():
        changed = ", ".join(f"`{key}={value}`" for key, value in settings.items())
        rows.append([name, changed, *(_row(results, case)[2] for case in CASES if case.variant == name)])
    return table(["variant", "setting", *ABLATED], rows)


def _exploring(results: Results) -> str:
    rows = (
        [*_row(results, usual)[:3], f"`{changed.variant}`", _row(results, changed)[2]] for usual, changed in EXPLORING
    )
    return table(["task", "steps", "defaults", "setting", "with that setting"], rows)


def _draw(results: Results, cases: list[Case], path: Path) -> None:
    import matplotlib as mpl
    from matplotlib.figure import Figure

    tasks = list(dict.fromkeys(_short(case) for case in cases))
    with mpl.rc_context({"font.size": 8, "svg.fonttype": "none", "svg.hashsalt": "off-policy"}):
        canvas = Figure(figsize=(9, 4.4), layout="constrained")
        panels, drawn = dict(zip(tasks, canvas.subplots(2, -(-len(tasks) // 2)).flat)), {}
        for case in cases:
            panel, end = panels[_short(case)], case.steps / 1000
            for curve, score in zip(_of(results, case, "curve"), _of(results, case, "score")):
                x = (np.arange(len(curve)) + 0.5) * end / len(curve)
                drawn["Tropism, in training"] = panel.plot(x, curve, color="#1b7f5c", linewidth=0.9, alpha=0.7)[0]
                drawn["Tropism, final policy"] = panel.plot(end, score, "o", color="#1b7f5c", markersize=4)[0]
            for method, marker in zip(PUBLISHED, "xs^D"):
                if (score := _published(method, case)) is not None:
                    style = {"color": "#6b7178", "fillstyle": "none", "markersize": 4}
                    drawn[method] = panel.plot(end * 1.04, score, marker, **style)[0]
            panel.set_title(_short(case), loc="left", fontweight="bold")
            panel.set_xlim(0, 325)
            panel.spines[["top", "right"]].set_visible(False)
        canvas.supxlabel("thousands of steps")
        canvas.legend(drawn.values(), drawn, loc="outside upper center", ncols=len(drawn), frameon=False)
        canvas.savefig(path, metadata={"Date": None})


def write(results: Results) -> None:
    tables = {"published": _beside_published, "others": _others, "ablation": _ablation, "exploring": _exploring}
    write_tables("off-policy", {name: make(results) for name, make in tables.items()})
    _draw(results, [case for case in CASES if _published("SAC", case) is not None], ROOT / "docs" / "off-policy.svg")
