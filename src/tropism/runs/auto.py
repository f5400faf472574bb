"""`auto`: survey a task, try what `choice.py` proposes, and go on with the learner that learns.

Each trial is a plain run that was planned for all the steps that are left, so the winner loses nothing by its trial.
With a folder, trials keep theirs inside it, and the winner's files are then moved up.
"""

import copy
import json
import shutil
import sys
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import asdict
from statistics import fmean
from typing import Any, NamedTuple, TextIO, cast

from tropism import storage
from tropism.envs.task import Task
from tropism.errors import UsageError
from tropism.learners.registry import find_learner
from tropism.runs import choice, judging
from tropism.runs.choice import Candidate
from tropism.runs.config import Choice, Objects
from tropism.runs.console import Forgiving
from tropism.runs.defaults import Traits
from tropism.runs.folder import Folder
from tropism.runs.isolation import find_device
from tropism.runs.judging import Record
from tropism.runs.layout import CHECKPOINT, CHOOSING, CONFIG
from tropism.runs.opponents import make_task
from tropism.runs.request import Request
from tropism.runs.survey import Survey, survey
from tropism.runs.trial import Trial
from tropism.runs.validation import validate, validate_common
from tropism.settings import Settings

_SURVEY_STEPS, _SURVEY_SHARE, _SURVEY_SECONDS = 2_000, 0.04, 10.0  # the most that it takes
_TRIAL_SHARE, _PATIENT_SHARE, _RACE_SHARE = 0.25, 0.5, 0.15  # of what is left: usually, for a rare reward, and each
_LONGEST_SHARE, _RACES_SHARE = 0.4, 0.6  # to which a trial grows so as to be fair; and all those of a race together
_FEWEST_LEFT = 0.3  # of the budget, for another round to be worth beginning
_FEWEST_STEPS = 5_000  # that must be left, for any trial to be worth its steps
_GAME_STEPS = 1_000_000
_ADDITIONS = {"core", "curiosity"}  # a candidate that rests on one is no use where the user has ruled it out
_OWN_LEARNERS = ("ppo", "sac", "dqn")
_UNTRIED = Record(0, [], [])


class _Tried(NamedTuple):
    candidate: Candidate
    run: Trial
    record: Record


def choose(request: Request, folder: Folder | None, overwrite: bool) -> tuple[Trial, Choice]:
    """The winner, paused, and the account of the choice. The folder stays locked, for `promote`."""
    chooser = _Chooser(request, folder)
    if folder is None:
        return chooser.choose()
    made = folder.make()
    folder.lock()
    is_new = not (folder.path / CONFIG).exists()
    try:
        if is_new or overwrite:
            shutil.rmtree(folder.path / CHOOSING, ignore_errors=True)
        if is_new:
            storage.write_text(folder.path / CONFIG, request.text())
        return chooser.choose()
    except BaseException as error:
        if (
            isinstance(error, Exception)
            and (is_new or overwrite)
            and not any(folder.path.glob(f"{CHOOSING}/*/{CHECKPOINT}"))
        ):
            shutil.rmtree(folder.path / CHOOSING, ignore_errors=True)
            folder.discard(made if is_new else None)
        folder.release()
        raise


