"""A learner with what the run keeps on its behalf: the curiosity bonus, the thread count and PyTorch's generator."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import nn

from tropism.devices import is_gpu, without_cudnn
from tropism.envs.task import Task
from tropism.errors import DivergenceError, FormatError, UsageError, as_it_was_read
from tropism.experience.ages import Ages
from tropism.experience.bonus import Bonus
from tropism.experience.teams import Team
from tropism.learners import protocol
from tropism.learners.gradient_settings import OptimizerSettings
from tropism.learners.imitation import imitate
from tropism.learners.protocol import Context, Contract, Iteration, Learner, Supplies
from tropism.learners.registry import LEARNERS
from tropism.maths.rewards import Conditioner
from tropism.muscles.penalties import make_penalties
from tropism.nets.normalizer import restore_training_states, training_states
from tropism.nets.weights import as_saved, load_weights, weights_of
from tropism.policy import Inputs, Policy
from tropism.policy.acting import checked_leaves
from tropism.randomness import may_draw
from tropism.runs.compiling import working_time
from tropism.runs.config import Config, Objects
from tropism.runs.isolation import Sandbox, find_device
from tropism.runs.plan import Plan
from tropism.seeding import derive
from tropism.settings import Settings
from tropism.settings.demonstrations import DemonstrationSettings
from tropism.spaces import describe, ordered_like
from tropism.threads import choose_threads


class Agent:
    def __init__(self, plan: Plan, team: Team | None = None) -> None:
        learner, config, task, objects, start = plan.learner, plan.config, plan.task, plan.objects, plan.start
        self._config, settings = config, config.settings
        is_new = plan.checkpoint is None  # not read in `make_policy`, which would keep the checkpoint in memory
        _refuse_unused(learner, config, objects)
        self.device = find_device(settings.device)
        self._sandbox = Sandbox(derive(settings.seed, "torch"), self.device)
        self._sandbox.expect(True, objects.modules())  # they are tried out as they are taken in
        # An earlier policy fixes the order in which a Dict's parts are read, whatever order the task has them in.
        earlier = start.observation_space if start else plan.observation_space
        spaces = ordered_like(task.observation_space, earlier), task.action_space
        given_again = self._as_saved = partial(as_saved, "this run", encoder=objects.encoder, network=objects.network)

        def make_policy(**options: Any) -> Policy:
            with nullcontext() if is_new else given_again(UsageError):
                policy = Policy(*spaces, settings, encoder=objects.encoder, network=objects.network, **options)
            if start is not None:
                policy.adopt(start)
            policy.to(self.device)
            if settings.fused:
                policy.prepare_kernels()
            if is_new:
                with without_cudnn(self.device):
                    policy.check_modules(by_gradient=isinstance(settings, OptimizerSettings))
                    if start is not None and start.squash != policy.squash:
                        imitate(policy, start.to(self.device), task, settings)
            return policy

        with self._sandbox.entered(threads=1), as_it_was_read(settings.old_readings), _moving(objects, self.device):
            self._bonus: Bonus | None = None
            if settings.curiosity:
                from tropism.curiosity import make_bonus

                self._bonus = make_bonus(settings, *spaces)
            extras = _demonstrations(settings, objects, task), partial(make_penalties, settings, task)
            supplies = Supplies(self._bonus, objects.critic, objects.optimizer, *extras, team=team)
            self._context = Context(settings, task, make_policy, supplies)
            try:
                self.learner = learner(settings, self._context)
                self._contract = Contract(config.algo, self.learner)
                protocol.seal_context(self._context)
            except BaseException:
                protocol.close_context(self._context)
                raise
        self.policy, self.policies = self.learner.policy, [self.learner.policy]
        self.threads = settings.threads or (1 if is_gpu(self.device) else choose_threads(self.policy))
        self._ages: Ages | None = None
        self.guard = PolicyGuard(self.policy)
        modules = objects.modules()
        self._modules = modules
        self._users_code_draws = bool(may_draw(*modules) or objects.optimizer or config.algo not in LEARNERS)
        self._note(task.masked, start.notes.get("fitted", ()) if start else ())
        self._expect_draws()

    def _expect_draws(self) -> None:
        self._sandbox.expect(self._users_code_draws or bool(getattr(self.learner, "extra_losses", None)), self._modules)

    def before_iteration(self) -> None:
        self.guard.before_iteration()

    def retune(self, values: dict[str, Any]) -> None:
        """Change settings in place, where the learner and the bonus read them."""
        vars(self._config.settings).update(values)
        if values and hasattr(self.learner, "retune"):
            with self._sandbox.entered(threads=1):
                self.learner.retune()
            self._expect_draws()

    def step(self, steps: int, remaining: float) -> tuple[Iteration, float]:
        """One iteration, and the seconds it took, less any spent on compiling kernels or loading them from disk."""
        with self._sandbox.entered(self.threads):
            began = working_time()
            iteration = self._contract.step(remaining)
            seconds = working_time() - began
            if steps == self._config.settings.spent_steps:
                self.policy.warn_of_large_inputs()
        bad_metrics = ((name, value) for name, value in iteration.metrics.items() if not math.isfinite(value))
        if bad := next(bad_metrics, None) or self.guard.first_bad_weight():
            raise DivergenceError(
                f"Training diverged after {steps:,} steps: {bad[0]} became {bad[1]}. Any earlier checkpoint is "
                "intact. Try a lower lr, or rewards and observations on a smaller scale."
            )
        return iteration, seconds

    @property
    def is_finite(self) -> bool:
        return self.guard.first_bad_weight() is None

    def value(self, obs: Any, eval_task: Task | None, policy: Policy) -> float:
        if not hasattr(self.learner, "value") or not self._config.settings.extrinsic_weight:
            raise UsageError(f"{self._config.algo} has no critic of the environment's reward here, and so no value.")
        self.guard.before_iteration()
        leaves = {path: leaf[None, None] for path, leaf in checked_leaves(policy, obs).items()}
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
            with self._as_saved(FormatError):
                load_weights(self.policy, state["policy"])
            restore_training_states(self.policy.observer, state["statistics"])
            self.learner.restore(state["learner"])
            if state["context"]:
                protocol.restore_context(self._context, state["context"])
            if self._bonus:
                self._bonus.restore(state["bonus"])
        self._sandbox.draws.restore(state["generators"], self.device)
        self._note(state["masked"], state["fitted"])

    def _note(self, masked: bool, fitted: Sequence[str]) -> None:
        """What stays true of a policy once it has been: that it had masks, and the conditions it was fitted in."""
        if masked:
            self.policy.notes["masked"] = True
        if fitted:  # its units may keep the marks of recorded rates, so comparisons must know
            self.policy.notes["fitted"] = sorted({*self.policy.notes.get("fitted", ()), *fitted})

    def close(self) -> None:
        protocol.close_context(self._context)
        if hasattr(self.learner, "close"):
            self.learner.close()


class PolicyGuard:
    """Keeps training whole when the user's loop touches the live policy between iterations."""

    def __init__(self, policy: Policy) -> None:
        self.policy, self._device = policy, policy.device
        self._parts = {name: (part, _contents(part)) for name, part in policy.named_modules()}
        self._weights = dict(policy.named_parameters())
        self._frozen = [name for name, weights in self._weights.items() if not weights.requires_grad]

    def before_iteration(self) -> None:
        """Undo a move or a conversion. Refuse what the optimiser would not follow."""
        for name, (part, contents) in self._parts.items():
            if _contents(part) != contents:
                raise UsageError(
                    f"A layer or a parameter of run.policy{name and '.'}{name} was replaced, and training would go on "
                    "with the old one. Change weights in place, or work on copy.deepcopy(run.policy)."
                )
        if thawed := [name for name in self._frozen if self._weights[name].requires_grad]:
            raise UsageError(
                f"run.policy.{thawed[0]} was frozen when the run began, so its optimiser does not have it. Start with "
                "it unfrozen, and freeze it before the first iteration."
            )
        if (self.policy.device, self.policy.dtype) != (self._device, torch.float32):
            self.policy.to(self._device, torch.float32)

    def first_bad_weight(self) -> tuple[str, float] | None:
        """The name and the sum of a parameter that is no longer finite."""
        if is_gpu(self._device) and math.isfinite(
            torch.cat([x.detach().flatten() for x in self._weights.values()]).sum()
        ):
            return None  # with one wait for the GPU
        for name, weights in self._weights.items():
            values = weights.detach()
            quick = values.is_cpu and values.dtype == torch.float32  # NumPy sums it in a third of PyTorch's time
            if not math.isfinite(total := float((values.numpy() if quick else values).sum())):
                return name, total
        return None


@contextmanager
def _moving(objects: Objects, device: torch.device) -> Iterator[None]:
    """Surrounds the building of a learner. If that fails, the user's modules go back to where they were."""
    homes = [(module, weights.device) for module in objects.modules() for weights in islice(module.parameters(), 1)]
    try:
        yield
    except Exception as error:
        for module, home in homes:
            module.to(home)
        if is_gpu(device) and isinstance(error, UsageError) and isinstance(error.__cause__, RuntimeError):
            raise UsageError(
                f"{str(error).rstrip('.')}\nOn a GPU, all of a module's tensors must be there. Keep constants with "
                "self.register_buffer, and make others with device=obs.device."
            ) from error.__cause__
        raise


def _contents(module: nn.Module) -> list[int]:
    """Parameters are sorted, because pruning keeps them but changes their names and order."""
    return [*map(id, module._modules.values()), *sorted(map(id, module._parameters.values()))]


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
