"""The page's perturbations: a fixed battery, replayed on as much of the recording as the body's cost allows."""

from collections.abc import Mapping, Sequence

import gymnasium as gym
import numpy as np
from matplotlib.figure import Figure

from tropism.analysis import html
from tropism.analysis.page import figures
from tropism.analysis.perturbations import Add, Delay, Perturbation, Silence, is_outside_sets, senses
from tropism.analysis.projections import pca
from tropism.analysis.recording import Recording, part_of
from tropism.analysis.sessions import Effect, perturb, task_attribute
from tropism.analysis.targets import has_paths, plane_of
from tropism.errors import UsageError
from tropism.policy import Policy
from tropism.spaces import ROOT

_SENSES = 7  # channels that are zeroed in turn
_DELAY = 3  # steps
_BUDGET = 110_000  # steps replayed in all, times the cost of each in muscles: about three seconds
_POLICY_COST = 30  # acting and recording take as long as simulating this many muscles
_FEWEST_STEPS = 50  # for which a perturbation is followed


def perturbations(policy: Policy, env: gym.Env, whole: Recording, shown: Recording) -> list[str]:
    onset = shown.first_step or int(shown.lengths.min()) // 16
    try:
        battery = _standard_perturbations(policy, env, shown, onset)
        episodes, stop = _affordable(shown, len(task_attribute(env, "muscles", None) or ()), len(battery))
        baseline = part_of(whole, episodes, slice(0, stop))
        replays = {name: perturb(policy, env, edit, baseline=baseline).perturbed for name, edit in battery.items()}
        start = onset * (whole.dt or 1)
        runs = {name: run.window(start) for name, run in ({"None": baseline} | replays).items()}
    except UsageError as error:  # such as an environment that cannot be seeded
        return [html.heading("Perturbations"), html.paragraph(f"None could be made. {error}")]
    header, caption = ["Perturbation", "Mean return", "Change"], "How far each action is from the baseline's."
    rows = [
        [name, f"{run.returns.mean():.4g}", f"{(run.returns - runs['None'].returns).mean():+.2f}"]
        for name, run in runs.items()
    ]
    if has_paths(whole):
        header, caption = [*header, "Mean error (mm)"], "Perturbed paths in colour, over the baseline's in grey."
        rows = [[*row, f"{1000 * np.nanmean(run.info['error']):.1f}"] for row, run in zip(rows, runs.values())]
    caption += f" Each starts at step {onset}, from the baseline's seeds, and is followed and scored to step {stop}."
    if len(episodes) < len(whole.lengths):
        caption += f" To save time, only in: {', '.join(baseline.conditions)}."
    if policy.recurrent:
        caption += (
            " A pulse lasts one step and is three standard deviations along the first component; the rest last to the "
            "end. The silenced units are the most variable."
        )
    canvas = _effects(whole, episodes, {name: Effect(runs["None"], runs[name]) for name in battery})
    return [html.heading("Perturbations"), html.figure(canvas, caption), html.table(header, rows)]


def _standard_perturbations(policy: Policy, env: gym.Env, shown: Recording, onset: int) -> dict[str, Perturbation]:
    battery: dict[str, Perturbation] = {}
    if policy.recurrent:
        view = pca(shown.hidden, 1)
        push = 3 * np.nanstd(view(shown.hidden)) * view.axes[0] if len(view.axes) else 1.0
        quarter = np.argsort(-np.nanvar(shown.hidden, axis=(0, 1)))[: -(-shown.hidden.shape[2] // 4)]
        battery["Pulse to the state"] = Add("state", push, start=onset, stop=onset + 1)
        battery["A quarter of units silenced"] = Silence("state", units=quarter, start=onset)
    if policy.memory.core is not None:
        battery["Pulse to the readout"] = Add("readout", push, start=onset, stop=onset + 1)
        battery["Recurrence cut"] = Silence("recurrent", start=onset)
    found = senses(policy, task_attribute(env, "channels", {}))
    names = [name for name, places in found.items() if len(places) and is_outside_sets(policy, places)]
    for name in [name for name in names if name != ROOT][:_SENSES] or names:
        battery[f"Sense zeroed: {name}"] = Silence(name, start=onset)
    battery[f"Senses {_DELAY} steps late"] = Delay(ROOT, _DELAY, start=onset)
    return battery


def _affordable(shown: Recording, muscles: int, replays: int) -> tuple[list[int], int]:
    """Which episodes to replay, and up to which step. A body with many muscles gets shorter ones, and then fewer."""
    everything, stop = list(range(len(shown.lengths))), shown.first_step + int(shown.lengths.max())
    steps = _BUDGET // ((muscles + _POLICY_COST) * replays) if muscles else len(everything) * stop
    stop = min(stop, max(steps // len(everything), shown.first_step + _FEWEST_STEPS))
    if len(everything) * stop <= steps:
        return everything, stop
    return figures.spread_of_episodes(shown, max(steps // stop, 1)), stop


def _effects(whole: Recording, episodes: Sequence[int], effects: Mapping[str, Effect]) -> Figure:
    """Perturbed paths over the baseline's or, with no paths, how far the actions move from the baseline's."""
    plane = plane_of(whole) if has_paths(whole) else None
    canvas, axes = figures.grid(len(effects), 2.5)
    for panel, (name, effect) in zip(axes, effects.items()):
        if plane:
            grey = {"color": "0.8", "ls": "-", "lw": 2}
            figures.paths(panel, whole, plane, effect.baseline.info["position"], episodes=episodes, **grey)
            figures.paths(panel, whole, plane, effect.perturbed.info["position"], episodes=episodes, lw=1.0)
        else:
            distances = effect.distance("actions")
            figures.lines(panel, whole, figures.times(effect.baseline, distances.shape[1]), distances, episodes, lw=1.0)
        html.name_panel(panel, name)
    across, up = [f"{name} (mm)" for name in plane.names] if plane else [figures.time_label(whole), "change in action"]
    canvas.supxlabel(across, fontsize=10)
    canvas.supylabel(up, fontsize=10)
    return canvas
