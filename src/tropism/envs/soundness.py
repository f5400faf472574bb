"""What is refused before a new run, and by `check`, because training would go on without an error and be wrong."""

from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from tropism.actions import Actions
from tropism.envs.backends.sync import BorrowedBatch
from tropism.envs.backends.trial import random_actions
from tropism.envs.games.trial import blaming, refuse_miscounted_rewards
from tropism.envs.masks import gives_masks, layer_that_observes_masks
from tropism.envs.outside import is_users, layers, vector_layers
from tropism.envs.pixels import refuse_contradicted_layout
from tropism.envs.sharing import complaint, copies_interfere
from tropism.envs.task import Task
from tropism.errors import TropismError, UsageError
from tropism.spaces import Observations

_STEPS = 8
_ROOM = 4096  # for the items of a Sequence or a Graph
_LEARNING = {"NormalizeObservation": "normalize_obs", "NormalizeReward": "normalize_reward"}  # Gymnasium's: ours


def refuse_unsound(task: Task) -> None:
    for path, leaf in Observations(task.observation_space).plain.items():
        refuse_contradicted_layout(path, leaf, task.settings.image_layout)
    if getattr(task.recipe.source, "unheeded_masks", False):
        raise UsageError(
            f"The masks of EnvPool's {task.name} cannot be applied to its actions, {task.action_space}, so illegal "
            "ones would be taken. Wrap the task to take Discrete actions, and pass that as a function."
        )
    _refuse_unsound_wrappers(task)
    if task.roster:
        _refuse_unsound_game(task)
    if task.compiled is not None:
        from tropism.envs.compiled.comparison import compare_with_python  # Numba is slow to import

        compare_with_python(task.compiled, task.name)


def _refuse_unsound_game(task: Task) -> None:
    with closing(task.recipe.game()) as game, blaming(task.name):
        refuse_miscounted_rewards(game)
    if copies_interfere(task.recipe, task.name):
        raise UsageError(complaint(task.name))


def _refuse_unsound_wrappers(task: Task) -> None:
    if task.vector is None:
        if any(is_users(kind.__module__) or name in _LEARNING for name, kind in task.kinds[:-1]):
            _refuse_learning_wrappers(task.make, task.name)
        return
    inner = task.vector.unwrapped
    _refuse_gymnasiums(vector_layers(task.vector))
    if isinstance(inner, gym.vector.SyncVectorEnv):
        _refuse_gymnasiums(layers(inner.envs[0]))
        if any(is_users(type(layer).__module__) for layer in layers(inner.envs[0])[:-1]):
            if (spare := inner.env_fns[0]()).unwrapped is inner.envs[0].unwrapped:  # it was made beforehand
                return
            spare.close()
            _refuse_learning_wrappers(inner.env_fns[0], task.name)
        if type(task.vector) is not gym.vector.SyncVectorEnv:
            _refuse_hidden_masks(inner.envs[0], task)
    elif isinstance(inner, gym.vector.AsyncVectorEnv):
        with closing(inner.env_fns[0]()) as spare:
            _refuse_hidden_masks(spare, task)
            _refuse_gymnasiums(layers(spare))
        if any(is_users(type(layer).__module__) for layer in layers(spare)[:-1]):
            _refuse_learning_wrappers(inner.env_fns[0], task.name)


def _refuse_hidden_masks(copy: gym.Env, task: Task) -> None:
    if (layer := layer_that_observes_masks(copy)) and not (task.masked and layer is copy) and not gives_masks(copy):
        raise UsageError(
            f"The observations of {task.name} hold an action mask, which a wrapper hides, so illegal actions would be "
            "taken. Pass a function that makes one environment, or give the mask in info['action_mask']."
        )


def _refuse_learning_wrappers(make: Callable[[], gym.Env], task_name: str) -> None:
    """Each copy would learn something else, evaluation's would start afresh, and no file would hold any of it."""
    with closing(make()) as env:
        _refuse_gymnasiums(layers(env))
    if culprit := _first_that_learns(make, task_name):
        name, changes_observations = culprit
        remedy = "normalize_reward scales rewards, and curiosity adds a bonus"
        raise UsageError(
            f"The wrapper {name} learns from one episode to the next: it turned the same episode into two different "
            "ones. Each copy would learn its own, and the policy's file would hold none of it. Remove it: "
            f"{'normalize_obs standardises observations' if changes_observations else remedy}."
        )


def _refuse_gymnasiums(wrappers: list[Any]) -> None:
    for wrapper in wrappers:
        for kind in type(wrapper).__mro__:
            if kind.__name__ in _LEARNING and getattr(wrapper, "update_running_mean", False):
                raise UsageError(
                    f"The wrapper {kind.__name__} keeps running statistics, which evaluation and the policy's file "
                    f"would lack. Remove it: the setting {_LEARNING[kind.__name__]} does the same by default."
                )


class _Recorded(gym.Wrapper):
    """Keeps the text of what the layer inside it gives."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.observations: list[str] = []
        self.rewards: list[str] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    def reset(self, **kwargs: Any) -> Any:  # Gymnasium's checker warns of any other name
        result = self.env.reset(**kwargs)
        self.observations.append(repr(result[0]))
        return result

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self.observations.append(repr(result[0]))
        self.rewards.append(repr(result[1]))
        return result


def _first_that_learns(make: Callable[[], gym.Env], name: str) -> tuple[str, bool] | None:
    """The innermost wrapper whose output depends on what the episode before held, and whether its observations do.

    Both earlier episodes are equally long, so a wrapper that only draws noise or counts steps cannot tell them apart.
    """
    with suppress(TropismError):  # training names any fault
        steps = min(len(_last_episode(make, name, [seed], _STEPS)[0].rewards) for seed in (0, 1))
        first, again, other = (_last_episode(make, name, [seed, 0], steps) for seed in (0, 0, 1))
        if first != again or first[0] == other[0] or first[-1] != other[-1]:
            return None
        one, two = next(pair for pair in reversed(list(zip(first, other))) if pair[0] != pair[1])
        return one.layer, one.observations != two.observations
    return None


class _Outputs(NamedTuple):
    layer: str
    observations: list[str]
    rewards: list[str]


def _last_episode(make: Callable[[], gym.Env], name: str, seeds: list[int], steps: int) -> list[_Outputs]:
    """Play the start of each seed's episode on a new copy, and give what each layer gave in the last."""
    with closing(make()) as env:
        found = layers(env)
        recorders = [_Recorded(layer) for layer in found]
        for wrapper, recorder in zip(found, recorders[1:]):
            wrapper.env = recorder  # type: ignore[attr-defined]
        batch, actions = BorrowedBatch(recorders[:1], name, max_items=_ROOM), Actions(env.action_space)
        for number, seed in enumerate(seeds, 1):
            for recorder in recorders:
                recorder.observations, recorder.rewards = [], []
            obs, rng = batch.reset_one(seed), np.random.default_rng(seed)
            for _ in range(_STEPS if number == len(seeds) else steps):
                obs, _, terminated, truncated, *_ = batch.step(random_actions(actions, obs, rng))
                if terminated[0] or truncated[0]:
                    break
    return [_Outputs(type(layer).__name__, each.observations, each.rewards) for layer, each in zip(found, recorders)]
