"""A learner with what the run keeps on its behalf: the curiosity bonus, the thread count and PyTorch's generator."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import numpy as np
from gymnasium import Space
from torch import nn

from tropism.envs.task import Task
from tropism.errors import DivergenceError, UsageError, as_it_was_read
from tropism.experience.ages import Ages
from tropism.experience.bonus import Bonus
from tropism.learners import protocol
from tropism.learners.imitation import imitate
from tropism.learners.protocol import Context, Contract, Iteration, Learner, OptimizerFactory, Supplies
from tropism.learners.registry import LEARNERS
from tropism.maths.rewards import Conditioner
from tropism.muscles.penalties import make_penalties
from tropism.nets.normalizer import restore_training_states, training_states
from tropism.nets.weights import load_weights, weights_of
from tropism.policy import Inputs, Policy
from tropism.policy.acting import checked_leaves
from tropism.randomness import may_draw
from tropism.runs.compiling import working_time
from tropism.runs.config import Config
from tropism.runs.guard import Guard
from tropism.runs.isolation import Sandbox, find_device
from tropism.seeding import derive
from tropism.settings import Settings
from tropism.settings.demonstrations import DemonstrationSettings
from tropism.spaces import describe, ordered_like
from tropism.threads import choose_threads


@dataclass(frozen=True)
class Objects:
    """What a user may hand to a run that no file can hold."""

    eval_env: Any = None
    encoder: nn.Module | None = None
    network: nn.Module | None = None
    critic: nn.Module | None = None
    optimizer: OptimizerFactory | None = None
    demonstrations: Any = None  # where they are not named by the setting

    def __post_init__(self) -> None:
        for name in ("encoder", "network", "critic"):
            if not isinstance(module := getattr(self, name), nn.Module | None):
                raise UsageError(f"{name} must be an instance of torch.nn.Module, not {module!r}.")
        if self.optimizer is not None and not callable(self.optimizer):
            raise UsageError(
                "optimizer must be a function from parameters to an optimiser, such as "
                f"`lambda parameters: torch.optim.SGD(parameters, lr=0.01)`, "
                f"not an instance of {type(self.optimizer).__name__}."
            )

    def given(self) -> tuple[str, ...]:
        return tuple(field.name for field in fields(self) if getattr(self, field.name) is not None)


class Agent:
    def __init__(
        self,
        learner: type[Learner],
        config: Config,
        task: Task,
        objects: Objects,
        start: Policy | None,
        observation_space: Space | None = None,
    ) -> None:
        """`start` is the policy that `init_from` names, and `observation_space` is that of a run being resumed.

        Either fixes the order in which a Dict's parts are read, whatever order the task has them in.
        """
        settings = config.settings
        self._config, is_new = config, observation_space is None
        _refuse_unused(learner, config, objects)
        self.device = find_device(settings.device)
        self._sandbox = Sandbox(derive(settings.seed, "torch"), self.device)
        earlier = start.observation_space if start else observation_space
        spaces = ordered_like(task.observation_space, earlier), task.action_space

        def make_policy(**options: Any) -> Policy:
            policy = Policy(*spaces, settings, encoder=objects.encoder, network=objects.network, **options)
            if start is not None:
                policy.adopt(start)
            policy.to(self.device)
            if is_new:
                policy.check_modules()
                if start is not None and start.squash != policy.squash:
                    imitate(policy, start.to(self.device), task, settings)
            return policy

        with self._sandbox.entered(threads=1), as_it_was_read(settings.observer_version):
            self._bonus: Bonus | None = None
            if settings.curiosity:
                from tropism.curiosity import make_bonus

                self._bonus = make_bonus(settings, *spaces)
            extras = _demonstrations(settings, objects, task), partial(make_penalties, settings, task)
            supplies = Supplies(self._bonus, objects.critic, objects.optimizer, *extras)
            self._context = Context(settings, task, make_policy, supplies)
            try:
                self.learner = learner(settings, self._context)
                self._contract = Contract(config.algo, self.learner)
                protocol.seal_context(self._context)
            except BaseException:
                protocol.close_context(self._context)
                raise
        self.policy = self.learner.policy
        self.threads = settings.threads or choose_threads(self.policy)
        self._ages: Ages | None = None
        self._guard = Guard(self.policy)
        modules = [module for module in (objects.encoder, objects.network, objects.critic) if module is not None]
        users_code = may_draw(*modules) or objects.optimizer or config.algo not in LEARNERS
        if task.masked:
            self.policy.notes["masked"] = True
        self._note_fitted(start.notes.get("fitted", ()) if start else ())
        self._sandbox.expect(bool(users_code or getattr(self.learner, "extra_losses", None)), modules)

    def check_policy(self) -> None:
        """Before each iteration, in case the user's loop has touched it."""
        self._guard.before_iteration()

    def step(self, steps: int, horizon: int) -> tuple[Iteration, float]:
        """One iteration, and the seconds it took, less any spent on compiling kernels or loading them from disk."""
        with self._sandbox.entered(self.threads):
            began = working_time()
            iteration = self._contract.step(1 - steps / horizon)
            seconds = working_time() - began
            if not steps:
                self.policy.warn_of_large_inputs()
        bad_metrics = ((name, value) for name, value in iteration.metrics.items() if not math.isfinite(value))
        if bad := next(bad_metrics, None) or self._guard.first_bad_weight():
            raise DivergenceError(
                f"Training diverged after {steps:,} steps: {bad[0]} became {bad[1]}. Any earlier checkpoint is "
                "intact. Try a lower lr, or rewards and observations on a smaller scale."
            )
        return iteration, seconds

    @property
    def is_finite(self) -> bool:
        return self._guard.first_bad_weight() is None

    def value(self, obs: Any, eval_task: Task | None) -> float:
        if not hasattr(self.learner, "value") or not self._config.settings.extrinsic_weight:
            raise UsageError(f"{self._config.algo} has no critic of the environment's reward here, and so no value.")
        self._guard.before_iteration()
        leaves = {path: leaf[None, None] for path, leaf in checked_leaves(self.policy, obs).items()}
        blank = np.zeros((1, 1, self.policy.actions.size), np.float32)
        with Sandbox(0, self.device).entered(threads=1):
            value = self.learner.value(Inputs(leaves, np.ones((1, 1), bool), blank, np.zeros((1, 1))))
            conditioner = getattr(self.learner, "conditioner", None)
            if not isinstance(conditioner, Conditioner):
                return value
            if not conditioner.worth_depends_on_age or self.policy.recurrent:
                return value + conditioner.offset_worth()
            self._ages = self._ages or Ages(self.policy, eval_task, conditioner.centring.length)
            return value + conditioner.offset_worth(self._ages.of(leaves))

    def state(self) -> dict[str, Any]:
        return {
            "policy": weights_of(self.policy),
            "statistics": training_states(self.policy.observer),
            "learner": self.learner.state(),
            "context": protocol.context_state(self._context),
            "bonus": self._bonus and self._bonus.state(),
            "generators": self._sandbox.draws.state(),
            "spaces": [describe(self.policy.observation_space), describe(self.policy.action_space)],
            "masked": self.policy.notes.get("masked", False),
            "fitted": self.policy.notes.get("fitted", []),
        }

    def restore(self, state: dict[str, Any]) -> None:
        with self._sandbox.entered(self.threads):
            load_weights(self.policy, state["policy"])
            restore_training_states(self.policy.observer, state["statistics"])
            self.learner.restore(state["learner"])
            if state["context"]:
                protocol.restore_context(self._context, state["context"])
            if self._bonus:
                self._bonus.restore(state["bonus"])
        self._sandbox.draws.restore(state["generators"], self.device)
        if state["masked"]:
            self.policy.notes["masked"] = True
        self._note_fitted(state["fitted"])

    def _note_fitted(self, conditions: Sequence[str]) -> None:
        """Units that were once fitted to recorded rates may keep the marks, so comparisons must know."""
        if conditions:
            self.policy.notes["fitted"] = sorted({*self.policy.notes.get("fitted", ()), *conditions})

    def close(self) -> None:
        protocol.close_context(self._context)
        if hasattr(self.learner, "close"):
            self.learner.close()


