"""The functions of the public interface."""

from collections.abc import Mapping
from contextlib import ExitStack
from numbers import Integral
from typing import TYPE_CHECKING, Any, Unpack, overload

import gymnasium as gym
from torch import nn

from tropism.envs.batch import Batch
from tropism.envs.games.finding import adapter_for
from tropism.envs.games.game import Game
from tropism.envs.games.seats import RANDOM, Player, Roster
from tropism.envs.masks import layer_that_observes_masks, with_masks_in_info
from tropism.envs.narrowing import narrow
from tropism.envs.outside import kinds
from tropism.envs.pixels import Pixels, preprocess
from tropism.envs.recipe import wrap_if_bare
from tropism.envs.task import Task
from tropism.errors import UsageError
from tropism.experience import evaluation
from tropism.experience.evaluation import Evaluation
from tropism.experience.matches import Lineup, PolicyPlayer, lineups, play_matches
from tropism.learners.registry import Algo
from tropism.policy import Policy
from tropism.policy.files import policy_for
from tropism.runs import saved
from tropism.runs.games import among_its_own
from tropism.runs.isolation import Sandbox
from tropism.runs.named_modules import open_policies, open_policy
from tropism.runs.opponents import as_players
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
    """Go on from a run's last checkpoint, to its horizon, to a later one given as `steps`, or for more `minutes`.

    Whatever the run was given as an object (`env`, `eval_env`, `encoder`, `network`, `critic`, `optimizer`) must be
    handed over again, and so must `algo` and `wrappers` if they cannot be imported. It takes what `Run.resume` takes.
    """
    return Run.resume(path, **options).finish()


def load(
    path: saved.PathLike,
    *,
    best: bool = False,
    agent: str | None = None,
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
    Sequence or Graph than training had. `agent` chooses among the policies of a game.
    """
    if max_items is not None and not (isinstance(max_items, Integral) and max_items > 0):
        raise UsageError(f"max_items must be a whole number of at least 1, not {max_items!r}.")
    return open_policy(
        saved.policy_file(path, best), encoder, network, False, max_items and int(max_items), agent=agent
    )


def make_env(
    path: saved.PathLike, *, env: Any = None, render_mode: str | None = None, agent: str | None = None
) -> gym.Env:
    """One environment as a run's training saw it. If that came from a function, hand it over again as `env`.

    Of a game it is the seats of `agent`'s policy, in turn, with the run's policies and opponents in the others.
    """
    task = saved.open_task(path, env)
    if task.roster and task.roster.is_joint:
        policies = open_policies(saved.policy_file(path), may_import=False)
        task = among_its_own(task, policy_for(agent, policies), policies)
    return task.make(render_mode)


def evaluate(
    policy: Policy | Mapping[str, Policy],
    env: Any,
    episodes: int = 100,
    seed: int = 0,
    *,
    greedy: bool | None = None,
    env_args: dict[str, Any] | None = None,
    max_episode_steps: int | None = None,
    opponents: Any = None,
) -> Evaluation:
    """Play whole episodes, and give their `returns`, `lengths`, `mean_return` and the task's `metrics`.

    `env` is an id, a function that makes an environment, or an environment: each gets the wrappers, `obs_keys` and
    pixel preprocessing that the policy was trained with. It may also be a run's folder, which brings its `env_args`
    and time limit too. Unless `greedy` is given, actions are greedy, or sampled if curiosity alone trained the policy
    or it must mix its play.

    In a game, `policy` may be `run.policies`, and `opponents` is as in training. Unless given, they are those that it
    was trained against, or random play if it was trained against itself. The result then also has `returns_by_agent`,
    `wins`, `draws` and `losses`.
    """
    policies = list(policy.values()) if isinstance(policy, Mapping) else [policy]
    if not (policies and all(isinstance(each, Policy) for each in policies)):
        raise UsageError(f"evaluate takes a policy, from run.policy or tropism.load, not a {type(policy).__name__}.")
    if not isinstance(episodes, Integral) or episodes < 1:
        raise UsageError(f"episodes must be a whole number of at least 1, not {episodes!r}.")
    seed = validate_common({"seed": seed}).seed
    given = {"env_args": env_args, "max_episode_steps": max_episode_steps}
    first, given = policies[0], {name: value for name, value in given.items() if value is not None}
    sandbox = Sandbox.to_play(first, derive(seed, "evaluation")).entered(choose_threads(first))
    own = PolicyPlayer(policy if isinstance(policy, Mapping) else policies, greedy)
    if isinstance(env, gym.Env) or not (adapter := adapter_for(env)):
        task = _task_for(first, env, given)
        if task.roster is None:
            if opponents is not None or first is not policy:
                raise UsageError(f"{task.name} has one agent, so it takes one policy and no opponents.")
            with sandbox:
                return evaluation.evaluate(first, task, int(episodes), seed, greedy)
        game, name, close = (made := task.recipe.game()), task.name, made.close
    else:
        game, name, close = adapter(env), str(env), lambda: None
        game.limit = max_episode_steps
    with ExitStack() as stack, sandbox:
        stack.callback(close)
        tables = _lineups(game, own, first, opponents, env if saved.is_run(env) else None, greedy)
        return play_matches(game, name, tables, int(episodes), seed)


def _lineups(game: Game, own: Player, policy: Policy, opponents: Any, run: Any, greedy: bool | None) -> list[Lineup]:
    """A `run`'s folder brings the policies of the rest of a team."""
    trained = validate_common(
        {k: v for k, v in policy.notes.get("task", {}).items() if k in ("opponents", "game_kind")}
    )
    given = trained.opponents if opponents is None else validate_common({"opponents": opponents}).opponents
    roster = Roster.of(game, as_players(given), share_policy=True)
    if opponents is None and trained.is_competitive:
        roster = roster._replace(rival=RANDOM)
    lacks_partners = roster.is_joint and not all(own.plays(game, seat) for seat in roster.learners)
    partners = PolicyPlayer(open_policies(saved.policy_file(run)), greedy) if run and lacks_partners else None
    is_one_team = trained.game_kind == "cooperative" and not trained.opponents
    return [table._replace(are_rivals=not is_one_team) for table in lineups(game, own, roster, partners)]


def _task_for(policy: Policy, env: Any, given: dict[str, Any]) -> Task:
    given = given | {"max_items": policy.observer.observations.max_items}
    if saved.is_run(env):
        return saved.open_task(env, **given, opponents=None)
    given = given | {"observer_version": policy.settings.observer_version}
    is_unregistered = isinstance(env, str) and ":" not in env and env not in gym.registry
    if is_unregistered and policy.notes.get("task", {}).get("backend") == "envpool":
        given["backend"] = "envpool"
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
