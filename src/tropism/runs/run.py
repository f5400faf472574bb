"""The training loop: an iterator that owns the counters, evaluation, logging and checkpoints."""

import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from torch import nn

from tropism import storage
from tropism.errors import FormatError, TropismError, UsageError
from tropism.experience.evaluation import Evaluator
from tropism.learners.protocol import OptimizerFactory
from tropism.learners.registry import Algo
from tropism.policy import Policy, check_fit, save_policy
from tropism.runs import saved, watch
from tropism.runs.agent import Agent, Objects, demonstrations_among
from tropism.runs.curriculum import Curriculum
from tropism.runs.folder import Folder
from tropism.runs.foreign import refuse_foreign
from tropism.runs.history import History
from tropism.runs.interrupts import Interrupts
from tropism.runs.isolation import Sandbox
from tropism.runs.layout import BEST, CHECKPOINT, CONFIG, POLICY
from tropism.runs.logs import read_metrics
from tropism.runs.notebook import curve_html
from tropism.runs.paths import RelativePaths
from tropism.runs.plan import Plan, plan_new, plan_resume
from tropism.runs.progress import CompilingNotice, Progress
from tropism.runs.tally import Tally
from tropism.seeding import derive
from tropism.settings import Settings
from tropism.tasks.muscles.verdict import warn_unless_learnt

