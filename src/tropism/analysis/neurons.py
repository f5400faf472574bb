"""How well a policy's units account for recorded neurons, on conditions that the comparison was not fitted to."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tropism.analysis.recording import Recording
from tropism.analysis.similarity import Scores, cross_validate
from tropism.errors import UsageError
from tropism.recordings import SamplingRate
from tropism.recordings.conditions import choose_conditions
from tropism.recordings.rates import read_rates
from tropism.seeding import stream

_FOLDS = 8
_FEWEST_SAMPLES = 8


class Comparison(NamedTuple):
    """A model says something about the neurons only in so far as it beats both controls."""

    model: Scores
    shuffled: Scores
    """The same activity with its samples in random order: chance."""
    kinematics: Scores
    """Position, velocity and acceleration in place of activity. Where the task gives no position: its observations."""


def compare_neurons(
    recording: Recording,
    rates: Any,
    *,
    rate: SamplingRate = None,
    held_out: Sequence[str] | None = None,
    components: int = 10,
    seed: int = 0,
) -> Comparison:
    """Score the hidden units, averaged within each condition, against firing rates [time, neuron] for each.

    `rates` is a CSV, .npy, .npz or .mat file, or arrays, sampled at `rate` Hz if they do not say. The fit is scored
    on the `held_out` conditions; by default every condition takes a turn. CCA and Procrustes work on the top
    `components` principal components.
    """
    if not recording.hidden.shape[2]:
        raise UsageError("This policy has no recurrent units to compare. Train with core='rnn', 'gru' or 'lstm'.")
    activity = _by_condition(recording, recording.hidden)
    neurons = read_rates(rates, rate, {name: len(block) for name, block in activity.items()}, recording.dt)
    names = list(neurons)
    groups = [names[k::_FOLDS] for k in range(min(_FOLDS, len(names)))]
    if held_out is not None:
        groups = [choose_conditions(held_out, activity, "held_out")]
    if len(names) < 2 or not groups[0] or not set(groups[0]) < set(names):
        raise UsageError(
            f"The comparison is fitted on some conditions and scored on others, but the rates cover {', '.join(names)} "
            f"and the held-out ones are {', '.join(groups[0]) or 'none'}."
        )

    y = np.concatenate(list(neurons.values()))
    y = y[:, ~np.isnan(y).all(axis=0)]
    whole = ~np.isnan(y).any(axis=1)
    labels = np.repeat(names, [len(block) for block in neurons.values()])[whole]
    folds = [np.isin(labels, group) for group in groups]
    if any(min(fold.sum(), (~fold).sum()) < _FEWEST_SAMPLES for fold in folds):
        raise UsageError(
            f"Each condition needs at least {_FEWEST_SAMPLES} steps at which every neuron has a rate. "
            "Remove the neurons that are NaN in some conditions, or those conditions."
        )
    if any(not np.ptp(y[whole][~fold], axis=0).any() for fold in folds):
        raise UsageError("The rates are constant, so there is nothing to account for.")

    movement = _kinematics(recording)
    x, k = (np.concatenate([blocks[name] for name in names])[whole] for blocks in (activity, movement))
    candidates = x, stream(seed, "shuffle").permutation(x), k
    return Comparison(*(cross_validate(candidate, y[whole], folds, components) for candidate in candidates))


def _by_condition(recording: Recording, array: np.ndarray) -> dict[str, np.ndarray]:
    """The mean over each condition's episodes, [T, N], for as long as they all last."""
    means = {}
    for name in dict.fromkeys(recording.conditions):
        rows = np.array(recording.conditions) == name
        block = array[rows, : recording.lengths[rows].min()].mean(axis=0, dtype=np.float64)
        means[name] = block.reshape(len(block), -1)
    return means


def _kinematics(recording: Recording) -> dict[str, np.ndarray]:
    """A signal and its first two derivatives, each scaled to the same spread so that none dominates."""
    source = recording.info.get("position", recording.observations)
    if isinstance(source, dict):
        source = np.concatenate([leaf.reshape(*leaf.shape[:2], -1) for leaf in source.values()], axis=2)
    orders = [_by_condition(recording, source)]
    for _ in range(2):
        orders.append({name: np.gradient(b, axis=0) if len(b) > 1 else 0 * b for name, b in orders[-1].items()})
    spreads = [np.concatenate(list(order.values())).std(axis=0).mean() or 1.0 for order in orders]
    return {name: np.hstack([order[name] / spread for order, spread in zip(orders, spreads)]) for name in orders[0]}
