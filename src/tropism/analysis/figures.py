"""The figures of the analysis page. An episode has the same colour in all of them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Circle
from matplotlib.ticker import MaxNLocator

from tropism.analysis.dynamics import FixedPoints
from tropism.analysis.html import name_panel, panels
from tropism.analysis.projections import Projection, Rotations, pca
from tropism.analysis.recording import Recording
from tropism.analysis.sessions import Effect

MOST_PANELS = 12
_MOST_SLOW_POINTS = 10


def colours(recording: Recording) -> list[Any]:
    names = list(dict.fromkeys(recording.conditions))
    palette = colormaps["turbo"](np.linspace(0.06, 0.94, len(names)))
    return [palette[names.index(name)] for name in recording.conditions]


def _lines(panel: Any, recording: Recording, x: np.ndarray, y: np.ndarray, **style: Any) -> None:
    """A line for each episode of x and y [episode, step], dashed where its condition was held out."""
    for xs, ys, length, name, colour in zip(x, y, recording.lengths, recording.conditions, colours(recording)):
        dashes = "--" if name in recording.held_out else "-"
        panel.plot(xs[:length], ys[:length], **{"color": colour, "ls": dashes, "lw": 1.2} | style)


def _over_time(panel: Any, recording: Recording, values: np.ndarray, **style: Any) -> None:
    times = np.broadcast_to(np.arange(values.shape[1]) * (recording.dt or 1), values.shape)
    _lines(panel, recording, times, values, **style)


def _time_label(recording: Recording) -> str:
    return "time (s)" if recording.dt else "step"


def has_paths(recording: Recording) -> bool:
    """Whether the task reports its markers as the muscle tasks do."""
    info = recording.info
    return {"position", "target", "error"} <= set(info) and info["position"].shape[3:] == (3,)


def _paths(panel: Any, recording: Recording, positions: np.ndarray, **style: Any) -> None:
    """Every marker's path in centimetres, along the two axes on which the recording moves most."""
    across, up = np.sort(np.argsort(np.nanvar(recording.info["position"], axis=(0, 1)).sum(axis=0))[1:])
    for marker in 100 * np.moveaxis(positions, 2, 0):
        _lines(panel, recording, marker[..., across], marker[..., up], **style)
    panel.set(xlabel=f"{'xyz'[across]} (cm)", ylabel=f"{'xyz'[up]} (cm)")
    panel.set_aspect("equal", adjustable="datalim")


def behaviour(recording: Recording) -> Figure:
    canvas, (left, right) = panels(1, 2, 4.0)
    if has_paths(recording):
        targets = recording.info["target"]
        still = {"marker": "o", "markevery": [0], "ms": 11, "mfc": "none"}
        _paths(left, recording, targets, color="0.75", ls="-", lw=2.5, **still)
        _paths(left, recording, recording.info["position"])
        _over_time(right, recording, 100 * recording.info["error"])
        right.set(ylabel="error (cm)", ylim=(0, None))
    else:
        _over_time(left, recording, recording.rewards)
        _over_time(right, recording, recording.rewards.cumsum(axis=1))
        left.set(xlabel=_time_label(recording), ylabel="reward")
        right.set(ylabel="return so far")
    right.set(xlabel=_time_label(recording))
    return canvas


