"""The training loop: an iterator that owns the counters, evaluation, logging and checkpoints."""

import time
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from tropism import storage
from tropism.capture import Captured
from tropism.envs.changes import storable
from tropism.envs.reading import EnvReader
from tropism.envs.stale import own_changes
from tropism.errors import FormatError, TooManyItemsError, TropismError, UsageError
from tropism.learners.registry import Algo
from tropism.muscles.tasks.verdict import warn_unless_learnt
from tropism.policy import check_fit
from tropism.runs import saved, watch
from tropism.runs.compiling import CompilingNotice
from tropism.runs.config import Config, Objects
from tropism.runs.counters import RunCounters
from tropism.runs.evaluations import Evaluations
from tropism.runs.folder import Folder
from tropism.runs.games import GameEvaluations, among_its_own, make_agent
from tropism.runs.horizon import Horizon
from tropism.runs.interrupts import Interrupts
from tropism.runs.isolation import Sandbox
from tropism.runs.judging import Record, warn_unless_it_beats_chance
from tropism.runs.layout import CHECKPOINT, CONFIG
from tropism.runs.logs import History, read_metrics
from tropism.runs.paths import RelativePaths
from tropism.runs.plan import Plan, plan_resume
from tropism.runs.progress import Progress
from tropism.runs.saver import Saver
from tropism.settings import Settings

CLOSED = "This run is closed. If it has a folder, tropism.resume goes on from its checkpoint."


class _InterruptedError(Exception):
    """Ends an evaluation early."""


@dataclass(frozen=True)
class Report:
    """Where a run stands after an iteration.

    `metrics` has `return` and `length` (means over the latest episodes; NaN until one has ended), `episodes`, the
    task's and the learner's own metrics, and `eval_return` if this iteration ended with an evaluation.
    """

    steps: int
    train_seconds: float
    metrics: dict[str, float]


