"""The result of comparing a model with recordings: its 95% intervals, and whether it beats the controls."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit

STRETCHES = 6  # of time in each condition. It is also the fewest pieces of evidence that give a 95% interval
MARGIN = 0.02  # an advantage under this can come from how a readout is regularised, and not from what it reads
_NOISE = 0.01  # of the variance, added to every error: R^2 = 0.9999 is no better an account of a neuron than 0.999

CONTROLS = {
    "kinematics": "the target's kinematics",
    "basis": "a smooth basis in time or phase and condition",
    "observations": "the network's observations",
    "untrained": "the network untrained",
    "shuffled": "shuffled samples",
}


class Estimate(NamedTuple):
    """A number, or an array of them, with its 95% interval."""

    value: Any
    low: Any
    high: Any


def jackknife_r2(errors: np.ndarray, totals: np.ndarray) -> Estimate:
    """R^2 = 1 - sum(errors) / sum(totals) over the pieces on axis 0, with the interval of the jackknife.

    A piece with a total of 0 holds no data. Without data the value is NaN, and with one piece the interval is.
    """
    present = totals > 0
    count = present.sum(axis=0)
    with np.errstate(divide="ignore", invalid="ignore"):
        value = np.where(count > 0, 1 - errors.sum(axis=0) / totals.sum(axis=0), np.nan)
        without = np.where(present, (errors.sum(axis=0) - errors) / (totals.sum(axis=0) - totals), 0)
        scatter = np.where(present, without - without.sum(axis=0) / count, 0)
        reach = stdtrit(count - 1, 0.975) * np.sqrt((count - 1) / count * np.sum(scatter**2, axis=0))
    return Estimate(value[()], value - reach, np.minimum(value + reach, 1))


def hodges_lehmann(values: np.ndarray) -> Estimate:
    """The Hodges-Lehmann median of `values`, with the interval of Wilcoxon's signed-rank test.

    Unlike a mean's, it is not widened by one condition in which a predictor fails badly. Under six values it is
    unbounded, since five can all fall on one side by chance.
    """
    means = np.sort(((values[:, None] + values) / 2)[np.triu_indices(len(values))])
    chances = np.zeros(len(means) + 1)  # of each sum of the positive ranks, if every sign is a coin's toss
    chances[0] = 1
    for rank in range(1, len(values) + 1):
        chances = (chances + np.roll(chances, rank)) / 2
    outside = int(np.sum(chances.cumsum() <= 0.025))
    low, high = (means[outside - 1], means[-outside]) if outside else (-np.inf, np.inf)
    return Estimate(float(np.median(means)), float(low), float(high))


def lower_prediction_bound(values: np.ndarray) -> float:
    """What one more draw of a positive quantity falls below once in twenty, if its logarithm is normal."""
    logs, count = np.log(np.maximum(values, np.finfo(float).tiny)), len(values)
    return float(np.exp(logs.mean() - stdtrit(count - 1, 0.95) * logs.std(ddof=1) * np.sqrt(1 + 1 / count)))


class Scores(NamedTuple):
    """Held-out scores: 1 is a perfect account, and about 0 or less is none."""

    ridge: float
    """R^2 of the best linear readout."""
    cca: float
    """Canonical correlation, averaged with each direction weighted by its share of the neurons' variance."""
    procrustes: float
    """R^2 when the only freedom is to rotate, reflect and scale the whole."""


class _MainScores(NamedTuple):
    model: Scores
    shuffled: Scores
    """The same activity with its samples in random order: chance."""
    kinematics: Scores
    """The target's position, velocity, acceleration and speed."""