def traces(recording: Recording, values: np.ndarray, names: Sequence[str]) -> Figure:
    """A panel for each of the most variable channels of `values` [episode, step, channel]."""
    shown = np.sort(np.argsort(-np.nanvar(values, axis=(0, 1)), kind="stable")[:MOST_PANELS])
    columns = min(len(shown), 3 if len(shown) in (5, 6, 9) else 4)
    canvas, axes = panels(-(-len(shown) // columns), columns, 1.9 if len(shown) > columns else 2.6, sharex=True)
    for panel, channel in zip(axes, shown):
        _over_time(panel, recording, values[..., channel], lw=1.0)
        name_panel(panel, names[channel])
    for panel in axes[len(shown) :]:
        panel.remove()
    canvas.supxlabel(_time_label(recording), fontsize=10)
    return canvas


def _trajectories(panel: Any, recording: Recording, coordinates: np.ndarray) -> None:
    _lines(panel, recording, coordinates[..., 0], coordinates[..., 1], marker=".", markevery=[0])
    panel.set_aspect("equal", adjustable="datalim")


def state_space(recording: Recording, points: Mapping[int, FixedPoints]) -> Figure:
    """Trajectories on the top components, with the points found for each episode's input."""
    view = pca(recording.states, 3)
    missing = 3 - len(view.axes)
    view = Projection(view.mean, np.pad(view.axes, ((0, missing), (0, 0))), np.pad(view.explained, (0, missing)))
    canvas, axes = panels(1, 2, 4.4)
    for panel, pair in zip(axes, ([0, 1], [0, 2])):
        _trajectories(panel, recording, view(recording.states)[..., pair])
        for episode, found in points.items():
            colour, places = colours(recording)[episode], view(found.states)[:, pair]
            panel.scatter(*view(found.slow_states[:_MOST_SLOW_POINTS])[:, pair].T, s=18, color=colour, marker="2")
            panel.scatter(*places[found.stable].T, s=70, color=colour, edgecolor="k", zorder=3)
            panel.scatter(*places[~found.stable].T, s=80, color=colour, edgecolor="k", marker="X", zorder=3)
        across, up = (f"PC {k + 1} ({view.explained[k]:.0%})" for k in pair)
        panel.set(xlabel=across, ylabel=up)
    kinds = {"stable": ("o", "k"), "unstable": ("X", "k"), "slow": ("2", None)}
    keys = [axes[0].scatter([], [], color="0.6", marker=mark, edgecolor=edge) for mark, edge in kinds.values()]
    canvas.legend(keys, kinds, loc="outside upper right", ncols=3, frameon=False, fontsize=9)
    return canvas


def spectra(recording: Recording, points: Mapping[int, FixedPoints]) -> Figure:
    canvas, (plane, ranks) = panels(1, 2, 4.0)
    plane.add_patch(Circle((0, 0), 1, fill=False, color="0.4", lw=1))
    ranks.axhline(1, color="0.4", lw=1)
    for episode, found in points.items():
        for values, stable in zip(found.eigenvalues, found.stable):
            style = {"color": colours(recording)[episode], "marker": "o" if stable else "x", "ms": 3, "alpha": 0.75}
            plane.plot(values.real, values.imag, ls="", **style)
            ranks.plot(1 + np.arange(len(values[:20])), np.abs(values[:20]), lw=0.8, **style)
    plane.set(xlabel="real part", ylabel="imaginary part")
    plane.set_aspect("equal", adjustable="datalim")
    ranks.set(xlabel="eigenvalue, by size", ylabel="modulus", ylim=(0, None))
    ranks.xaxis.set_major_locator(MaxNLocator(integer=True))
    return canvas


def rotations(recording: Recording, found: Rotations) -> Figure:
    canvas, axes = panels(1, len(found.frequencies), 3.3)
    for plane, (panel, frequency) in enumerate(zip(axes, found.frequencies)):
        pair = [2 * plane, 2 * plane + 1]
        _trajectories(panel, recording, found(recording.hidden)[..., pair])
        speed = f"{frequency:.2g} {'Hz' if recording.dt else 'turns a step'}"
        panel.set_title(f"{speed}, {found.explained[pair].sum():.0%} of the variance", fontsize=10)
        panel.set(xlabel=f"jPC {pair[0] + 1}", ylabel=f"jPC {pair[1] + 1}")
    return canvas


def effects(results: Mapping[str, Effect]) -> Figure:
    """Perturbed paths over the baseline's or, with no paths, how far the actions move from the baseline's."""
    columns = min(3 if len(results) in (5, 6, 9) else 4, len(results))
    canvas, axes = panels(-(-len(results) // columns), columns, 2.8)
    for panel, (name, effect) in zip(axes, results.items()):
        baseline = effect.baseline
        if has_paths(baseline):
            _paths(panel, baseline, baseline.info["position"], color="0.8", ls="-", lw=2)
            _paths(panel, effect.perturbed, effect.perturbed.info["position"], lw=1.0)
        else:
            _over_time(panel, baseline, effect.distance("actions"), lw=1.0)
            panel.set(xlabel=_time_label(baseline), ylabel="change in action")
        name_panel(panel, name)
    for panel in axes[len(results) :]:
        panel.remove()
    return canvas
