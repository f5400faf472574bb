"""The training loop: an iterator that owns the counters, evaluation, logging and checkpoints."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from torch import nn

from tropism import storage
from tropism.capture import Captured
from tropism.envs.changes import storable
from tropism.envs.stale import own_changes
from tropism.errors import FormatError, TooManyItemsError, TropismError, UsageError
from tropism.learners.protocol import OptimizerFactory
from tropism.learners.registry import Algo
from tropism.muscles.tasks.verdict import warn_unless_learnt
from tropism.policy import Policy, check_fit
from tropism.runs import saved, watch
from tropism.runs.agent import Agent
from tropism.runs.compiling import CompilingNotice
from tropism.runs.config import Objects, demonstrations_among
from tropism.runs.counters import RunCounters
from tropism.runs.evaluations import Evaluations
from tropism.runs.folder import Folder
from tropism.runs.interrupts import Interrupts
from tropism.runs.isolation import Sandbox
from tropism.runs.layout import CHECKPOINT, CONFIG
from tropism.runs.logs import History, read_metrics
from tropism.runs.paths import RelativePaths
from tropism.runs.plan import Plan, plan_new, plan_resume
from tropism.runs.progress import Progress, curve_html
from tropism.runs.saver import Saver
from tropism.settings import Settings

_CLOSED = "This run is closed. If it has a folder, tropism.resume goes on from its checkpoint."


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


class Run:
    """A training run. Iterate over it for a `Report` after each iteration.

    `algo` is a built-in learner's name, or your own learner as a class or as "module:Class".
    `env` is a Gymnasium id, a function that makes one environment, or a vector environment (which `eval_env` then
    stands in for at evaluation). Any setting is a keyword, and wins over the file `config`. Nothing is written unless
    `out` names a folder, and a run that is already there is replaced only with `overwrite=True`. `encoder`, `network`
    and `critic` are your own modules, trained in place.

    Breaking out of the loop saves a checkpoint, and iterating again goes on from there.
    """

    def __init__(
        self,
        algo: Algo,
        env: Any,
        *,
        out: saved.PathLike | None = None,
        config: saved.PathLike | None = None,
        eval_env: Any = None,
        encoder: nn.Module | None = None,
        network: nn.Module | None = None,
        critic: nn.Module | None = None,
        optimizer: OptimizerFactory | None = None,
        display: bool = False,
        progress: bool = False,
        **settings: Any,
    ) -> None:
        self._folder = None if out is None else Folder(Path(out))
        overwrite = bool(settings.pop("overwrite", False))
        if self._folder and not overwrite:
            self._folder.refuse_if_used()
        objects = Objects(eval_env, encoder, network, critic, optimizer, demonstrations_among(settings))
        plan = plan_new(algo, env, settings, config, objects)
        if plan.config.settings.snapshots and not self._folder:
            raise UsageError("snapshots are kept in the run's folder, so they need out=.")
        relative = RelativePaths.note(env, plan.config.settings, self._folder.path if self._folder else None)
        plan = replace(plan, config=replace(plan.config, relative_paths=relative))
        text = plan.config.text() if self._folder else ""
        self._build(plan, display, progress)
        if self._folder:
            with self._closing_on_failure():
                self._folder.create(text, overwrite)

    @classmethod
    def resume(
        cls,
        path: saved.PathLike,
        *,
        steps: int | None = None,
        env: Any = None,
        eval_env: Any = None,
        encoder: nn.Module | None = None,
        network: nn.Module | None = None,
        critic: nn.Module | None = None,
        optimizer: OptimizerFactory | None = None,
        display: bool = False,
        progress: bool = False,
        **settings: Any,
    ) -> Self:
        """The run in a folder, as it was at its last checkpoint. `tropism.resume` also trains it to the end.

        A learner of your own that cannot be imported by its name is handed over again, as `algo=`.
        """
        algo = settings.pop("algo", None)
        run = cls.__new__(cls)
        run._folder = folder = Folder(Path(path))
        if not (folder.path / CONFIG).is_file():
            saved.refuse_lone_policy(folder.path)
            saved.refuse_foreign(folder.path)
            raise UsageError(f"There is no run to resume in {path}: it has no {CONFIG}.")
        folder.lock()
        try:
            objects = Objects(eval_env, encoder, network, critic, optimizer, demonstrations_among(settings))
            plan = plan_resume(folder, algo, env, steps, settings, objects)
            run._build(plan, display, progress)
            with run._closing_on_failure():
                if plan.checkpoint:
                    run._restore(plan.checkpoint, folder.path / CHECKPOINT)
                assert run._saver
                run._saver.resume(plan.checkpoint, run._counters)
                if plan.checkpoint and (waiting := plan.checkpoint["set_env"]["waiting"]):
                    run._change_task(waiting)
                if steps is not None or settings:
                    storage.write_text(folder.path / CONFIG, plan.config.text())
        except BaseException:
            folder.release()
            raise
        if run.finished:
            run.close()
        return run

    def _build(self, plan: Plan, display: bool, progress: bool) -> None:
        self._config, self._task, self._eval_task = plan.config, plan.task, plan.evaluation_task()
        self._display, self._shows_progress, self._suited = display, progress, plan.suited
        if display:
            if self._eval_task is None or self.settings.eval_every == 0:
                raise UsageError("display shows the policy at each evaluation, and this run has none.")
            watch.check_screen(self._eval_task)
        self._compiling = CompilingNotice(progress)
        with self._compiling.listening():
            self._agent = Agent(plan)
        self._evaluations = self._eval_task and Evaluations(self._eval_task, self.settings)
        self._waiting: dict[str, Any] = {}  # set after the last step, and so of use only if the run is extended
        self._stale, opened = self._task.stale_copies(), ExitStack()
        for part in filter(None, (self._task, self._agent, self._evaluations, self._stale)):
            opened.callback(part.close)  # type: ignore[attr-defined]
        self._close_learner = weakref.finalize(self, opened.close)
        self._counters, self._interrupts, self._history = RunCounters(), Interrupts(), History()
        self._progress: Progress | None = None
        self._saver = Saver(self._folder, self.policy, self.settings.checkpoint_every) if self._folder else None
        saved.note_origin(self.policy, plan.config, plan.task)
        if self._eval_task:
            with self._closing_on_failure():
                check_fit(self.policy, self._eval_task)

    def _restore(self, checkpoint: dict[str, Any], path: Path) -> None:
        try:
            # Before the learner, whose environments repeat each change at the step that it came.
            self._task.changes.values = dict(checkpoint["set_env"]["values"])
            with own_changes():
                self._agent.restore(checkpoint["agent"])
        except TropismError:
            raise
        except (KeyError, IndexError, ValueError, RuntimeError) as error:
            raise FormatError(f"{path} does not fit this environment and these modules: {error}") from error
        self._counters = RunCounters.restored(checkpoint["tally"])
        self.policy.notes[saved.SET_ENV] = dict(self._task.changes.values)

    @property
    def policy(self) -> Policy:
        """The latest policy. It goes on changing for as long as the run does."""
        return self._agent.policy

    @property
    def steps(self) -> int:
        """Live agent steps taken in training."""
        return self._counters.steps

    @property
    def train_seconds(self) -> float:
        """Seconds spent collecting and learning, and not on evaluation, saving or compiling kernels."""
        return self._counters.train_seconds

    @property
    def eval_return(self) -> float | None:
        """The mean return of the latest evaluation, if there has been one."""
        return self._counters.eval_return

    @property
    def finished(self) -> bool:
        """Whether the run has reached its horizon, or `stop_at`."""
        is_over = self.steps >= self.settings.steps or self._counters.reached(self.settings.stop_at)
        return is_over and self._counters.unreported is None

    @property
    def settings(self) -> Settings:
        """Every setting as an attribute, with presets applied and the backend chosen."""
        return self._config.settings

    @property
    def fused(self) -> bool:
        """Whether the run learns in kernels, and not by autograd. With your own modules, its first update decides."""
        learner: Any = self._agent.learner
        captured = [each for each in vars(learner).values() if isinstance(each, Captured)]
        if isinstance(main := getattr(learner, "captured", None), Captured):
            captured = [main]
        return not any(each.refusal for each in captured) if captured else getattr(learner, "fused", False)

    @property
    def out(self) -> Path | None:
        """The run's folder, if it has one."""
        return self._folder.name if self._folder else None

    @property
    def history(self) -> list[dict[str, Any]]:
        """Every report's `steps`, `train_seconds` and metrics so far, with what you logged. NaN is left out."""
        if self._folder is None:
            return self._history.read()
        return read_metrics(self._folder.path if self._folder.incoming else self._folder.name)

    def log(self, **values: float) -> None:
        """Add numbers of your own to the latest report: in `history`, in metrics.jsonl and in TensorBoard."""
        row = {"steps": self.steps} | {name: self._counters.users_metric(name, value) for name, value in values.items()}
        if self._folder is None:
            self._history.log(row)
        elif self._is_saved:
            self._folder.log_at_checkpoint(row)
        elif self._close_learner.alive:
            self._folder.log(row)
        else:
            raise UsageError("This run has failed, and its logs end at its last checkpoint.")

    def set_env(self, **values: Any) -> None:
        """Set attributes on every copy of the environment, from the next step on. An `eval_env` stays as it is.

        Each is set wherever among the wrappers it is found, or is one of a compiled environment's params. Checkpoints
        keep them.
        """
        if not (self._close_learner.alive or self.finished):
            raise UsageError(_CLOSED)
        self._change_task(values)
        if self._folder and self._is_saved:  # a resumed run begins after this call
            with self._interrupts, self._folder.held(), self._closing_on_failure():
                self._checkpoint()
            self._interrupts.deliver()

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
        self.policy.notes[saved.SET_ENV] = dict(self._task.changes.values)

    def value(self, obs: Any) -> float:
        """The critic's estimate of the discounted return from an observation, in the environment's reward units.

        A critic with memory takes it for the first of an episode.
        """
        return self._agent.value(obs, self._eval_task)

    def _repr_html_(self) -> str:
        """In a notebook, a run shows its learning curve."""
        return curve_html(repr(self), self.history)

    def __str__(self) -> str:
        path = "fused" if self.fused else "autograd"
        masks = ", with action masks" if self.policy.notes.get("masked") else ""
        return f"{self._config.algo} on {self._task.name}, {path} path, {self.settings.backend} backend{masks}"

    def __repr__(self) -> str:
        return f"<Run: {self}, {self.steps:,} steps>"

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
            raise UsageError(_CLOSED)
        if self._folder:
            self._folder.reclaim()
        try:
            if self._stale:
                self._stale.look(at_once=after_users_code)
            self._agent.guard.before_iteration()
        except UsageError:  # the run is whole, and can go on once that is undone
            self._pause()
            raise
        with self._interrupts:
            with self._closing_on_failure(), self._compiling.listening():
                report = self._iterate()
            if self.finished:
                self.close()
                warn_unless_learnt(report.metrics)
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
        if self._shows_progress and not self._progress:
            self._progress = Progress(str(self), self.steps, settings.steps, self._suited)
        metrics = counters.unreported or counters.add(*self._agent.step(self.steps, settings.steps))
        try:
            if self._evaluations and (counters.unreported or self._evaluations.is_due(counters)):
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
            self._progress.update(self.steps, metrics)
        return Report(self.steps, self.train_seconds, metrics)

    def _evaluate(self, evaluations: Evaluations) -> dict[str, float]:
        counters, seed = self._counters, evaluations.seed

        def after_step(ended: int) -> None:
            if self._interrupts.overdue:
                raise _InterruptedError
            if self._progress:
                self._progress.evaluating(self.steps, ended)

        with Sandbox.to_play(self.policy, seed).entered(self._agent.threads):
            result = evaluations.play(self.policy, counters, after_step)
            if self._display:
                with own_changes():
                    watch.show(self.policy, evaluations.task, seed=seed, stop=lambda: self._interrupts.pending)
        counters.add_evaluation(result)
        if counters.best_return is None or result.mean_return >= counters.best_return:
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
            "set_env": {"values": self._task.changes.values, "waiting": self._waiting},
        }
        self._saver.checkpoint(state, self._counters, self.finished)

    def _pause(self) -> None:
        """Save what is unsaved, and let go of the folder and the terminal."""
        with self._interrupts, self._closing_on_failure():
            if self._folder and self._close_learner.alive and not self._is_saved:
                self._checkpoint()
            self._release()

    def _release(self) -> None:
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
            if self._folder and (self.steps == 0 or self._folder.incoming):
                self._folder.discard()
            elif self._saver and self._close_learner.alive and isinstance(error, TooManyItemsError):
                self._checkpoint()  # it is met in playing, and so never in the middle of an update
            elif self._saver and self._close_learner.alive and isinstance(error, Exception) and self._agent.is_finite:
                self._saver.rescue(self.steps, error)
            self._release()
            self._close_learner()
            raise
