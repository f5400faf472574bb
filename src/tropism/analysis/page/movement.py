"""The page's account of what the policy did: whether it learnt the task, its paths, its muscles and its units."""

from collections.abc import Sequence

import gymnasium as gym
import numpy as np
from matplotlib.figure import Figure

from tropism.analysis import html
from tropism.analysis.page import figures
from tropism.analysis.recording import Recording
from tropism.analysis.sessions import task_attribute
from tropism.analysis.targets import has_failed, has_paths, mean_errors, missing_targets, plane_of, trained_errors
from tropism.muscles.recordings.gaps import first_known
from tropism.muscles.tasks.verdict import learnt, verdict
from tropism.policy import Policy

_MOST_PANELS = 12
_PINNED = 0.95  # a unit beyond this in size is at its bound
_BINS = 50


def behaviour(whole: Recording, shown: Recording) -> list[str]:
    header = ["Condition", "Steps", "Return"]
    rows = [[figures.label(whole, k), n, f"{whole.returns[k]:.4g}"] for k, n in enumerate(whole.lengths)]
    parts, caption = [html.heading("Movement")], "The reward at each step of whole episodes, and its sum."
    if has_paths(whole):
        parts += _verdict(whole)
        caption = (
            "Paths in colour over their targets in grey, in the targets' plane, and the distance between the two. Both "
            "are of whole episodes: what is pale or shaded is outside the window."
        )
        header += ["Mean error (mm)", "Holding still (mm)", "In the window (mm)", "Final error (mm)"]
        finals = first_known(whole.info["error"].T[::-1])
        for row, *errors in zip(rows, *mean_errors(whole), np.nanmean(shown.info["error"], axis=1), finals):
            row += [f"{1000 * error:.1f}" for error in errors]
    key = html.key({figures.label(whole, k): colour for k, colour in enumerate(figures.colours(whole))})
    gaps = figures.gaps(missing_targets(whole), whole.dt, "targets", "markers")
    return [*parts, key, html.figure(_behaviour(whole, shown), caption), *gaps, html.table(header, rows)]


def _verdict(whole: Recording) -> list[str]:
    """Of whole episodes, as training gives it."""
    errors, is_held = mean_errors(whole), np.isin(whole.conditions, whole.held_out)
    text, generalises = verdict(*trained_errors(whole)), True
    if is_held.all():
        text += " These conditions were all held out."
    elif is_held.any():
        error, still = errors[:, is_held].mean(axis=1)
        generalises = learnt(error, still)
        text += (
            " That is in the trained conditions. In the held-out conditions they are "
            f"{1000 * error:.1f} and {1000 * still:.1f} mm."
        )
    if has_failed(whole):
        return [html.notice(f"{text} What follows describes a network that fails, and is no model of the movement.")]
    return [html.notice(text, is_bad=False) if generalises else html.notice(f"{text} It fails in those.")]


def _behaviour(whole: Recording, shown: Recording) -> Figure:
    canvas, (left, right) = html.panels(1, 2, 4.0)
    times = figures.times(whole, whole.lengths.max())
    if has_paths(whole):
        plane, still = plane_of(whole), {"marker": "o", "markevery": [0], "ms": 11, "mfc": "none"}
        figures.paths(left, whole, plane, whole.info["target"], color="0.75", ls="-", lw=2.5, **still)
        figures.paths(left, whole, plane, whole.info["position"], alpha=0.3)
        figures.paths(left, shown, plane, shown.info["position"])
        left.set(xlabel=f"{plane.names[0]} (mm)", ylabel=f"{plane.names[1]} (mm)")
        figures.lines(right, whole, times, 1000 * whole.info["error"])
        inside = figures.times(shown, shown.lengths.max())
        for edges in ((times[0], inside[0]), (inside[-1], times[-1])):
            right.axvspan(*edges, color="0.93", lw=0)
        right.set(ylabel="error (mm)", ylim=(0, None))
    else:
        figures.lines(left, whole, times, whole.rewards)
        figures.lines(right, whole, times, whole.rewards.cumsum(axis=1))
        left.set(xlabel=figures.time_label(whole), ylabel="reward")
        right.set(ylabel="return so far")
    right.set(xlabel=figures.time_label(whole))
    return canvas


def activity(policy: Policy, whole: Recording, shown: Recording, env: gym.Env, by_phase: bool) -> list[str]:
    def traces(name: str, names: Sequence[str], what: str) -> str:
        what += ", as the mean cycle in the window." if by_phase else "."
        some = f" The {_MOST_PANELS} most variable of {len(names)}." if len(names) > _MOST_PANELS else ""
        return html.figure(_traces(shown, name, names, by_phase), what + some)

    muscles = task_attribute(env, "muscles", None)
    if muscles and "activation" in shown.info:
        means = [np.nanmean(part.info["activation"]) for part in (whole, shown)]
        effort = html.paragraph(f"Mean activation is {means[0]:.3f} in whole episodes ({means[1]:.3f} in the window).")
        parts = [html.heading("Muscles"), effort, traces("activation", muscles, "Activation of each muscle")]
    else:
        names = [f"action {k}" for k in range(shown.actions[0, 0].size)]
        parts = [html.heading("Actions"), traces("actions", names, "What the policy did")]
    if units := shown.hidden.shape[2]:
        parts += [
            html.heading("Units"),
            html.paragraph(_ranges(whole, shown) if policy.memory.core is None else _saturation(whole, shown)),
            traces("hidden", [f"unit {k}" for k in range(units)], "Activity of recurrent units"),
        ]
    return parts


def _saturation(whole: Recording, shown: Recording) -> str:
    units = shown.hidden.shape[2]
    pinned = [np.sum(np.abs(part.hidden) > _PINNED) / (units * part.lengths.sum()) for part in (whole, shown)]
    return (
        f"{pinned[0]:.1%} of the units' samples are beyond {_PINNED} in size, where the bound is 1, in whole "
        f"episodes ({pinned[1]:.1%} in the window)."
    )


def _ranges(whole: Recording, shown: Recording) -> str:
    """A user's own state may have any bound, or none."""
    spans = [f"{np.nanmin(part.hidden):.3g} to {np.nanmax(part.hidden):.3g}" for part in (whole, shown)]
    return f"The units range from {spans[0]} in whole episodes ({spans[1]} in the window)."


def _traces(shown: Recording, name: str, names: Sequence[str], by_phase: bool) -> Figure:
    """A panel for each of the most variable channels of an array."""
    values = shown.by_phase(name, _BINS) if by_phase else shown[name]
    values, steps = values.reshape(*values.shape[:2], -1), np.arange(values.shape[1])
    if not by_phase:  # integers are padded with 0
        values = np.where((steps < shown.lengths[:, None])[..., None], values, np.nan)
    spreads = np.nanvar(shown[name], axis=(0, 1)).ravel()
    channels = np.sort(np.argsort(-spreads, kind="stable")[:_MOST_PANELS])
    canvas, axes = figures.grid(len(channels), 1.9, sharex=True)
    for panel, channel in zip(axes, channels):
        x = steps / _BINS if by_phase else figures.times(shown, len(steps))
        figures.lines(panel, shown, x, values[..., channel], lw=1.0)
        html.name_panel(panel, names[channel])
    canvas.supxlabel(figures.PHASE if by_phase else figures.time_label(shown), fontsize=10)
    return canvas
