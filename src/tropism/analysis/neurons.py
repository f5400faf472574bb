"""How well a policy's units account for recorded neurons, or its muscles for EMG, beside controls that might too."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from tropism.analysis.comparison import Comparison, lower_prediction_bound, make_comparison
from tropism.analysis.controls import Controls
from tropism.analysis.recording import Recording, Window, by_condition, steps_in
from tropism.analysis.scores import Neurons, alignment, ridge_errors
from tropism.analysis.targets import has_failed, missing_targets, trained_errors
from tropism.errors import UsageError
from tropism.muscles.recordings.conditions import choose_conditions
from tropism.muscles.recordings.gaps import bridged, in_long_gap
from tropism.muscles.recordings.rates import read_rates
from tropism.muscles.recordings.reading import SamplingRate, rate_reading
from tropism.muscles.tasks.verdict import verdict
from tropism.policy import Policy
from tropism.seeding import stream

_FOLDS = 8
_FEWEST_SAMPLES = 8
_SUBJECTS = {"hidden": "The units", "activation": "The muscles"}
_CIRCULAR = (
    "There is no verdict: training fitted the units to rates in conditions that are scored here ({}), so they may only "
    "repeat what they were taught. Hold some conditions out of the task, and compare in those."
)


def compare_neurons(
    recording: Recording,
    rates: Any,
    *,
    rate: SamplingRate = None,
    held_out: Sequence[str] | None = None,
    components: int = 10,
    seed: int = 0,
    window: Window | None = None,
    policy: Policy | None = None,
    activity: str = "hidden",
    reading: Mapping[str, Any] | None = None,
) -> Comparison:
    """Score the units, averaged within each condition, against firing rates [time, neuron], and beside controls.

    `rates` is a file or arrays for whole episodes, laid out as `reading` says, and sampled at `rate` Hz if they do not
    say. Only the steps in `window` are compared. The fit is scored on the `held_out` conditions; by default every
    condition takes a turn, but for any in which training fitted the units to rates.
    CCA and Procrustes work on the top `components` principal components.

    `activity="activation"` compares the muscles with EMG. The untrained control has the architecture of `policy`, or
    without one, the core and the sizes that the recording shows.
    """
    if activity == "hidden" and not recording.hidden.shape[2]:
        raise UsageError("This policy has no recurrent units to compare. Train with core='rnn', 'gru' or 'lstm'.")
    if recording.first_step:
        raise UsageError("The comparison needs the episodes from their start. Give the whole recording, and `window=`.")
    if components < 1:
        raise UsageError(f"`components` must be at least 1, not {components}.")
    model = by_condition(recording, recording[activity])
    layout = rate_reading(reading)
    if layout.stretch and not layout.periodic and recording.lengths.max() == recording.max_steps:
        raise UsageError(
            f"`stretch` fits the rates to whole episodes, and these were cut at {recording.max_steps} steps. "
            "Record them with a higher `max_steps` (--max-steps)."
        )
    steps = {name: len(block) for name, block in model.items()}
    blocks = read_rates(rates, rate, steps, recording.dt, reading=reading, phases=_phases(recording))
    within = slice(None) if window is None else steps_in(recording, window)
    if activity in recording.info:  # it is taken as a step ends, and so belongs with the next step's rates
        model = {name: np.roll(block, 1, axis=0) for name, block in model.items()}
        within = slice(within.start or 1, within.stop)
    missing, dt = {name: np.isnan(block) for name, block in blocks.items()}, recording.dt or 1
    for name, markers in missing_targets(recording).items():  # the controls know nothing of the movement there
        if name in blocks:
            blocks[name][np.any([in_long_gap(marker, dt) for marker in markers.T], axis=0)] = np.nan
    names, kept, neurons = _usable(blocks, within, dt)
    fitted = set(recording.fitted if activity == "hidden" else ())
    if held_out is None and set() < set(names) - fitted < set(names):
        held_out = [name for name in names if name not in fitted]
    scored = names if held_out is None else choose_conditions(held_out, model, "held_out")
    if len(names) < 2 or not scored or (held_out is not None and not set(scored) < set(names)):
        raise UsageError(
            f"The comparison is fitted on some conditions and scored on others, but the rates cover {', '.join(names)} "
            f"and the held-out ones are {', '.join(scored) or 'none'}."
        )
    numbers = [k for k, name in enumerate(names) if name in scored]
    turns = min(_FOLDS, len(names)) if held_out is None else 1
    folds = [np.isin(neurons.conditions, numbers[turn::turns]) for turn in range(turns)]

    with threadpool_limits(1):  # hundreds of small decompositions: on a busy machine, threads slow them a hundredfold
        totals = ridge_errors([np.zeros((len(neurons.rates), 1))], neurons, folds)[0][numbers]
        if empty := [names[k] for k, total in zip(numbers, totals) if not total.any()]:
            raise UsageError(
                f"There is nothing to account for in condition {empty[0]}: its rates are constant, or none of its "
                "neurons is also in a condition that is fitted. Leave it out of the rates."
            )
        x, controls = np.concatenate([model[name] for name in names])[kept], Controls(recording, names, kept, seed)
        predictors = {
            "model": [x],
            "kinematics": controls.kinematics(),
            "basis": controls.bases(),
            "observations": controls.observations(),
            "untrained": controls.untrained(policy),
            "shuffled": [stream(seed, "shuffle").permutation(x)],
        }
        errors, alignments, luck = {}, {}, 1.0
        for name, candidates in predictors.items():
            if not candidates:
                continue
            if name == "untrained":  # each is a network of its own. The best is shown, and luck allowed for
                draws = [ridge_errors([draw], neurons, folds)[0] for draw in candidates]
                sums = np.array([draw.sum() for draw in draws])
                found, choice = draws[sums.argmin()], int(sums.argmin())
                bound = lower_prediction_bound(sums)
                luck = bound / sums.min() if bound < sums.min() else 1.0
            else:
                found, choice = ridge_errors(candidates, neurons, folds)
            errors[name], alignments[name] = found[numbers], alignment(candidates[choice], neurons, folds, components)
    subject = _SUBJECTS.get(activity, f"The values of {activity!r}")
    comparison = make_comparison(errors, totals, alignments, luck, [names[k] for k in numbers], subject)
    comparison.missing = missing
    if circular := [name for name in scored if name in fitted]:
        comparison.beats_controls, comparison.verdict = False, _CIRCULAR.format(", ".join(circular))
    if has_failed(recording):
        comparison.verdict = f"{verdict(*trained_errors(recording))} {comparison.verdict}"
    return comparison


def _phases(recording: Recording) -> dict[str, np.ndarray] | None:
    """The phase as each step begins, which is when rates are sampled. The recording has it as each step ends."""
    if "phase" not in recording.info:
        return None
    ends = {name: block[:, 0] for name, block in by_condition(recording, recording.info["phase"]).items()}
    return {name: np.pad(end, (1, 0), "reflect", reflect_type="odd")[:-1] for name, end in ends.items()}


def _usable(blocks: Mapping[str, np.ndarray], within: slice, dt: float) -> tuple[list[str], np.ndarray, Neurons]:
    """The conditions that have rates in the window, which of their steps do, end to end, and the rates there."""
    steps = {}
    for name, block in blocks.items():
        has_rates = np.zeros(len(block), bool)
        has_rates[within] = ~np.isnan(block[within]).all(axis=1)
        if 0 < has_rates.sum() < _FEWEST_SAMPLES:
            raise UsageError(
                f"Each condition needs at least {_FEWEST_SAMPLES} steps with rates, but {name} has {has_rates.sum()}. "
                "Widen the window, or leave that condition out of the rates."
            )
        if has_rates.any():
            steps[name] = has_rates
    if not steps:
        raise UsageError("The rates are NaN at every step that is compared. Check them, and the window.")
    kept = np.concatenate(list(steps.values()))
    rates = np.concatenate([blocks[name] for name in steps])[kept]
    rates[:, np.fmax.reduce(rates) == np.fmin.reduce(rates)] = np.nan  # a constant has no R^2
    conditions = np.repeat(np.arange(len(steps)), [each.sum() for each in steps.values()])
    filled = np.concatenate([bridged(blocks[name], dt) for name in steps])[kept]
    return list(steps), kept, Neurons(rates, conditions, filled)
