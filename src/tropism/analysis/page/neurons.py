"""The page's comparison of units with neurons, or of muscles with EMG."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from tropism.analysis import html
from tropism.analysis.comparison import Comparison, Estimate
from tropism.analysis.page import figures

_WORDS = {  # the heading, the model, and one of the things recorded
    "hidden": ("Comparison with recorded neurons", "Policy's units", "neuron"),
    "activation": ("Comparison with EMG", "Policy's muscles", "channel"),
}
_CONTROLS = {
    "kinematics": "Target's kinematics",
    "basis": "Smooth basis",
    "observations": "Observations",
    "untrained": "Untrained network",
    "shuffled": "Shuffled",
}
_FLOOR = -0.25  # a lower R^2 is drawn here


def comparison(found: Comparison, activity: str, has_failed: bool, dt: float | None) -> list[str]:
    title, model, item = _WORDS[activity]
    names = {"model": model} | {name: words for name, words in _CONTROLS.items() if name in found.scores}
    verdict = html.notice(found.verdict, is_bad=not found.beats_controls)
    if has_failed:
        verdict = html.notice("The task was not learnt, so no score below is evidence for this network as a model.")
    rows = [
        [words, _cell(*found.overall[name]), _number(found.scores[name].cca), _number(found.scores[name].procrustes)]
        for name, words in names.items()
    ]
    caption = (
        f"R² of a linear readout on conditions left out of its fit, overall with 95% intervals, and for each {item} "
        f"beside the best control's. 1 is a perfect account, and 0 is none. Scores under {_FLOOR} are drawn there."
    )
    rivals = {name: words for name, words in names.items() if name != "shuffled"}
    numbers = [str(k) for k in range(len(found.by_neuron["model"].value))]
    return [
        html.heading(title),
        verdict,
        html.figure(_scores(found, names, item), caption),
        *figures.gaps(found.missing, dt, "recorded samples", f"{item}s"),
        html.table(["Predictor", "Ridge R² (95% interval)", "CCA", "Procrustes R²"], rows),
        html.paragraph("Ridge R² in each condition, with 95% intervals over stretches of time:"),
        _table("Condition", found.conditions, found.by_condition, rivals),
        html.folded(f"Ridge R² of each {item}", _table(f"{item.title()} (from 0)", numbers, found.by_neuron, rivals)),
    ]


def _number(value: float, places: int = 3) -> str:
    return f"{value:.{places}f}" if np.isfinite(value) else "none"


def _cell(value: float, low: float, high: float, places: int = 3) -> str:
    return _number(value) + (f" ({low:.{places}f} to {high:.{places}f})" if np.isfinite(low) else "")


def _table(kind: str, rows: Sequence[str], scores: Mapping[str, Estimate], names: Mapping[str, str]) -> str:
    columns = [[_cell(value, low, high, 2) for value, low, high in zip(*scores[name])] for name in names]
    return html.table([kind, *names.values()], zip(rows, *columns))


def _scores(found: Comparison, names: Mapping[str, str], item: str) -> Figure:
    canvas, (overall, each) = html.panels(1, 2, 3.8)
    for row, name in enumerate(names):
        colour = "C3" if name == "model" else "0.35"
        value, *interval = np.maximum(found.overall[name], _FLOOR)
        conditions = np.maximum(found.by_condition[name].value, _FLOOR)
        dots = overall.plot(conditions, np.full(len(conditions), row + 0.22), "|", color=colour, alpha=0.6)[0]
        overall.plot(interval, [row, row], color=colour)
        overall.plot(value, row, "o", color=colour)
    overall.legend([dots], ["one condition"], frameon=False, fontsize=9, loc="lower right")
    overall.set_yticks(range(len(names)), names.values())
    overall.set(xlabel="R²", ylim=(len(names) - 0.4, -0.5))

    points = np.maximum([found.by_neuron[name].value for name in (found.best_control, "model")], _FLOOR)
    each.plot(*[[np.nanmin(points), np.nanmax(points)]] * 2, color="0.6", lw=1)
    each.plot(*points, "o", color="C3", ms=4, alpha=0.6)
    each.set(xlabel=f"{names[found.best_control]}: R² of each {item}", ylabel=names["model"], aspect="equal")
    return canvas
