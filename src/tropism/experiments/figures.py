"""The report's plots. Names of runs never enter them: colours stand in, and the page has the key as text."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullFormatter

from tropism.analysis.html import name_panel, panels
from tropism.experiments.estimates import bootstrap, interquartile_mean
from tropism.experiments.results import RunGroup

Colours = Mapping[str, str]

_POINTS = 200  # in a curve
_RETURNS = {"return": "training return", "eval_return": "evaluation return"}
_AXES = {"steps": "steps", "train_seconds": "training seconds"}
_COLUMNS = 4


def colours(groups: Sequence[RunGroup]) -> Colours:
    count = len(groups)
    palette = colormaps["tab10"](range(count)) if count <= 10 else colormaps["turbo"](np.linspace(0.05, 0.95, count))
    return {group.name: to_hex(colour) for group, colour in zip(groups, palette)}


def metrics(groups: Sequence[RunGroup]) -> list[str]:
    return list(dict.fromkeys(name for group in groups for run in group.runs for name in run.columns))


def learning_curves(groups: Sequence[RunGroup], colour: Colours) -> Figure | None:
    """A row for each kind of return, against steps and against seconds. None before the first episode has ended."""
    if not (returns := [name for name in _RETURNS if name in metrics(groups)]):
        return None
    canvas, axes = panels(len(returns), 2, height=3.0, sharex="col", sharey="row")
    for row, metric in zip(axes.reshape(-1, 2), returns):
        row[0].set_ylabel(_RETURNS[metric])
        for panel, against in zip(row, _AXES):
            _draw(panel, groups, colour, metric, against)
    for panel, label in zip(axes[-2:], _AXES.values()):
        panel.set_xlabel(label)
    return canvas


def diagnostic_names(groups: Sequence[RunGroup]) -> list[str]:
    return [name for name in metrics(groups) if name not in (*_RETURNS, *_AXES, "episodes")]


def diagnostics(groups: Sequence[RunGroup], colour: Colours, names: Sequence[str]) -> Figure:
    canvas, axes = panels(-(-len(names) // _COLUMNS), _COLUMNS, height=1.9)
    for panel, name in zip(axes, names):
        _draw(panel, [group for group in groups if name in metrics([group])], colour, name, "steps")
        name_panel(panel, name[:32])
        panel.tick_params(labelsize=8)
    for panel in axes[len(names) :]:
        panel.set_visible(False)
    return canvas


def _draw(panel: Axes, groups: Sequence[RunGroup], colour: Colours, metric: str, against: str) -> None:
    ends = [max(run.latest(against) or 0 for run in group.runs) for group in groups]
    lopsided = max(ends) > 5 * min((end for end in ends if end > 0), default=np.inf)
    for group in groups:
        x, runs = curves(group, metric, against, logarithmic=lopsided)
        if len(x):
            middle, low, high = bootstrap(interquartile_mean, runs, resamples=500)
            panel.plot(x, middle, color=colour[group.name], linewidth=1.4, marker="o" if len(x) == 1 else None)
            panel.fill_between(x, low, high, color=colour[group.name], alpha=0.18, linewidth=0)
    if lopsided:
        panel.set_xscale("log")
    else:
        panel.locator_params(axis="x", nbins=4)
    panel.xaxis.set_major_formatter(EngFormatter(sep="") if against == "steps" else "{x:g}")
    panel.xaxis.set_minor_formatter(NullFormatter())
    panel.grid(alpha=0.25, linewidth=0.5)


def curves(group: RunGroup, metric: str, against: str, logarithmic: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """A group's runs on one grid, [N] and [N, runs].

    A finished run keeps its last value while others go on. The grid ends where the first unfinished run has got to.
    """
    found = [(run, points) for run in group.runs if (points := run.series(metric, against)).size]
    if not found:
        return np.zeros(0), np.zeros((0, 0))
    # The latest quarter does not set the ends: one run's seconds may include compiling the kernels.
    first, last = np.percentile([points[0, [0, -1]] for _, points in found], 75, axis=0, method="higher")
    last = min([points[0, -1] for run, points in found if not run.finished] or [last])
    first = min(first, last)
    spacing = np.geomspace if logarithmic and first > 0 else np.linspace
    grid = spacing(first, last, _POINTS if first < last else 1)
    return grid, np.stack([np.interp(grid, *_binned(points, grid)) for _, points in found], -1)


def _binned(points: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """The mean of the points in each of the grid's cells, so that a long run is averaged and not merely sampled."""
    _, cells, counts = np.unique(np.searchsorted(grid, points[0]), return_inverse=True, return_counts=True)
    return np.stack([np.bincount(cells, row) / counts for row in points])
