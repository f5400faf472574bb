"""`Run`: how one starts or resumes, and what its user can ask of it and change. `loop.py` trains it."""

import time
import weakref
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from torch import nn

from tropism import storage
from tropism.envs.stale import own_changes
from tropism.errors import UsageError
from tropism.learners.protocol import OptimizerFactory
from tropism.learners.registry import LEARNERS, Algo
from tropism.policy import Policy
from tropism.policy.files import AGENTS, ByAgent, policy_for
from tropism.runs import auto, saved
from tropism.runs.config import AUTO, ConfigFile, Objects, merge
from tropism.runs.folder import Folder
from tropism.runs.layout import CONFIG
from tropism.runs.loop import CLOSED, Loop
from tropism.runs.plan import checked_changes, plan_new
from tropism.runs.progress import curve_html
from tropism.runs.request import Request, is_meant, unfinished_request


class Run(Loop):
    """A training run. Iterate over it for a `Report` after each iteration.

    `algo` is "auto", which chooses a learner before the run is ready; a built-in learner's name; or your own learner
    as a class or as "module:Class". `env` is a Gymnasium id, a function that makes one environment, or a vector
    environment (which `eval_env` then stands in for at evaluation). Any setting is a keyword, and wins over the file
    `config`. Nothing is written unless `out` names a folder, and a run that is already there is replaced only with
    `overwrite=True`. `encoder`, `network` and `critic` are your own modules, which are trained in place, or
    "module:function" for what makes one.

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
        encoder: nn.Module | str | None = None,
        network: nn.Module | str | None = None,
        critic: nn.Module | str | None = None,
        optimizer: OptimizerFactory | None = None,
        display: bool = False,
        progress: bool = False,
        **settings: Any,
    ) -> None:
        if isinstance(env, str) and env in (*LEARNERS, AUTO):
            raise UsageError(f"The learner, {env}, comes before the environment.")
        began, folder = time.monotonic(), None if out is None else Folder(Path(out))
        overwrite = bool(settings.pop("overwrite", False))
        if folder and not overwrite:
            folder.refuse_if_used()
        objects = Objects.among(settings, eval_env, optimizer, encoder=encoder, network=network, critic=critic)
        file = ConfigFile.read(Path(config).expanduser()) if config and is_meant(algo) else ConfigFile()
        if is_meant(algo) and is_meant(algo := file.header.get("algo", AUTO)):
            request = Request(env, merge([file.values, settings]), objects, display, progress)
            self._choose(request, folder, overwrite)
            return
        self._begin(plan_new(algo, env, settings, config, objects), env, folder, overwrite, display, progress, began)

    def _choose(self, request: Request, folder: Folder | None, overwrite: bool = False) -> None:
        """Become the run that `auto` chooses."""
        winner, choice = auto.choose(request, folder, overwrite)
        vars(self).update(vars(winner))
        self._config = replace(self._config, choice=choice)
        if still_open := winner._close_learner.detach():
            self._close_learner = weakref.finalize(self, still_open[1])
        if folder:
            assert self._folder and self._saver
            with self._closing_on_failure():
                storage.write_text(self._folder.path / CONFIG, self._config.text())
                auto.promote(folder, self._folder)
        if self.finished:  # within its trial
            self._judge(self.history[-1])

    @classmethod
    def resume(
        cls,
        path: saved.PathLike,
        *,
        steps: int | None = None,
        env: Any = None,
        eval_env: Any = None,
        encoder: nn.Module | str | None = None,
        network: nn.Module | str | None = None,
        critic: nn.Module | str | None = None,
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
        folder = Folder(Path(path))
        if not (folder.path / CONFIG).is_file():
            saved.refuse_lone_policy(folder.path)
            saved.refuse_foreign(folder.path)
            raise UsageError(f"There is no run to resume in {path}: it has no {CONFIG}.")
        objects = Objects.among(settings, eval_env, optimizer, encoder=encoder, network=network, critic=critic)
        changes = settings | ({} if steps is None else {"steps": steps})
        if request := unfinished_request(folder, env, changes, objects, display, progress):
            run._choose(request, folder)
        else:
            run._go_on(folder, algo, env, steps, settings, objects, display, progress)
        if run.finished:
            run.close()
        return run

    @property
    def policy(self) -> Policy:
        """The latest policy. It goes on changing for as long as the run does."""
        return policy_for(None, self._agent.policies)

    @property
    def policies(self) -> dict[str, Policy]:
        """In a game, the policy of each agent that learns. Agents that share one have the same."""
        found = {agent: policy for policy in self._agent.policies for agent in policy.notes.get(AGENTS, ())}
        agents = self._task.roster.agents if self._task.roster else ()
        return ByAgent({agent: found[agent] for agent in agents if agent in found})

    @property
    def eval_return(self) -> float | None:
        """The mean return of the latest evaluation, if there has been one."""
        return self._counters.eval_return

    @property
    def algo(self) -> str:
        """The learner's name."""
        return self._config.algo

    @property
    def out(self) -> Path | None:
        """The run's folder, if it has one."""
        return self._folder.name if self._folder else None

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

    def set(self, **values: float | None) -> None:
        """Change rates and weights, such as `lr` or `entropy_weight`, from the next iteration on.

        Schedules scale the new values. Checkpoints keep them, and `config.yaml` keeps those that the run began with.
        """
        if not (self._close_learner.alive or self.finished):
            raise UsageError(CLOSED)
        self._retune(checked_changes(self._config, self._agent.learner, self.settings, values))
        self._save_if_saved()

    def get_env(self, name: str) -> list[Any]:
        """An attribute of each copy of the environment that training steps, from wherever among the wrappers it is."""
        with own_changes():
            return self._read(
                name, is_open=self._close_learner.alive, has_stepped=self.steps > self.settings.spent_steps
            )

    def set_env(self, **values: Any) -> None:
        """Set attributes on every copy of the environment, from the next step on. An `eval_env` stays as it is.

        Each is set wherever among the wrappers it is found, or is one of a compiled environment's params. Checkpoints
        keep them.
        """
        if not (self._close_learner.alive or self.finished):
            raise UsageError(CLOSED)
        self._change_task(values)
        self._save_if_saved()

    def _save_if_saved(self) -> None:
        """So that a resumed run begins after a change that came after the checkpoint."""
        if self._folder and self._is_saved:
            with self._interrupts, self._folder.held(), self._closing_on_failure():
                self._checkpoint()
            self._interrupts.deliver()

    def value(self, obs: Any, agent: str | None = None) -> float:
        """The critic's estimate of the discounted return from an observation, in the environment's reward units.

        A critic with memory takes it for the first of an episode. `agent` chooses among a game's policies.
        """
        return self._agent.value(obs, self._eval_task, policy_for(agent, self._agent.policies))

    def _repr_html_(self) -> str:
        """In a notebook, a run shows its learning curve."""
        return curve_html(repr(self), self.history)

    def __repr__(self) -> str:
        return f"<Run: {self}, {self.steps:,} steps>"
