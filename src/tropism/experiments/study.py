"""An Optuna study on SQLite. Only this process opens it: a trial takes along what it needs to prune itself."""

import json
import sqlite3
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from tropism import storage
from tropism.errors import FormatError, TropismError, UsageError, require
from tropism.experiments.results import differences, recipe
from tropism.runs.config import Config
from tropism.runs.run import Run
from tropism.seeding import derive

optuna = require("optuna", "tune")
State = optuna.trial.TrialState

_NAME = "tropism"
_RANDOM_TRIALS = 8  # before TPE has anything to model
_UNPRUNED_TRIALS = 5
_UNPRUNED_SHARE = 0.3  # of each trial's steps


class Outcome(NamedTuple):
    evaluations: dict[int, float]  # by the step that each fell due at, which is the same in every trial
    pruned: bool

    @property
    def score(self) -> float:
        return self.evaluations[max(self.evaluations)]


@dataclass(frozen=True)
class Trial:
    number: int
    params: dict[str, Any]
    base: Config
    rivals: list[Any]  # the trials that were complete when this one began

    @property
    def seed(self) -> int:
        """Each trial has its own, so that the search cannot fit one seed's luck."""
        return derive(self.base.settings.seed, "trial", self.number)

    def train(self) -> Outcome:
        """Train until the end, or until the best evaluation so far is below the rivals' median at the same step."""
        settings, evaluations = self.base.settings, {}
        assert settings.eval_every
        pruner = optuna.pruners.MedianPruner(_UNPRUNED_TRIALS, int(_UNPRUNED_SHARE * settings.steps))
        with _quietly():
            local = optuna.create_study(direction="maximize", pruner=pruner)
            local.add_trials(self.rivals)
            judge = local.ask()
        chosen: dict[str, Any] = {**dict(settings), **self.params, "seed": self.seed}
        with Run(self.base.algo, self.base.env, **chosen) as run:
            for report in run:
                if "eval_return" in report.metrics:
                    step = min(report.steps, settings.steps)
                    step -= step % settings.eval_every if step < settings.steps else 0
                    evaluations[step] = report.metrics["eval_return"]
                    judge.report(evaluations[step], step)
                    if not run.finished and judge.should_prune():
                        return Outcome(evaluations, pruned=True)
        return Outcome(evaluations, pruned=False)


class Study:
    def __init__(self, database: Any, path: Path, base: Config, space: Mapping[str, Any]) -> None:
        self._database, self._base, self._space = database, base, dict(space)
        self._study = optuna.create_study(storage=database, study_name=_NAME, direction="maximize", load_if_exists=True)
        ranges = {"space": {name: str(space[name]) for name in sorted(space)}, "seed": base.settings.seed}
        now = json.loads(json.dumps({"format": storage.FORMAT} | recipe(base) | ranges))
        before = self._study.user_attrs.get(_NAME, now)
        storage.check_format(path, before.get("format"))
        if changed := differences(before | {"format": storage.FORMAT}, now):
            raise UsageError(f"{path} holds a search with {changed}. Give the same settings, or another --out.")
        self._study.set_user_attr(_NAME, now)

    def ended(self) -> list[Any]:
        return self._study.get_trials(deepcopy=False, states=(State.COMPLETE, State.PRUNED, State.FAIL))

    def ranking(self) -> list[Any]:
        """Complete trials, best first. Of those that end level, the one that scored more on the way comes first."""
        return sorted(self._complete(), key=lambda trial: (-trial.value, -fmean(trial.intermediate_values.values())))

    def ask(self, total: int) -> Iterator[Trial]:
        """Trials up to `total`, beginning with any that were interrupted. Each is drawn from the results so far."""
        unfinished = {trial.number for trial in self._study.get_trials(deepcopy=False, states=(State.RUNNING,))}
        count = len(self._study.get_trials(deepcopy=False))
        for number in [*sorted(unfinished), *range(count, total)]:
            seed = derive(self._base.settings.seed, "sampler", number) % 2**32  # so that resuming changes nothing
            sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed, constant_liar=True)
            self._study.sampler = sampler
            handle = self._handle(number) if number in unfinished else self._study.ask()
            params = {name: _suggest(handle, name, distribution) for name, distribution in self._space.items()}
            yield Trial(handle.number, params, self._base, self._complete())

    def tell(self, trial: Trial, outcome: Outcome | TropismError) -> None:
        handle = self._handle(trial.number)
        handle.set_user_attr("seed", trial.seed)
        if isinstance(outcome, TropismError):
            handle.set_user_attr("error", str(outcome))
            self._study.tell(handle, state=State.FAIL)
            return
        for step, value in outcome.evaluations.items():
            handle.report(value, step)
        self._study.tell(handle, *((None, State.PRUNED) if outcome.pruned else (outcome.score, State.COMPLETE)))

    def _complete(self) -> list[Any]:
        return self._study.get_trials(deepcopy=False, states=(State.COMPLETE,))

    def _handle(self, number: int) -> Any:
        study_id = self._database.get_study_id_from_name(_NAME)
        return optuna.Trial(self._study, self._database.get_trial_id_from_study_id_trial_number(study_id, number))


def _suggest(handle: Any, name: str, distribution: Any) -> Any:
    """A value that the trial already has comes back as it is."""
    if isinstance(distribution, optuna.distributions.CategoricalDistribution):
        return handle.suggest_categorical(name, distribution.choices)
    whole = isinstance(distribution, optuna.distributions.IntDistribution)
    suggest = handle.suggest_int if whole else handle.suggest_float
    return suggest(name, distribution.low, distribution.high, log=distribution.log)


@contextmanager
def open_study(path: Path, base: Config, space: Mapping[str, Any]) -> Iterator[Study]:
    """Start a study, or go on with the one in `path`, provided that it is a search for the same thing."""
    with _quietly():
        try:
            # The path stays out of the URL, since SQLAlchemy's releases differ in how they unquote one.
            connect = partial(sqlite3.connect, path, check_same_thread=False)
            database = optuna.storages.RDBStorage(f"sqlite:///{path.name}", engine_kwargs={"creator": connect})
        except Exception as error:
            cause = str(error).partition("\n")[0]
            raise FormatError(f"{path} cannot be opened as an Optuna study: {cause}") from None
        try:
            yield Study(database, path, base, space)
        finally:
            database.remove_session()
            database.engine.dispose()


@contextmanager
def _quietly() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)