_CHECKPOINT_SECONDS = 60.0
_SAVING_SHARE = 0.05  # of the time, at most: a large replay takes many seconds to write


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
            refuse_foreign(folder.path)
            raise UsageError(f"There is no run to resume in {path}: it has no {CONFIG}.")
        folder.lock()
        try:
            plan = plan_resume(
                folder,
                algo,
                env,
                steps,
                settings,
                Objects(eval_env, encoder, network, critic, optimizer, demonstrations_among(settings)),
            )
            run._build(plan, display, progress)
            with run._closing_on_failure():
                if plan.checkpoint:
                    run._restore(plan.checkpoint, folder.path / CHECKPOINT)
                    run._save_policy(folder.path / POLICY)
                folder.rewind(plan.checkpoint, run.steps)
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
        with self._compiling():
            self._agent = Agent(plan.learner, plan.config, plan.task, plan.objects, plan.start, plan.observation_space)
        self._evaluator: Evaluator | None = None
        self._evaluation_envs, opened = ExitStack(), ExitStack()
        self._curriculum = Curriculum(self._task, self._eval_task)
        opened.callback(self._curriculum.close)
        opened.callback(self._agent.close)
        opened.callback(self._evaluation_envs.close)
        self._close_learner = weakref.finalize(self, opened.close)
        self._tally, self._interrupts, self._history = Tally(), Interrupts(), History()
        self._progress: Progress | None = None
        self._saved_steps, self._save_by = 0, time.monotonic() + _CHECKPOINT_SECONDS
        saved.note_origin(self.policy, plan.config, plan.task)
        if self._eval_task:
            with self._closing_on_failure():
                check_fit(self.policy, self._eval_task)

    def _restore(self, checkpoint: dict[str, Any], path: Path) -> None:
        try:
            with self._curriculum.restoring(checkpoint.get("set_env")):
                self._agent.restore(checkpoint["agent"])
        except TropismError:
            raise
        except (KeyError, IndexError, ValueError, RuntimeError) as error:
            raise FormatError(f"{path} does not fit this environment and these modules: {error}") from error
        self._tally = Tally.restored(checkpoint["tally"])
        self._saved_steps = self.steps

    @property
    def policy(self) -> Policy:
        """The latest policy. It goes on changing for as long as the run does."""
        return self._agent.policy

    @property
    def steps(self) -> int:
        """Live agent steps taken in training."""
        return self._tally.steps

    @property
    def train_seconds(self) -> float:
        """Seconds spent collecting and learning, and not on evaluation, saving or compiling kernels."""
        return self._tally.train_seconds

    @property
    def eval_return(self) -> float | None:
        """The mean return of the latest evaluation, if there has been one."""
        return self._tally.eval_return

    @property
    def finished(self) -> bool:
        """Whether the run has reached its horizon, or `stop_at`."""
        return self.steps >= self.settings.steps or self._tally.reached(self.settings.stop_at)

    @property
    def settings(self) -> Settings:
        """Every setting as an attribute, with presets applied and the backend chosen."""
        return self._config.settings

    @property
    def fused(self) -> bool:
        """Whether the run takes the compiled path, and not autograd."""
        return getattr(self._agent.learner, "fused", False)

    @property
    def out(self) -> Path | None:
        """The run's folder, if it has one."""
        return self._folder.name if self._folder else None

    @property
    def history(self) -> list[dict[str, Any]]:
        """Every report's `steps`, `train_seconds` and metrics so far, with what you logged. NaN is left out."""
        return read_metrics(self._folder.name) if self._folder else self._history.read()

    def log(self, **values: float) -> None:
        """Add numbers of your own to the latest report: in `history`, in metrics.jsonl and in TensorBoard."""
        row = {"steps": self.steps} | {name: self._tally.users_metric(name, value) for name, value in values.items()}
        if self._folder is None:
            self._history.log(row)
        elif self.steps == self._saved_steps:
            self._folder.log_at_checkpoint(row)
        elif self._close_learner.alive:
            self._folder.log(row)
        else:
            raise UsageError("This run has failed, and its logs end at its last checkpoint.")

    def set_env(self, **values: Any) -> None:
        """Set attributes on every copy of the environment, evaluation's too, from the next step on.

        Each is set wherever among the wrappers it is found, or is one of a compiled environment's params. Checkpoints
        keep them.
        """
        if not (self._close_learner.alive or self.finished):
            raise UsageError("This run is closed. If it has a folder, tropism.resume goes on from its checkpoint.")
        self._curriculum.set(values, later=self.finished)
        if self._folder and self.steps == self._saved_steps:  # a resumed run begins after this call
            with self._interrupts, self._folder.held(), self._closing_on_failure():
                self._checkpoint()
            self._interrupts.deliver()

    def value(self, obs: Any) -> float:
        """The critic's estimate of the discounted return from an observation, in the environment's reward units.

        A critic with memory takes it for the first of an episode.
        """
        return self._agent.value(obs)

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
        if self.finished:
            raise StopIteration
        if not self._close_learner.alive:
            raise UsageError("This run is closed. If it has a folder, tropism.resume goes on from its checkpoint.")
        if self._folder:
            self._folder.reclaim()
        with self._interrupts:
            with self._closing_on_failure(), self._compiling():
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
            while not self.finished:
                next(self)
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
        settings, tally = self.settings, self._tally
        if self._shows_progress and not self._progress:
            self._progress = Progress(str(self), self.steps, settings.steps, self._suited)
        iteration, seconds = self._agent.step(self.steps, settings.steps)
        metrics = tally.add(iteration, seconds)
        if self._eval_task and tally.evaluation_is_due(settings):
            metrics |= self._evaluate()
        counters = {"steps": self.steps, "train_seconds": self.train_seconds}
        (self._folder or self._history).log(counters | metrics)
        if self._folder:
            if settings.snapshots:
                self._save_policy(self._folder.snapshot(self.steps))
            if self._checkpoint_is_due():
                self._checkpoint()
        if self._progress:
            self._progress.update(self.steps, metrics)
        return Report(self.steps, self.train_seconds, metrics)

    def _evaluate(self) -> dict[str, float]:
        assert self._eval_task
        tally, seed = self._tally, derive(self.settings.seed, "evaluation")
        if self._evaluator is None:
            evaluator = Evaluator(self._eval_task, self.settings.eval_episodes)
            self._evaluator = self._evaluation_envs.enter_context(closing(evaluator))
        with Sandbox.to_play(self.policy, seed).entered(self._agent.threads):
            result = self._evaluator(self.policy, seed, fused=self.settings.fused)
            if self._display:
                watch.show(self.policy, self._eval_task, seed=seed, stop=lambda: self._interrupts.pending)
        tally.evaluated_at, tally.eval_return = self.steps, float(result.mean_return)
        if tally.best_return is None or tally.eval_return >= tally.best_return:
            tally.best_return = tally.eval_return
            if self._folder:
                self._save_policy(self._folder.path / BEST)
        return tally.evaluation_metrics(result)

    def _checkpoint_is_due(self) -> bool:
        every = self.settings.checkpoint_every
        if every is None:
            return time.monotonic() >= self._save_by
        return every > 0 and self.steps // every > self._saved_steps // every

    def _checkpoint(self) -> None:
        assert self._folder
        began, config = time.monotonic(), {"algo": self._config.algo, **self._config.stored()}
        states = {"tally": self._tally.state(), "agent": self._agent.state(), "set_env": self._curriculum.state()}
        self._folder.save_checkpoint({"config": config, **states})
        self._save_policy(self._folder.path / POLICY)
        if self.steps:
            self._folder.forget_replaced()
        pause = max(_CHECKPOINT_SECONDS, (time.monotonic() - began) / _SAVING_SHARE)
        self._saved_steps, self._save_by = self.steps, began + pause

    def _save_policy(self, path: Path) -> None:
        save_policy(self.policy, path, steps=self.steps)

    def _pause(self) -> None:
        """Save what is unsaved, and let go of the folder and the terminal."""
        with self._interrupts, self._closing_on_failure():
            if self._folder and self._close_learner.alive and self.steps > self._saved_steps:
                self._checkpoint()
            self._let_go()

    def _let_go(self) -> None:
        if self._progress:
            self._progress.close()
            self._progress = None
        if self._folder:
            self._folder.release()

    @contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        """A failure may leave the learner half updated, so nothing more is saved."""
        try:
            yield
        except BaseException:
            if self._folder and self.steps == 0:
                self._folder.discard()
            self._let_go()
            self._close_learner()
            raise