class Loop:
    """What a `Run` has in common with one of `auto`'s trials. It starts by `_begin`, or by `_go_on` from a folder."""

    _config: Config
    _saver: Saver | None

    def _begin(
        self,
        plan: Plan,
        env: Any,
        folder: Folder | None,
        overwrite: bool,
        display: bool,
        progress: bool,
        began: float,
        home: Folder | None = None,
    ) -> None:
        """`home` is where the run will end up, if that is not its `folder`."""
        self._folder, home = folder, home or folder
        if plan.config.settings.snapshots and not folder:
            raise UsageError("snapshots are kept in the run's folder, so they need out=.")
        relative = RelativePaths.note(env, plan.config.settings, home.path if home else None)
        plan = replace(plan, config=replace(plan.config, relative_paths=relative))
        text = plan.config.text() if folder else ""
        self._build(plan, display, progress, began)
        if folder:
            with self._closing_on_failure():
                folder.create(text, overwrite)

    def _go_on(
        self,
        folder: Folder,
        algo: Algo | None,
        env: Any,
        steps: Any,
        changes: dict[str, Any],
        objects: Objects,
        display: bool,
        progress: bool,
    ) -> None:
        self._folder, began = folder, time.monotonic()
        folder.lock()
        try:
            plan = plan_resume(folder, algo, env, steps, changes, objects)
            self._build(plan, display, progress, began)
            with self._closing_on_failure():
                if plan.checkpoint:
                    self._restore(plan.checkpoint, folder.path / CHECKPOINT)
                assert self._saver
                self._saver.resume(plan.checkpoint, self._counters)
                if plan.checkpoint and (waiting := plan.checkpoint["set_env"]["waiting"]):
                    self._change_task(waiting)
                if steps is not None or changes:
                    storage.write_text(folder.path / CONFIG, plan.config.text())
        except BaseException:
            folder.release()
            raise

    def _build(self, plan: Plan, display: bool, progress: bool, began: float) -> None:
        self._config, self._task, self._eval_task = plan.config, plan.task, plan.evaluation_task()
        self._display, self._shows_progress, self._suited = display, progress, plan.suited
        self._settings = plan.config.settings.model_copy()  # the learner's too, which `set` changes
        if display:
            if self._eval_task is None or self.settings.eval_every == 0:
                raise UsageError("display shows the policy at each evaluation, and this run has none.")
            watch.check_screen(self._eval_task)
        self._set: dict[str, Any] = {}
        plan = replace(plan, config=replace(plan.config, settings=self._settings))
        self._compiling, self._read = CompilingNotice(progress), EnvReader(self._task)
        with self._compiling.listening():
            self._agent = make_agent(plan)
        self._horizon, self._is_on_trial = Horizon(self.settings, began), False
        kind = GameEvaluations if self._task.roster else Evaluations
        self._evaluations = self._eval_task and kind(self._eval_task, self.settings, self._horizon)
        self._waiting: dict[str, Any] = {}  # set after the last step, and so of use only if the run is extended
        self._stale, opened = self._task.stale_copies(), ExitStack()
        for part in filter(None, (self._task, self._agent, self._evaluations, self._stale)):
            opened.callback(part.close)  # type: ignore[attr-defined]
        self._close_learner = weakref.finalize(self, opened.close)
        first = self.settings.spent_steps
        self._counters, self._interrupts, self._history = (
            RunCounters(first, evaluated_at=first),
            Interrupts(),
            History(),
        )
        self._progress: Progress | None = None
        policies = self._agent.policies
        self._saver = Saver(self._folder, policies, self.settings.checkpoint_every, first) if self._folder else None
        for policy in policies:
            saved.note_origin(policy, plan.config, plan.task)
        if self._eval_task:
            with self._closing_on_failure():
                check_fit(self._agent.policy, self._eval_task)

    def _restore(self, checkpoint: dict[str, Any], path: Path) -> None:
        try:
            # Before the learner, whose environments repeat each change at the step that it came.
            self._task.changes.values = dict(checkpoint["set_env"]["values"])
            with own_changes():
                self._agent.restore(checkpoint["agent"])
            if self._evaluations:
                self._evaluations.restore(checkpoint, self._agent.policies)
        except TropismError:
            raise
        except (KeyError, IndexError, ValueError, RuntimeError) as error:
            raise FormatError(f"{path} does not fit this environment and these modules: {error}") from error
        self._counters = RunCounters.restored(checkpoint["tally"])
        self._horizon.restore(checkpoint["horizon"], self.steps)
        unedited = {name for name, value in checkpoint["config"].items() if self._config.stored().get(name) == value}
        self._retune({name: value for name, value in checkpoint["set"].items() if name in unedited})
        self._agent.policy.notes[saved.SET_ENV] = dict(self._task.changes.values)

    @property
    def steps(self) -> int:
        """Live steps taken in training."""
        return self._counters.steps

    @property
    def train_seconds(self) -> float:
        """Seconds spent collecting and learning, and not on evaluation, saving or compiling kernels."""
        return self._counters.train_seconds

    @property
    def finished(self) -> bool:
        """Whether the run has reached its horizon, or `stop_at`."""
        is_over = self.steps >= self._horizon.steps or self._counters.reached(self.settings.stop_at)
        return is_over and self._counters.unreported is None

    @property
    def settings(self) -> Settings:
        """Every setting as an attribute, with presets applied and the backend chosen."""
        return self._settings

    @property
    def why(self) -> tuple[str, ...]:
        """If `auto` chose the learner, what it saw, tried and chose, in a few lines."""
        return self._config.choice.why

    @property
    def fused(self) -> bool:
        """Whether the run learns in kernels, and not by autograd. With your own modules, its first update decides."""
        learner: Any = self._agent.learner
        captured = [each for each in vars(learner).values() if isinstance(each, Captured)]
        if isinstance(main := getattr(learner, "captured", None), Captured):
            captured = [main]
        return not any(each.refusal for each in captured) if captured else getattr(learner, "fused", False)

    @property
    def history(self) -> list[dict[str, Any]]:
        """Every report's `steps`, `train_seconds` and metrics so far, with what you logged. NaN is left out."""
        if self._folder is None:
            return self._history.read()
        return read_metrics(self._folder.path if self._folder.incoming else self._folder.name)

    def _retune(self, values: dict[str, Any]) -> None:
        before = {name: getattr(self.settings, name) for name in values}
        try:
            self._agent.retune(values)
        except UsageError:
            self._agent.retune(before)
            raise
        self._set |= values

    def _change_task(self, given: dict[str, Any]) -> None:
        """Everything is checked before anything is changed."""
        values = {name: storable(name, value) for name, value in given.items()}
        with own_changes():
            differs = self._task.check_changes(values)
            if self.finished:
                self._waiting |= values
                self._task.close()
                return
            self._task.changes.add(values)
        if differs and self._eval_task is self._task:
            self._counters.best_return = None  # only scores on one task are compared
        self._agent.policy.notes[saved.SET_ENV] = dict(self._task.changes.values)

    def __str__(self) -> str:
        path = "fused" if self.fused else "autograd"
        masks = ", with action masks" if self._agent.policy.notes.get("masked") else ""
        device = "" if self.settings.device == "cpu" else f", on {self._agent.policy.device}"
        return f"{self._config.algo} on {self._task.name}, {path} path, {self.settings.backend} backend{masks}{device}"

    def __iter__(self) -> Iterator[Report]:
        try:
            while not self.finished:
                yield next(self)
        except GeneratorExit:  # the user's loop has ended early
            self._pause()

    def __next__(self) -> Report:
        return self._next(after_users_code=True)

    def _next(self, after_users_code: bool) -> Report:
        if self.finished:
            raise StopIteration
        if not self._close_learner.alive:
            raise UsageError(CLOSED)
        if self._folder:
            self._folder.reclaim()
        self._horizon.go_on()
        try:
            if self._stale:
                self._stale.look(at_once=after_users_code)
            self._agent.before_iteration()
        except UsageError:  # the run is whole, and can go on once that is undone
            self._pause()
            raise
        with self._interrupts:
            with self._closing_on_failure(), self._compiling.listening():
                report = self._iterate()
            if self.finished:
                self._read.keep_last()
                self._settle_horizon()
                self.close()
                warn_unless_learnt(report.metrics)
                self._judge(report.metrics)
            elif self._interrupts.pending:
                self._pause()
        self._interrupts.deliver()
        return report

    def finish(self) -> Self:
        """Train to the end."""
        with self._interrupts, self:  # so that no signal falls between two iterations
            first = self.steps
            while not self.finished:
                self._next(after_users_code=self.steps == first)
        return self

    def close(self) -> None:
        """Save a checkpoint, and let go of the environments and the folder. The policy stays usable."""
        self._pause()
        self._close_learner()
        self._interrupts.deliver()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _iterate(self) -> Report:
        settings, counters = self.settings, self._counters
        if self.steps in range(*settings.skipped_steps) and not counters.unreported:
            counters.steps = settings.skipped_steps[1]
        if self._shows_progress and not self._progress:
            self._progress = Progress(str(self), self.steps, self._horizon.steps, self._suited)
            self._suited = {}  # it is said once
        metrics = counters.unreported or self._learn()
        may_evaluate = not self._is_on_trial or settings.stop_at is not None or self.steps >= self._horizon.steps
        try:
            if self._evaluations and may_evaluate and (counters.unreported or self._evaluations.is_due(counters)):
                metrics = metrics | self._evaluate(self._evaluations)
        except _InterruptedError:  # a resumed run begins with it
            counters.unreported = metrics
            return Report(self.steps, self.train_seconds, metrics)
        except TooManyItemsError:
            counters.unreported = metrics
            raise
        was_unreported, counters.unreported = counters.unreported is not None, None
        (self._folder or self._history).log({"steps": self.steps, "train_seconds": self.train_seconds} | metrics)
        if self._saver:
            if settings.snapshots:
                self._saver.save_snapshot(self.steps)
            if was_unreported or self._saver.is_due(self.steps):
                self._checkpoint()
        if self._progress:
            self._progress.update(self.steps, self._horizon.steps, metrics, self._horizon.seconds_left)
        return Report(self.steps, self.train_seconds, metrics)

    def _learn(self) -> dict[str, float]:
        iteration, seconds = self._agent.step(self.steps, self._horizon.remaining(self.steps))
        metrics = self._counters.add(iteration, seconds)
        if self._horizon.allowed:
            reserve = self._evaluations.reserve(self._counters) if self._evaluations else 0.0
            self._horizon.after_iteration(self.steps, iteration.steps, seconds, reserve)
        return metrics

    def _settle_horizon(self) -> None:
        """A run of `minutes` that has ended becomes one of steps, which its config repeats."""
        if self._horizon.allowed:
            self._settle(**self._horizon.as_plain_settings(self.steps))
            if self._folder:
                with self._closing_on_failure():
                    self._checkpoint()
                    storage.write_text(self._folder.path / CONFIG, self._config.text())

    def _judge(self, metrics: Mapping[str, float]) -> None:
        if self.why and not self._counters.reached(self.settings.stop_at):
            warn_unless_it_beats_chance(self._config.choice, metrics, self._record())

    def _record(self) -> Record:
        returns = [episode.total_reward for episode in self._counters.recent]
        return Record(self.steps - self.settings.spent_steps, returns, self.history)

    def _settle(self, **values: Any) -> None:
        """Change settings for good, so that `config.yaml` will hold them."""
        vars(self._settings).update(values)
        self._config = replace(self._config, settings=self._config.settings.model_copy(update=values))

    def _evaluate(self, evaluations: Evaluations) -> dict[str, float]:
        counters, seed = self._counters, evaluations.seed

        def after_step(ended: int) -> None:
            if self._interrupts.overdue:
                raise _InterruptedError
            if self._progress:
                self._progress.evaluating(self.steps, ended)

        with Sandbox.to_play(self._agent.policy, seed).entered(self._agent.threads):
            result = evaluations.play(self._agent.policies, counters, after_step)
            if self._display:
                with own_changes():
                    task = among_its_own(evaluations.task, self._agent.policy, self._agent.policies)
                    watch.show(self._agent.policy, task, seed=seed, stop=lambda: self._interrupts.pending)
        if result is None:
            counters.evaluated_at, counters.eval_return = self.steps, None
            return {}
        counters.add_evaluation(result)
        if evaluations.is_best(result, counters):
            counters.best_return = result.mean_return
            if self._saver:
                self._saver.save_best(self.steps, result.mean_return)
        return counters.evaluation_metrics(result)

    @property
    def _is_saved(self) -> bool:
        return self._saver is not None and self.steps == self._saver.steps

    def _checkpoint(self) -> None:
        assert self._saver
        state = {
            "config": {"algo": self._config.algo, **self._config.stored()},
            "tally": self._counters.state(),
            "agent": self._agent.state(),
            "set": self._set,
            "horizon": self._horizon.state(),
            "set_env": {"values": self._task.changes.values, "waiting": self._waiting},
            **(self._evaluations.state() if self._evaluations else {}),
        }
        self._saver.checkpoint(state, self._counters, self.finished)

    def _pause(self) -> None:
        """Save what is unsaved, and let go of the folder and the terminal."""
        with self._interrupts, self._closing_on_failure():
            if self._folder and self._close_learner.alive and not self._is_saved:
                self._checkpoint()
            self._release()

    def _release(self) -> None:
        self._horizon.pause()
        if self._progress:
            self._progress.close()
            self._progress = None
        if self._folder:
            self._folder.release()

    @contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        """A failure may leave the learner half updated, so only the policy is saved."""
        try:
            yield
        except BaseException as error:
            if self._folder and (self.steps == self.settings.spent_steps or self._folder.incoming):
                self._folder.discard()
            elif self._saver and self._close_learner.alive and isinstance(error, TooManyItemsError):
                self._checkpoint()  # it is met in playing, and so never in the middle of an update
            elif self._saver and self._close_learner.alive and isinstance(error, Exception) and self._agent.is_finite:
                self._saver.rescue(self.steps, error)
            self._release()
            self._close_learner()
            raise
