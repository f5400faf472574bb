"""One self-contained HTML page that shows how a policy works. Each file here writes some of its sections."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym

from tropism import storage
from tropism.analysis import html
from tropism.analysis.neurons import compare_neurons
from tropism.analysis.page import dynamics, experiments, movement, neurons
from tropism.analysis.recording import Recording, Window
from tropism.analysis.sessions import record
from tropism.analysis.targets import has_failed, has_paths, laps
from tropism.errors import UsageError
from tropism.muscles.recordings.reading import SamplingRate
from tropism.policy import Policy

_SETTLING = 25  # steps in which a network that starts from zeros, and a body that starts from rest, find their stride
_WAKING = 5  # steps: all that can be spared of a movement that is made once
_REPEATING = 1.25  # laps; one circle counts as 1.1


def write_page(
    policy: Policy,
    env: gym.Env,
    path: str | os.PathLike[str],
    *,
    recording: Recording | None = None,
    rates: Any = None,
    rate: SamplingRate = None,
    reading: Mapping[str, Any] | None = None,
    emg: Any = None,
    emg_reading: Mapping[str, Any] | None = None,
    window: Window | None = None,
    align: Literal["time", "phase"] | None = None,
) -> None:
    """Show movement, activity, fixed points, rotations and perturbations, and comparisons with `rates` and `emg`.

    `recording` is the baseline, by default `record(policy, env)`. `rates`, `rate` and `reading` are as for
    `compare_neurons`. `emg` is read in the same way, unless `emg_reading` takes the place of `rate` and `reading`.
    Every analysis is of the steps in `window`, which by default leaves out the episodes' start. Activity is plotted
    by phase wherever there is one, unless `align` is "time".
    """
    if not Path(path).parent.is_dir() or Path(path).is_dir():
        raise UsageError(f"Cannot write the page to {path}: give a file's name, in a folder that exists.")
    whole = recording or record(policy, env)
    if whole.first_step:
        raise UsageError("The page needs the episodes from their start. Give the whole recording, and `window=`.")
    if align not in (None, "time", "phase") or (align == "phase" and "phase" not in whole.info):
        raise UsageError(f"`align` is 'time', or 'phase' if the task reports one, so here it cannot be {align!r}.")
    if emg is not None and "activation" not in whole.info:
        raise UsageError("`emg` is compared with muscles' activation, and this task reports none.")
    span = _after_the_start(whole) if window is None else window
    shown = whole.window(*span)
    layout: dict[str, Any] = {"rate": rate, "reading": reading}
    emg_layout = layout if emg_reading is None else {"reading": emg_reading}
    comparisons = {  # first, as they may refuse
        activity: compare_neurons(whole, data, window=span, policy=policy, activity=activity, **how)
        for activity, data, how in (("hidden", rates, layout), ("activation", emg, emg_layout))
        if data is not None
    }

    by_phase = align != "time" and "phase" in whole.info
    parts = [_summary(policy, whole), _window_used(shown, is_default=window is None)]
    parts += [*movement.behaviour(whole, shown), *movement.activity(policy, whole, shown, env, by_phase)]
    if policy.recurrent:
        parts += [*dynamics.fixed_point_section(policy, shown, by_phase), *dynamics.rotation_section(shown)]
    parts += experiments.perturbations(policy, env, whole, shown)
    for activity, comparison in comparisons.items():
        parts += neurons.comparison(comparison, activity, has_failed(whole), whole.dt)
    name = env.spec.id if env.spec else type(env.unwrapped).__name__
    storage.write_text(Path(path), html.page(f"Inside a policy for {name}", parts))


def _after_the_start(recording: Recording) -> Window:
    shortest = int(recording.lengths.min())
    if not has_paths(recording) or laps(recording) > _REPEATING or "phase" in recording.info:
        steps = min(_SETTLING, shortest // 4)
    else:  # a reach to a target that stays put is all start
        steps = min(_WAKING, shortest // 10) if laps(recording) else 0
    return steps * (recording.dt or 1), None


def _window_used(shown: Recording, is_default: bool) -> str:
    first, last = shown.first_step, shown.first_step + shown.lengths.max()
    seconds = f", which is {first * shown.dt:.4g} to {last * shown.dt:.4g} s" if shown.dt else ""
    why = " The start is left out, since it may hold a transient." if is_default and first else ""
    return html.paragraph(
        f"Window: every analysis is of steps {first} to {last}{seconds}, unless it says otherwise.{why} "
        "Choose another with --window START STOP."
    )


def _summary(policy: Policy, recording: Recording) -> str:
    settings, notes = policy.settings, policy.notes
    core = f"{settings.core.upper()} core of {settings.core_size} units." if policy.recurrent else "No recurrent core."
    if policy.recurrent and policy.memory.core is None:
        core = f"Your own memory, of {policy.memory.units} units."
    trained = f" Trained by {notes['algo'].upper()} for {notes['steps']:,} steps." if "steps" in notes else ""
    played = f" {'Greedy' if recording.greedy else 'Sampled'} episodes shown: {len(recording.lengths)}"
    cut = f", cut at {recording.max_steps} steps" if recording.lengths.max() == recording.max_steps else ""
    held = " Dashed lines are conditions held out from training." if recording.held_out else ""
    could_have_core = not policy.recurrent and policy.network is None
    missing = " Train with --core rnn, gru or lstm to see units and fixed points." if could_have_core else ""
    return html.paragraph(f"{core}{trained}{played}{cut}.{held}{missing}")
