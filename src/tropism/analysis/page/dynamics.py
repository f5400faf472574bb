"""The page's account of the core's dynamics: its fixed points along the movement, and its rotations."""

from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Circle

from tropism.analysis import html
from tropism.analysis.dynamics import FixedPoints, fixed_points
from tropism.analysis.page import figures
from tropism.analysis.projections import Projection, jpca, pca
from tropism.analysis.recording import Recording
from tropism.errors import UsageError
from tropism.policy import Policy

_MOST_EPISODES = 8
_STEPS = (4, 12)  # the fewest and the most that are searched from in each
_JACOBIAN_ENTRIES = 2**20  # in all, which bounds the time: 16 searches with 256 units
_ITERATIONS = 100
_MARKS = {"stable": ("o", "k"), "unstable": ("X", "k"), "slow": ("2", None)}  # marker and edge


def fixed_point_section(policy: Policy, shown: Recording, by_phase: bool) -> list[str]:
    searches = max(_JACOBIAN_ENTRIES // shown.states.shape[2] ** 2, _STEPS[0])
    chosen = figures.spread_of_episodes(shown, min(_MOST_EPISODES, searches // _STEPS[0]))
    each = min(searches // len(chosen), _STEPS[1])
    episodes, steps = np.array([(k, step) for k in chosen for step in _steps_along(shown, k, each)]).T
    found = _search_each_episode(policy, shown, episodes, steps)

    rows = []
    for episode in chosen:
        own, slow = episodes[found.origins] == episode, episodes[found.slow_origins] == episode
        sizes = np.abs(found.eigenvalues[own, 0])
        counts = np.sum(episodes == episode), found.stable[own].sum(), np.sum(~found.stable[own]), slow.sum()
        largest = f"{sizes.min():.3f} to {sizes.max():.3f}" if own.any() else "none"
        rows.append([figures.label(shown, episode), *counts, largest])
    caption = (
        "The state on its top principal components, from a dot at the window's first step. Each fixed point is that of "
        "the core alone, searched for from one step's state with that step's input held."
    )
    if len(found):
        caption += " Below are their eigenvalues. A disturbance dies away along those inside the unit circle."
    when = shown.info["phase"][episodes, steps] % 1 if by_phase else figures.times(shown, steps.max() + 1)[steps]
    canvas = _state_space(shown, found, episodes, when, figures.PHASE if by_phase else figures.time_label(shown))
    table = html.table(["Condition", "Searches", "Stable", "Unstable", "Slow", "Largest |eigenvalue|"], rows)
    return [html.heading("Fixed points"), html.figure(canvas, caption), table]


def _search_each_episode(policy: Policy, shown: Recording, episodes: np.ndarray, steps: np.ndarray) -> FixedPoints:
    """One search of them all would credit a point that several episodes share to only one of them."""
    parts = []
    for episode in dict.fromkeys(episodes.tolist()):
        rows = np.flatnonzero(episodes == episode)
        starts, inputs = shown.states[episode, steps[rows]], shown.inputs[episode, steps[rows]]
        own = fixed_points(policy, starts, inputs, iterations=_ITERATIONS)
        parts.append(vars(replace(own, origins=rows[own.origins], slow_origins=rows[own.slow_origins])))
    return FixedPoints(**{name: np.concatenate([part[name] for part in parts]) for name in parts[0]})


def _steps_along(shown: Recording, episode: int, count: int) -> list[int]:
    """Evenly spaced up to the last: over the window, or over the last cycle if there are cycles."""
    last, before = shown.lengths[episode] - 1, -1
    if "phase" in shown.info:
        phases = shown.info["phase"][episode, : last + 1]
        before = int(np.flatnonzero(np.abs(phases - phases[-1]) >= 1).max(initial=-1))
    return np.unique(np.ceil(np.linspace(before, last, count + 1)[1:])).astype(int).tolist()


def _trajectories(panel: Any, shown: Recording, coordinates: np.ndarray) -> None:
    figures.lines(panel, shown, coordinates[..., 0], coordinates[..., 1], marker=".", markevery=[0], lw=1.0)
    panel.set_aspect("equal", adjustable="datalim")


def _state_space(shown: Recording, found: FixedPoints, episodes: np.ndarray, when: np.ndarray, clock: str) -> Figure:
    """`episodes` and `when` give each start's episode, and its time or phase."""
    view = pca(shown.states, 3)
    missing = 3 - len(view.axes)
    view = Projection(view.mean, np.pad(view.axes, ((0, missing), (0, 0))), np.pad(view.explained, (0, missing)))
    palette = np.array(figures.colours(shown))[episodes]
    colours, kinds = palette[found.origins], {"stable": found.stable, "unstable": ~found.stable}

    def mark(panel: Any, places: np.ndarray) -> None:
        for kind, rows in kinds.items():
            marker, edge = _MARKS[kind]
            panel.scatter(*places[rows].T, s=36, color=colours[rows], marker=marker, edgecolor=edge, lw=0.6, zorder=3)

    canvas, axes = html.panels(2 if len(found) else 1, 2, 3.7)
    for panel, pair in zip(axes, ([0, 1], [0, 2])):
        _trajectories(panel, shown, view(shown.states)[..., pair])
        panel.scatter(*view(found.slow_states)[:, pair].T, s=30, color=palette[found.slow_origins], marker="2")
        mark(panel, view(found.states)[:, pair])
        across, up = (f"PC {k + 1} ({view.explained[k]:.0%})" for k in pair)
        panel.set(xlabel=across, ylabel=up)
    keys = [axes[0].scatter([], [], color="0.6", marker=marker, edgecolor=edge) for marker, edge in _MARKS.values()]
    canvas.legend(keys, _MARKS, loc="outside upper right", ncols=3, frameon=False, fontsize=9)
    if len(found):
        plane, course = axes[2:]
        plane.add_patch(Circle((0, 0), 1, fill=False, color="0.4", lw=1))
        for values, colour in zip(found.eigenvalues, colours):
            plane.plot(values.real, values.imag, ".", color=colour, ms=2, alpha=0.6)
        plane.set(xlabel="real part", ylabel="imaginary part")
        plane.set_aspect("equal", adjustable="datalim")
        course.axhline(1, color="0.4", lw=1)
        mark(course, np.column_stack([when[found.origins], np.abs(found.eigenvalues[:, 0])]))
        course.set(xlabel=clock, ylabel="largest |eigenvalue|", ylim=(0, None))
    return canvas


def rotation_section(shown: Recording) -> list[str]:
    try:
        found = jpca(shown.hidden, shown.dt or 1.0, subtract_mean=False)
    except UsageError as error:
        return [html.heading("Rotations"), html.paragraph(str(error))]
    canvas, axes = html.panels(1, len(found.frequencies), 3.3)
    for plane, (panel, frequency) in enumerate(zip(axes, found.frequencies)):
        pair = [2 * plane, 2 * plane + 1]
        _trajectories(panel, shown, found(shown.hidden)[..., pair])
        speed = f"{frequency:.2g} {'Hz' if shown.dt else 'turns a step'}"
        panel.set_title(f"{speed}, {found.explained[pair].sum():.0%} of the variance", fontsize=10)
        panel.set(xlabel=f"jPC {pair[0] + 1}", ylabel=f"jPC {pair[1] + 1}")
    caption = (
        f"jPCA planes, with the mean over conditions left in. Pure rotation explains {found.r2:.0%} of the activity's "
        f"rate of change, and unconstrained linear dynamics {found.r2_linear:.0%}."
    )
    return [html.heading("Rotations"), html.figure(canvas, caption)]