class _Chooser:
    def __init__(self, request: Request, folder: Folder | None) -> None:
        self._request, self._folder, self._began = request, folder, time.monotonic()
        self._place = folder.path / CHOOSING if folder else None
        self.why: list[str] = []
        self._rounds: list[list[Candidate]] = []  # that have been tried
        self._open: list[Trial] = []
        self._spent = 0  # steps
        given = request.given
        common = validate_common({name: value for name, value in given.items() if name in Settings.model_fields})
        find_device(common.device)
        if request.objects.critic is not None or common.critic:
            raise UsageError("What a critic must give depends on the learner, so name one: ppo, a2c or sac.")
        self._takers = [algo for algo in _OWN_LEARNERS if _takes(algo, given, request.objects)]
        if not self._takers:
            validate("ppo", given)
            raise UsageError("No one of ppo, sac and dqn takes all of these settings. Name a learner.")
        self._common, self._seconds = common, common.minutes and 60 * common.minutes
        self._steps = common.steps if "steps" in given else None

    def choose(self) -> tuple[Trial, Choice]:
        task = make_task(
            self._request.env,
            self._common.model_copy(update={"backend": "envpool" if self._common.backend == "envpool" else "auto"}),
        )
        if task.roster and task.roster.is_joint:
            return self._for_several_agents(), Choice(tuple(self.why), None)
        traits = Traits(self._common, task, frozenset(self._request.given), self._request.objects.given())
        seen = self._survey(task, tries_idling=traits.continuous and traits.is_small)
        if self._steps is None and not self._seconds:
            self._steps, reason = choice.budget(traits, seen)
            self._say(f"The budget is {self._steps:,} steps, since {reason}.")
        try:
            best = self._search(traits, seen)
        except BaseException:
            with ExitStack() as trials:
                for trial in self._open:
                    trials.callback(trial.close)
            raise
        self._say(_verdict(best.candidate, best.record, is_chosen=True))
        return best.run, Choice(tuple(self.why), judging.chance(seen))

    def _search(self, task: Traits, seen: Survey) -> _Tried:
        """Round by round, until one learns or the budget allows no other."""
        self._spent, modules = seen.steps, self._request.objects.modules()
        weights = [copy.deepcopy(module.state_dict()) for module in modules]
        rounds = self._possible(choice.candidates(task, seen, self._steps, self._seconds), task)
        for number, group in enumerate(rounds):
            for module, first in zip(modules, weights if number else ()):
                module.load_state_dict(first)
            is_hurried = bool(self._steps and self._steps - self._spent < _FEWEST_STEPS)
            group = group[: 1 if is_hurried else self._fair_racers(task) if number else None]
            share = self._share(len(group), task, _PATIENT_SHARE if seen.reward_is_rare else _TRIAL_SHARE)
            is_last = is_hurried or number == len(rounds) - 1 or self._left() * (1 - share) < _FEWEST_LEFT
            tried = self._try(group, 0.0 if is_last and len(group) == 1 else share)
            is_over = tried[-1].run.finished
            records = judging.with_stretches([each.record for each in tried], task, seen)
            tried = [each._replace(record=record) for each, record in zip(tried, records)]
            margins = [each.candidate.needs_margin for each in tried]
            best = tried[-1 if is_over else judging.winner(records, margins, task, seen)]
            is_learning = judging.is_learning(best.record, task, seen)
            is_halfway = not (is_learning or modules) and judging.beats_only_random_play(best.record, seen)
            goes_on = is_over or is_learning or is_last or is_halfway
            self._drop(each for each in tried if each is not best or not goes_on)
            if is_halfway and not (is_over or is_last):
                return self._challenged(best, rounds[-1][: self._fair_racers(task)], "does worse than doing nothing")
            if is_learning and not (is_over or modules) and judging.has_stalled(best.record, task, seen):
                others = self._possible([choice.challengers(best.candidate, task, seen)], task)
                return self._challenged(best, others[0], "has stopped improving") if others else best
            if goes_on:
                return best
        raise AssertionError("The last round always has a winner.")

    def _challenged(self, leader: _Tried, others: list[Candidate], doubt: str) -> _Tried:
        """It has learnt something, and the task may allow more. It waits while others are tried."""
        if self._left() * (1 - _RACES_SHARE) < _FEWEST_LEFT / 2:
            return leader
        self._say(f"{leader.candidate.name} {doubt}, so others are tried, in case the task allows more.")
        spent, began = self._spent, time.monotonic()
        tried = self._try(others, min(_RACES_SHARE / len(others), _TRIAL_SHARE))
        better = [each for each in tried if judging.is_clearly_better(each.record, leader.record)]
        best = tried[-1] if tried[-1].run.finished else max(better, key=lambda each: each.record.mean, default=leader)
        self._drop(each for each in (leader, *tried) if each is not best)
        if best is leader:
            leader.run.skip(self._spent - spent, time.monotonic() - began)
        return best

    def _for_several_agents(self) -> Trial:
        """Their returns against each other say nothing of which learner is better, so there is no trial."""
        chosen, budget = Candidate(self._takers[0], {}, "it takes every kind of game"), dict[str, Any]()
        if self._steps is None and not self._seconds:
            budget["steps"] = _GAME_STEPS
            self._say(f"The budget is {_GAME_STEPS:,} steps, since several agents learn.")
        self._say(_verdict(chosen, _UNTRIED, is_chosen=True))
        return self._start(chosen.algo, budget | self._request.given, f"1-1-{chosen.algo}")

    def _start(self, algo: str, settings: dict[str, Any], name: str) -> Trial:
        return Trial(self._request, algo, settings, self._place and self._place / name, self._folder)

    def _survey(self, task: Task, tries_idling: bool) -> Survey:
        file = self._place and self._place / "survey.json"
        if file and file.is_file():
            seen = Survey(**json.loads(file.read_text(encoding="utf-8")))
        else:
            steps = min(_SURVEY_STEPS, max(int(_SURVEY_SHARE * (self._steps or 10**9)), 1))
            seconds = min(_SURVEY_SECONDS, _SURVEY_SHARE * (self._seconds or 10**9))
            seen = survey(task, self._common, steps, seconds, tries_idling)
            if file:
                file.parent.mkdir(exist_ok=True)
                storage.write_text(file, json.dumps(asdict(seen)))
        score = f", and scored {fmean(seen.returns):.4g}" if seen.returns else ""
        self._say(f"Random play took {seen.steps:,} steps of {1e6 * seen.step_seconds:,.0f} microseconds{score}.")
        return seen

    def _possible(self, rounds: Iterable[list[Candidate]], task: Traits) -> list[list[Candidate]]:
        """Without repeats, and without those that would go against what the user gave."""
        given, objects = self._request.given, self._request.objects
        fixed = set(given) | (
            {"core"} if objects.network is not None or {"network", "init_from"} & set(given) else set()
        )
        suits = {"ppo": True, "sac": task.continuous and task.is_bounded, "dqn": task.discrete}
        takers = [algo for algo in self._takers if suits[algo]]
        if not takers:
            raise UsageError(f"The settings are those of {' or '.join(self._takers)}, which cannot take these actions.")
        found: list[list[Candidate]] = []
        for group in rounds:
            kept: list[Candidate] = []
            for each in group:
                if any(given.get(name) in (None, "none") for name in fixed & each.settings.keys() & _ADDITIONS):
                    continue
                if each.algo not in takers:
                    each = Candidate(takers[0], {}, f"{each.algo} does not take all that you gave")
                each = each._replace(
                    settings={name: value for name, value in each.settings.items() if name not in fixed}
                )
                if each.name not in [other.name for some in (*self._rounds, *found, kept) for other in some]:
                    kept.append(each)
            found += [kept[: 1 if objects.modules() else None]] if kept else []  # modules are trained in place
        return found

    def _seconds_left(self) -> float:
        return max((self._seconds or 0) - (time.monotonic() - self._began), 0.1)

    def _left(self) -> float:
        """The share of the budget."""
        by_steps = 1 - self._spent / self._steps if self._steps else 1.0
        return min(by_steps, self._seconds_left() / self._seconds if self._seconds else 1.0)

    def _fair_racers(self, task: Traits) -> int | None:
        """How many can still have trials that are long enough to judge. A clock's steps cannot be foreseen."""
        return self._steps and max(int(_RACES_SHARE * (self._steps - self._spent) / judging.fair_trial(task)), 1)

    def _share(self, racers: int, task: Traits, alone: float) -> float:
        """Of what is left, for each trial of a round. It grows a little if the trial can then be judged."""
        usual, most = (
            (alone, _LONGEST_SHARE) if racers == 1 else (_RACE_SHARE, min(_RACES_SHARE / racers, _TRIAL_SHARE))
        )
        fair = 1.1 * judging.fair_trial(task) / max(self._steps - self._spent, 1) if self._steps else 0.0
        return fair if usual < fair <= most else usual

    def _try(self, group: list[Candidate], share: float) -> list[_Tried]:
        """Each is planned for all that will be left after the others' trials."""
        self._rounds.append(group)
        others = (len(group) - 1) * int(share * (self._steps - self._spent)) if self._steps else 0
        budget: dict[str, Any] = {"spent_steps": self._spent + others}
        if self._steps:
            budget["steps"] = max(self._steps, self._spent + others + 1)
        own = 1 - (len(group) - 1) * share
        if self._seconds:
            budget["minutes"] = own * self._seconds_left() / 60
        tried = []
        for k, each in enumerate(group):
            name = f"{len(self._rounds)}-{k + 1}-{each.algo}"
            self._show(f"Trying {each.name}.")
            self._open.append(run := self._start(each.algo, each.settings | self._request.given | budget, name))
            tried.append(_Tried(each, run, run.try_out(share / own) if share else _UNTRIED))
            if run.finished:  # by `stop_at`, or in one long iteration
                break
        self._spent += sum(each.record.steps for each in tried)
        return tried

    def _drop(self, losers: Iterable[_Tried]) -> None:
        for each in losers:
            self._say(_verdict(each.candidate, each.record, is_chosen=False))
            self._open.remove(each.run)
            each.run.close()

    def _say(self, line: str) -> None:
        self.why.append(line)
        self._show(line)

    def _show(self, line: str) -> None:
        if self._request.progress:
            print(line, file=cast(TextIO, Forgiving(sys.stdout)), flush=True)


def _verdict(candidate: Candidate, trial: Record, is_chosen: bool) -> str:
    score = f" After {trial.steps:,} steps, it scored {trial.mean:.4g} in training." if trial.returns else ""
    if is_chosen:
        return f"Chose {candidate.name}: {candidate.why}.{score}"
    return f"Tried and dropped {candidate.name}.{score}"


def _takes(algo: str, given: Mapping[str, Any], objects: Objects) -> bool:
    learner: Any = find_learner(algo)
    return given.keys() <= learner.Settings.model_fields.keys() and (
        objects.demonstrations is None or "demonstrations" in learner.uses
    )


def promote(folder: Folder, winner: Folder) -> None:
    """Make the winner, which is paused, the run of the folder that `choose` locked."""
    folder.adopt(winner)
    shutil.rmtree(folder.path / CHOOSING, ignore_errors=True)
    folder.release()
