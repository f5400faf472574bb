"""How `auto` judges a trial: against chance, against its own past, and against another trial."""

import math
import warnings
from collections.abc import Mapping
from statistics import fmean, pstdev
from typing import Any, NamedTuple

import numpy as np

from tropism.rollout import REWARD_RATE
from tropism.runs.config import Chance, Choice
from tropism.runs.counters import WINDOW
from tropism.runs.defaults import Traits
from tropism.runs.survey import Survey

_FAIR_TRIAL, _FAIR_IF_LARGE = 5_000, 25_000  # steps. Sooner, even a learner that will succeed scores as chance does
_FEWEST_EPISODES, _FEWEST_BATCHES = 3, 5  # by which a trial is judged
_SLOW_PROGRESS = 0.15  # in a trial's second half, as a share of all that it has gained over chance
_ALL_ALIKE = 0.01  # the spread of its latest returns, as a share of the same
_ALWAYS_SUCCEEDS = 0.9


class Record(NamedTuple):
    """What a trial has done."""

    steps: int
    returns: list[float]  # of its latest episodes
    history: list[dict[str, Any]]

    @property
    def scores(self) -> list[float]:
        """Those returns, or the means of batches of them if its last quarter has many. A short episode tells little."""
        batches: list[dict[str, Any]] = []
        for row in reversed(self.quarter(4)):
            if not batches or batches[-1]["episodes"] - row["episodes"] >= WINDOW:
                batches.append(row)
        return [row["return"] for row in batches] if len(batches) >= _FEWEST_BATCHES else self.returns

    @property
    def mean(self) -> float:
        return fmean(self.scores)

    @property
    def error(self) -> float:
        return _error(self.scores)

    def quarter(self, number: int) -> list[dict[str, Any]]:
        """The reports of that quarter of its steps that hold a return."""
        last, rows = self.history[-1]["steps"] if self.history else 0, self.history
        return [row for row in rows if "return" in row and 4 * (last - row["steps"]) // self.steps == 4 - number]

    @property
    def can_be_judged(self) -> bool:
        return len(self.returns) >= _FEWEST_EPISODES


def fair_trial(task: Traits) -> int:
    return _FAIR_TRIAL if task.is_small or task.symbolic else _FAIR_IF_LARGE


def chance(seen: Survey) -> Chance:
    """The score of random play, with its standard error, or of doing nothing if that is better."""
    if not seen.returns:
        return Chance((seen.reward_rate + seen.reward_spread / math.sqrt(seen.steps)) * seen.longest, seen.longest)
    if _idling_pays(seen):
        assert seen.idle_return is not None
        return Chance(seen.idle_return + 0.01 * (seen.idle_return - fmean(seen.returns)))
    if len(seen.returns) < _FEWEST_EPISODES:  # too few to show their own spread, so that of single steps stands in
        return Chance(fmean(seen.returns) + seen.reward_spread * math.sqrt(seen.longest / len(seen.returns)))
    return Chance(fmean(seen.returns) + _error(seen.returns))


def _idling_pays(seen: Survey) -> bool:
    return seen.idle_return is not None and bool(seen.returns) and seen.idle_return > fmean(seen.returns)


def with_stretches(trials: list[Record], task: Traits, seen: Survey) -> list[Record]:
    """Where no episode ends, stretches of each trial's second half stand in for them, each as long as random play."""
    if task.time_limit or seen.returns or seen.reward_is_rare or any(trial.returns for trial in trials):
        return trials
    if min(trial.steps for trial in trials) < 2 * seen.longest:
        return trials

    def stretches(trial: Record) -> list[float]:
        rates = [row[REWARD_RATE] for row in trial.history[len(trial.history) // 2 :] if REWARD_RATE in row]
        return [seen.longest * float(part.mean()) for part in np.array_split(rates, _FEWEST_BATCHES) if len(part)]

    return [trial._replace(returns=stretches(trial)) for trial in trials]


def is_learning(trial: Record, task: Traits, seen: Survey) -> bool:
    """Whether its latest episodes beat chance. If it is too soon to tell, it goes on."""
    if not trial.can_be_judged or trial.steps < fair_trial(task):
        return True
    mark = chance(seen).over(trial.history[-1].get("length", seen.longest))
    if _idling_pays(seen):
        return max(trial.returns) > mark
    if seen.reward_is_rare and seen.returns and max(trial.returns) > max(seen.returns):
        return trial.mean + 2 * trial.error > mark  # it has found something, and is not plainly worse on the whole
    return trial.mean - trial.error > mark


def beats_only_random_play(trial: Record, seen: Survey) -> bool:
    """Of one that does worse than doing nothing. Where a reward is rare, that much comes from merely keeping still."""
    return _idling_pays(seen) and not seen.reward_is_rare and trial.mean - trial.error > max(seen.returns)


def has_stalled(trial: Record, task: Traits, seen: Survey) -> bool:
    """Whether it has surely stopped improving, and nothing shows that it can do no better."""
    last = trial.history[-1] if trial.history else {}
    if not trial.can_be_judged or trial.steps < fair_trial(task) or last.get("is_success", 0) >= _ALWAYS_SUCCEEDS:
        return False
    if "length" not in last or (seen.best_return is not None and max(trial.returns) >= seen.best_return):
        return False
    gain, spread = trial.mean - chance(seen).over(last["length"]), pstdev(trial.returns)
    if len(trial.returns) == WINDOW and spread < _ALL_ALIKE * gain:
        return True
    early, late = trial.quarter(2), trial.quarter(4)
    if not early or not late:
        return False
    then, now = (fmean(row["return"] for row in rows) for rows in (early, late))
    error = spread * math.sqrt(2 / max(late[-1]["episodes"] - late[0]["episodes"], 1))
    return now - then + error < _SLOW_PROGRESS * gain


def winner(trials: list[Record], needs_margin: list[bool], task: Traits, seen: Survey) -> int:
    """The first is the likeliest, so luck is not enough to unseat it, unless a rival is as likely."""
    first, judged = trials[0], [k for k, trial in enumerate(trials) if trial.can_be_judged]
    best = max(judged, key=lambda k: trials[k].mean, default=0)
    if not first.can_be_judged:  # its episodes may be long, which can be good, or it may have had little of its time
        is_late = 2 * first.steps < trials[best].steps >= fair_trial(task)
        return best if is_late and is_learning(trials[best], task, seen) else 0
    is_ahead = not needs_margin[best] or is_clearly_better(trials[best], first)
    return best if is_ahead or not is_learning(first, task, seen) else 0


def is_clearly_better(trial: Record, other: Record) -> bool:
    return trial.can_be_judged and trial.mean - other.mean > 2 * math.hypot(trial.error, other.error)


def _error(returns: list[float]) -> float:
    """The standard error of their mean."""
    return pstdev(returns) / math.sqrt(len(returns))


def warn_unless_it_beats_chance(made: Choice, metrics: Mapping[str, float], run: Record) -> None:
    """Given a run's last metrics."""
    prefix = "eval_" if "eval_return" in metrics else ""
    if f"{prefix}return" not in metrics:
        return
    score, mark = metrics[f"{prefix}return"], made.chance.over(metrics[f"{prefix}length"]) if made.chance else -math.inf
    if score <= mark and not _was_unlucky(score, run, mark):
        cause = f"scores {score:.4g}, which is no better than playing at random or doing nothing"
    elif metrics.get(f"{prefix}is_success") == 0:
        cause = "never succeeds, by the environment's own is_success"
    else:
        return
    warnings.warn(
        f"The task was not learnt: the final policy {cause}. Unless the task allows no better, give it a larger "
        "budget, and see what `tropism check` says of the environment.",
        stacklevel=1,
    )


def _was_unlucky(score: float, run: Record, mark: float) -> bool:
    """Whether many batches of training's episodes beat the mark, and an evaluation is no worse than some of them."""
    return run.scores is not run.returns and run.mean - run.error > mark and score >= min(run.scores)