def _demonstrations(settings: Settings, objects: Objects, task: Task) -> Any:
    source = getattr(settings, "demonstrations", None) if objects.demonstrations is None else objects.demonstrations
    if source is None or not isinstance(settings, DemonstrationSettings):
        return None
    from tropism.runs.sources import read_demonstrations  # not above, since few runs need the analysis package

    return read_demonstrations(source, task.max_episode_steps)


def _refuse_unused(learner: type[Learner], config: Config, objects: Objects) -> None:
    given = {"critic": objects.critic, "optimizer": objects.optimizer, "curiosity": config.settings.curiosity}
    if objects.demonstrations is not None and "demonstrations" not in getattr(learner, "uses", ()):
        raise UsageError(f"{config.algo} has no use for demonstrations=, which bc, sac and dqn take.")
    for name, value in given.items():
        if value is not None and name not in getattr(learner, "uses", ()):
            takers = "ppo, a2c and sac" if name == "critic" else "ppo, a2c, sac and dqn"
            raise UsageError(f"{config.algo} has no use for {name}=, which {takers} take.")


def demonstrations_among(settings: dict[str, Any]) -> Any:
    """Take them out if they are an object. A name or a path is a setting like any other."""
    is_a_name = isinstance(settings.get("demonstrations"), str | os.PathLike | None)
    return None if is_a_name else settings.pop("demonstrations")