class Comparison(_MainScores):
    """Print it for a table and a verdict. It unpacks as `model, shuffled, kinematics`.

    The dicts have an entry for "model" and for each control that the recording allows.
    """

    scores: dict[str, Scores]
    """All three measures."""
    overall: dict[str, Estimate]
    """Ridge R^2."""
    by_condition: dict[str, Estimate]
    """Ridge R^2 in each of `conditions`, with intervals over stretches of time."""
    by_neuron: dict[str, Estimate]
    """Ridge R^2 of each column of the rates. NaN where it is constant, or was not recorded in two conditions."""
    conditions: tuple[str, ...]
    """Those that were scored."""
    missing: dict[str, np.ndarray]
    """Where the rates of each condition have no sample, [step, neuron]."""
    best_control: str
    advantage: Estimate
    """The share of the error that the model removes, of whichever control did best in each condition."""
    beats_controls: bool
    verdict: str

    def __str__(self) -> str:
        rows = [f"{'':14}{'ridge':>7}  {'95% interval':18}{'cca':>7}{'procrustes':>12}"]
        for name, (ridge, cca, procrustes) in self.scores.items():
            interval = f"{self.overall[name].low:.3f} to {self.overall[name].high:.3f}"
            rows.append(f"{name:14}{ridge:7.3f}  {interval:18}{cca:7.3f}{procrustes:12.3f}")
        return "\n".join([*rows, self.verdict])


def make_comparison(
    errors: Mapping[str, np.ndarray],
    totals: np.ndarray,
    alignments: Mapping[str, tuple[float, float]],
    luck: float,
    conditions: Sequence[str],
    subject: str,
) -> Comparison:
    """From each predictor's squared `errors` and those of the mean rate, `totals`, all [condition, stretch, neuron].

    Neurons share their signals and their noise, so they are summed, and never counted as separate evidence.
    `luck` scales the untrained network's errors down to those of a lucky one. `subject` is such as "The units".
    """
    count = len(conditions)
    cuts = next(cuts for cuts in (1, 2, 3, STRETCHES) if cuts * count >= STRETCHES)

    def pieces(sums: np.ndarray) -> np.ndarray:
        """Conditions, or where they are too few, parts of them: [piece, neuron]."""
        return sums.reshape(count * cuts, -1, sums.shape[2]).sum(axis=1)

    total = pieces(totals).sum(axis=1)
    error = {name: pieces(each).sum(axis=1) for name, each in errors.items()}
    overall = {name: jackknife_r2(each, total) for name, each in error.items()}
    scores = {name: Scores(float(overall[name].value), *alignments[name]) for name in errors}
    controls = [name for name in errors if name != "model"]

    rivals = np.min([total, *(error[name] * (luck if name == "untrained" else 1) for name in controls)], axis=0)
    gained, room = rivals - error["model"], np.maximum(rivals, error["model"]) + _NOISE * total
    advantage = hodges_lehmann(gained[total > 0] / room[total > 0])
    ahead = int(np.sum(gained.reshape(count, cuts).sum(axis=1) > 0))
    best = max(controls, key=lambda name: scores[name].ridge)

    found = Comparison(scores["model"], scores["shuffled"], scores.get("kinematics", Scores(np.nan, np.nan, np.nan)))
    found.scores, found.overall, found.conditions = scores, overall, tuple(conditions)
    found.by_condition = {name: jackknife_r2(each.sum(axis=2).T, totals.sum(axis=2).T) for name, each in errors.items()}
    found.by_neuron = {name: jackknife_r2(pieces(each), pieces(totals)) for name, each in errors.items()}
    found.best_control, found.advantage = best, advantage
    found.beats_controls = bool(
        advantage.low > MARGIN and scores["model"].ridge > max(scores[best].ridge, 0) and (cuts == 1 or ahead == count)
    )
    found.verdict = _verdict(found, subject, ahead)
    return found


def _verdict(found: Comparison, subject: str, ahead: int) -> str:
    value, low, high = found.advantage
    count = len(found.conditions)
    text = (
        f"{subject} {'beat' if found.beats_controls else 'do not beat'} the best control. Their R² on left-out "
        f"conditions is {found.model.ridge:.3f}, against {found.scores[found.best_control].ridge:.3f} for "
        f"{CONTROLS[found.best_control]}. They are ahead of every control in {ahead} of {count} conditions, with an "
        f"advantage of {value:+.0%} (95% interval {low:+.0%} to {high:+.0%}; it must lie above {MARGIN:+.0%})."
    )
    if count < STRETCHES:
        text += f" With under {STRETCHES} conditions the interval is over stretches of them, and holds for no others."
    if missing := [words for name, words in CONTROLS.items() if name not in found.scores]:
        text += f" The recording allows no control by {' or '.join(missing)}."
    return text
