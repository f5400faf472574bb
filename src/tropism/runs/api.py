"""The functions of the public interface."""

from numbers import Integral
from typing import TYPE_CHECKING, Any, Unpack, overload

import gymnasium as gym
from torch import nn

from tropism.envs.batch import Batch
from tropism.envs.masks import layer_that_observes_masks, with_masks_in_info
from tropism.envs.narrowing import narrow
from tropism.envs.outside import kinds
from tropism.envs.pixels import Pixels, preprocess
from tropism.envs.recipe import wrap_if_bare
from tropism.envs.task import Task
from tropism.errors import UsageError
from tropism.experience import evaluation
from tropism.experience.evaluation import Evaluation
from tropism.learners.registry import Algo
from tropism.policy import Policy
from tropism.runs import saved
from tropism.runs.isolation import Sandbox
from tropism.runs.named_modules import open_policy
from tropism.runs.run import Run
from tropism.runs.validation import validate_common
from tropism.seeding import derive
from tropism.threads import choose_threads

if TYPE_CHECKING:
    from tropism.runs.options import Options


@overload
def train(algo: str, env: Any, **options: Unpack["Options"]) -> Run: ...
@overload
def train(algo: type, env: Any, **options: Any) -> Run: ...
def train(algo: Algo, env: Any, **options: Any) -> Run:
    """Train to the end, and return the finished run. It takes what `Run` takes."""
    return Run(algo, env, **options).finish()


def resume(path: saved.PathLike, **options: Any) -> Run:
    """Go on from a run's last checkpoint, to its horizon or to a later one given as `steps`.

    Whatever the run was given as an object (`env`, `eval_env`, `encoder`, `network`, `critic`, `optimizer`) must be
    handed over again, and so must `algo` and `wrappers` if they cannot be imported. It takes what `Run.resume` takes.
    """
    return Run.resume(path, **options).finish()


def load(
    path: saved.PathLike,
    *,
    best: bool = False,
    max_items: int | None = None,
    encoder: nn.Module | str | None = None,
    network: nn.Module | str | None = None,
    critic: nn.Module | str | None = None,
    optimizer: Any = None,
    env: Any = None,
    eval_env: Any = None,
) -> Policy:
    """The latest or the best evaluated policy of a run's folder, or the one in a policy file.

    Your own `encoder` or `network` is given the saved weights. One that the run named as "module:function" is made
    again if you give that name, or have imported its module. A policy needs none of the other objects, which are
    accepted so that one set of keywords serves `train`, `resume` and `load`. `max_items` makes room for a larger
    Sequence or Graph than training had.
    """
    if max_items is not None and not (isinstance(max_items, Integral) and max_items > 0):
        raise UsageError(f"max_items must be a whole number of at least 1, not {max_items!r}.")
    return open_policy(saved.policy_file(path, best), encoder, network, False, max_items and int(max_items))


def make_env(path: saved.PathLike, *, env: Any = None, render_mode: str | None = None) -> gym.Env:
    """One environment as a run's training saw it. If that came from a function, hand it over again as `env`."""
    return saved.open_task(path, env).make(render_mode)


def evaluate(
    policy: Policy,
    env: Any,
    episodes: int = 100,
    seed: int = 0,
    *,
    greedy: bool | None = None,
    env_args: dict[str, Any] | None = None,
    max_episode_steps: int | None = None,
) -> Evaluation:
    """Play whole episodes, and give their `returns`, `lengths`, `mean_return` and the task's `metrics`.

    `env` is an id, a function that makes an environment, or an environment: each gets the wrappers, `obs_keys` and
    pixel preprocessing that the policy was trained with. It may also be a run's folder, which brings its `env_args`
    and time limit too. Unless `greedy` is given, actions are greedy, or sampled if curiosity alone trained the policy.
    """
    if not isinstance(policy, Policy):
        raise UsageError(f"evaluate takes a policy, from run.policy or tropism.load, not a {type(policy).__name__}.")
    if not isinstance(episodes, Integral) or episodes < 1:
        raise UsageError(f"episodes must be a whole number of at least 1, not {episodes!r}.")
    seed = validate_common({"seed": seed}).seed
    given = {"env_args": env_args, "max_episode_steps": max_episode_steps}
    task = _task_for(policy, env, {name: value for name, value in given.items() if value is not None})
    with Sandbox.to_play(policy, derive(seed, "evaluation")).entered(choose_threads(policy)):
        return evaluation.evaluate(policy, task, int(episodes), seed, greedy)


def _task_for(policy: Policy, env: Any, given: dict[str, Any]) -> Task:
    given = given | {"max_items": policy.observer.observations.max_items}
    if saved.is_run(env):
        return saved.open_task(env, **given)
    given = given | {"observer_version": policy.settings.observer_version}
    trained = validate_common(saved.preprocessing(policy, env) | given)
    if isinstance(env, gym.vector.VectorEnv):
        raise UsageError("evaluate seeds each episode itself, so it needs single environments, not a vector of them.")
    if not isinstance(env, gym.Env) and not callable(env):
        return Task(env, trained)

    def prepared(**arguments: Any) -> Any:
        made = inner = _LeftOpen(env) if isinstance(env, gym.Env) else env(**arguments)
        while isinstance(inner, gym.Wrapper) and not isinstance(inner, Pixels):
            inner = inner.env
        if isinstance(inner, Pixels) or not isinstance(made, gym.Env):
            return made
        made = wrap_if_bare(made, trained.wrappers, policy.notes.get("wrapper_layers", ()))
        saved.refuse_if_unwrapped(policy, dict(kinds(made)))
        made = with_masks_in_info(made) if layer_that_observes_masks(made) else made
        return preprocess(narrow(made, trained.obs_keys, trained.max_items), trained)

    prepared.__name__ = "the environment"
    return (_OneAtATime if isinstance(env, gym.Env) else Task)(prepared, validate_common(given))


class _LeftOpen(gym.Wrapper):
    def close(self) -> None:
        """The environment is the caller's to close."""


class _OneAtATime(Task):
    def open(self, size: int, evaluation: bool = False) -> Batch:
        return super().open(1, evaluation)
