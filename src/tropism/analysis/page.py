"""One self-contained HTML page that shows how a policy works."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from tropism import storage
from tropism.analysis import figures, html
from tropism.analysis.dynamics import FixedPoints, fixed_points
from tropism.analysis.neurons import Comparison, compare_neurons
from tropism.analysis.perturbations import Add, Delay, Perturbation, Silence, senses
from tropism.analysis.projections import jpca, pca
from tropism.analysis.recording import Recording
from tropism.analysis.sessions import perturb, record, task_attribute
from tropism.errors import UsageError
from tropism.policy import Policy
from tropism.recordings import SamplingRate
from tropism.seeding import stream
from tropism.spaces import ROOT

_SEARCHES = 8  # episodes whose input is held
_STARTS = 96  # for each
_SENSES = 4  # channels that are zeroed in turn
_DELAY = 3  # steps


def write_page(
    policy: Policy,
    env: gym.Env,
    path: str | os.PathLike[str],
    *,
    recording: Recording | None = None,
    rates: Any = None,
    rate: SamplingRate = None,
) -> None:
    """Show movement, activity, fixed points, rotations and perturbations, and how the units compare with `rates`.

    `recording` is the baseline, by default `record(policy, env)`. `rates` and `rate` are as for `compare_neurons`.
    """
    if not Path(path).parent.is_dir() or Path(path).is_dir():
        raise UsageError(f"Cannot write the page to {path}: give a file's name, in a folder that exists.")
    recording = recording or record(policy, env)
    comparison = None if rates is None else compare_neurons(recording, rates, rate=rate)  # first, as it may refuse
    parts = [_summary(policy, recording), *_behaviour(recording), *_activity(recording, env)]
    if policy.recurrent:
        parts += [*_fixed_points(policy, recording), *_rotations(recording)]
    parts += _perturbations(policy, env, recording)
    if comparison is not None:
        parts += _neurons(comparison)
    name = env.spec.id if env.spec else type(env.unwrapped).__name__
    storage.write_text(Path(path), html.page(f"Inside a policy for {name}", parts))


def _summary(policy: Policy, recording: Recording) -> str:
    settings, notes = policy.settings, policy.notes
    core = f"{settings.core.upper()} core of {settings.core_size} units." if policy.recurrent else "No recurrent core."
    trained = f" Trained by {notes['algo'].upper()} for {notes['steps']:,} steps." if "steps" in notes else ""
    played = f" {'Greedy' if recording.greedy else 'Sampled'} episodes shown: {len(recording.lengths)}"
    cut = f", cut at {recording.max_steps} steps" if recording.lengths.max() == recording.max_steps else ""
    held = " Dashed lines are conditions held out from training." if recording.held_out else ""
    missing = "" if policy.recurrent else " Train with --core rnn, gru or lstm to see units and fixed points."
    return html.paragraph(f"{core}{trained}{played}{cut}.{held}{missing}")


def _label(recording: Recording, episode: int) -> str:
    name = recording.conditions[episode]
    return f"{name} (held out)" if name in recording.held_out else name


def _behaviour(recording: Recording) -> list[str]:
    header = ["Condition", "Steps", "Return"]
    rows = [[_label(recording, k), n, f"{recording.returns[k]:.4g}"] for k, n in enumerate(recording.lengths)]
    caption = "The reward at each step, and its sum."
    if figures.has_paths(recording):
        caption = "Paths in colour over their targets in grey, and the distance between the two."
        header += ["Mean error (cm)", "Final error (cm)"]
        for row, errors, length in zip(rows, 100 * recording.info["error"], recording.lengths):
            row += [f"{errors[:length].mean():.2f}", f"{errors[length - 1]:.2f}"]
    key = html.key({_label(recording, k): colour for k, colour in enumerate(figures.colours(recording))})
    return [html.heading("Movement"), key, html.figure(figures.behaviour(recording), caption), html.table(header, rows)]


def _activity(recording: Recording, env: gym.Env) -> list[str]:
    def shown(title: str, values: np.ndarray, names: Sequence[str], what: str) -> list[str]:
        some = f"The {figures.MOST_PANELS} most variable of {len(names)}." if len(names) > figures.MOST_PANELS else ""
        return [html.heading(title), html.figure(figures.traces(recording, values, names), f"{what} {some}".strip())]

    muscles = task_attribute(env, "muscles", None)
    if muscles and "activation" in recording.info:
        parts = shown("Muscles", recording.info["activation"], muscles, "Activation of each muscle.")
    else:
        actions = recording.actions.reshape(*recording.actions.shape[:2], -1)
        parts = shown("Actions", actions, [f"action {k}" for k in range(actions.shape[2])], "What the policy did.")
    if units := recording.hidden.shape[2]:
        parts += shown("Units", recording.hidden, [f"unit {k}" for k in range(units)], "Activity of recurrent units.")
    return parts


def _visited(recording: Recording) -> np.ndarray:
    return recording.states[np.arange(recording.states.shape[1]) < recording.lengths[:, None]]


def _fixed_points(policy: Policy, recording: Recording) -> list[str]:
    rng, visited = stream(0, "starts"), _visited(recording)
    firsts = [recording.conditions.index(name) for name in dict.fromkeys(recording.conditions)]
    points: dict[int, FixedPoints] = {}
    for episode in firsts[:: -(-len(firsts) // _SEARCHES)]:
        starts = rng.choice(visited, _STARTS)
        starts = starts + visited.std() * rng.uniform(size=(_STARTS, 1)) * rng.standard_normal(starts.shape)
        points[episode] = fixed_points(policy, starts, recording.inputs[episode, recording.lengths[episode] - 1])
    rows = []
    for episode, found in points.items():
        largest = ", ".join(f"{size:.3f}" for size in np.abs(found.eigenvalues[:5, 0])) or "none"
        counts = found.stable.sum(), (~found.stable).sum(), len(found.slow_states)
        rows.append([_label(recording, episode), *counts, largest])
    parts = [
        html.heading("Fixed points"),
        html.figure(
            figures.state_space(recording, points),
            "The state on its top principal components, from a dot at the first step. Each condition's fixed points "
            f"are those of the core alone, with its input held as at the last step, from {_STARTS} starts.",
        ),
        html.table(["Condition", "Stable", "Unstable", "Slow", "Largest |eigenvalue|"], rows),
    ]
    if any(len(found) for found in points.values()):
        caption = "Eigenvalues at the fixed points. A disturbance dies away along those inside the unit circle."
        parts.append(html.figure(figures.spectra(recording, points), caption))
    return parts


def _rotations(recording: Recording) -> list[str]:
    try:
        found = jpca(recording.hidden, recording.dt or 1.0, subtract_mean=False)
    except UsageError as error:
        return [html.heading("Rotations"), html.paragraph(str(error))]
    caption = (
        f"jPCA planes, with the mean over conditions left in. Pure rotation explains {found.r2:.0%} of the activity's "
        f"rate of change, and unconstrained linear dynamics {found.r2_linear:.0%}."
    )
    return [html.heading("Rotations"), html.figure(figures.rotations(recording, found), caption)]


def _battery(policy: Policy, env: gym.Env, recording: Recording, onset: int) -> dict[str, Perturbation]:
    battery: dict[str, Perturbation] = {}
    if policy.recurrent:
        view = pca(recording.hidden, 1)
        push = 3 * np.nanstd(view(recording.hidden)) * view.axes[0] if len(view.axes) else 1.0
        quarter = np.argsort(-np.nanvar(recording.hidden, axis=(0, 1)))[: -(-recording.hidden.shape[2] // 4)]
        battery["Pulse to the state"] = Add("state", push, start=onset, stop=onset + 1)
        battery["Pulse to the readout"] = Add("readout", push, start=onset, stop=onset + 1)
        battery["A quarter of units silenced"] = Silence("state", units=quarter, start=onset)
        battery["Recurrence cut"] = Silence("recurrent", start=onset)
    channels = [name for name in senses(policy, task_attribute(env, "channels", {})) if name != ROOT]
    for name in channels[:_SENSES] or [ROOT]:
        battery[f"Sense zeroed: {name}"] = Silence(name, start=onset)
    battery[f"Senses {_DELAY} steps late"] = Delay(ROOT, _DELAY, start=onset)
    return battery


def _perturbations(policy: Policy, env: gym.Env, recording: Recording) -> list[str]:
    onset = int(recording.lengths.min()) // 16
    try:
        battery = _battery(policy, env, recording, onset).items()
        results = {name: perturb(policy, env, edit, baseline=recording) for name, edit in battery}
    except UsageError as error:  # such as an environment that cannot be seeded
        return [html.heading("Perturbations"), html.paragraph(f"None could be made. {error}")]
    header, caption = ["Perturbation", "Mean return", "Change"], "How far each action is from the baseline's."
    runs = {"None": recording} | {name: effect.perturbed for name, effect in results.items()}
    rows = [
        [name, f"{run.returns.mean():.4g}", f"{(run.returns - recording.returns).mean():+.2f}"]
        for name, run in runs.items()
    ]
    if figures.has_paths(recording):
        header, caption = [*header, "Mean error (cm)"], "Perturbed paths in colour, over the baseline's in grey."
        rows = [[*row, f"{100 * np.nanmean(run.info['error']):.2f}"] for row, run in zip(rows, runs.values())]
    caption += f" Each starts at step {onset}, from the baseline's seeds."
    if policy.recurrent:
        caption += (
            " A pulse lasts one step and is three standard deviations along the first component; the rest last to the "
            "end. The silenced units are the most variable."
        )
    return [html.heading("Perturbations"), html.figure(figures.effects(results), caption), html.table(header, rows)]


def _neurons(comparison: Comparison) -> list[str]:
    names = ("Policy's units", "Shuffled units", "Kinematics only")
    rows = [[name, *(f"{score:.3f}" for score in scores)] for name, scores in zip(names, comparison)]
    return [
        html.heading("Comparison with recorded neurons"),
        html.paragraph(
            "Each measure is scored on conditions left out of its fit: 1 is a perfect account, and about 0 or less is "
            "none. The units say something about the neurons only in so far as they beat both controls."
        ),
        html.table(["Predictor", "Ridge R²", "CCA", "Procrustes R²"], rows),
    ]
