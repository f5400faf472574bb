"""The one way to play whole episodes: for evaluation, `watch`, analysis and evolution."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tropism.envs.batch import Batch, Step
from tropism.experience.checks import Checker
from tropism.fused import GREEDY
from tropism.policy import Inputs, Policy
from tropism.policy.actors import Actor
from tropism.randomness import callers_own
from tropism.rollout import Episode
from tropism.spaces import MASK, Obs

STEP_LIMIT = 30_000
"""Where an episode is cut if its environment has no time limit. A whole Atari game fits."""


class Turn(NamedTuple):
    """The N episodes that are under way, before a step."""

    env_indices: np.ndarray  # [N], ascending
    ages: np.ndarray  # [N]: the steps that each has taken
    inputs: Inputs  # [N]
    state: np.ndarray  # [N, S], to be ignored where `inputs.starts`


class Move(NamedTuple):
    turn: Turn
    actions: np.ndarray  # raw, [N, size]
    step: Step
    ended: dict[int, Episode]  # those that this step ended, by their seed's place in the list
    cut: bool  # whether the limit ended any of them, and not the environment


Act = Callable[[Turn], tuple[np.ndarray, np.ndarray]]
"""Gives raw actions [N, size] and the next state [N, S]."""


def acting_with(actor: Actor, rng: np.random.Generator | None) -> Act:
    """An actor's sampled actions, or with no generator its greedy ones. Use it inside `actor.acting()`."""

    def act(turn: Turn) -> tuple[np.ndarray, np.ndarray]:
        noise = GREEDY if rng is None else actor.noise(rng, len(turn.env_indices))
        choice = actor(turn.inputs.select(None), turn.state, noise)
        return choice.actions, choice.state

    return act


def note_masks(policy: Policy, obs: Obs) -> None:
    """Have a policy in training remember that some action was ruled out for it."""
    if MASK in obs and not policy.notes.get("masked") and not obs[MASK].all():
        policy.notes["masked"] = True


def play(
    batch: Batch,
    name: str,
    policy: Policy,
    act: Act,
    seeds: np.ndarray,
    limit: int,
    *,
    training: bool = False,
    budget: float = math.inf,
) -> Iterator[Move]:
    """Play an episode from each seed, and yield after every step, before any reset.

    Environment s plays episodes s, s + size and so on, each to its end: the first to finish would be the short ones.
    Episodes are left out rather than cut, if that keeps the steps near a `budget`. At least one is played.
    `act` chooses the actions. Of `policy`, only the spaces and the size of the state matter here.
    """
    size, check = int(min(batch.size, len(seeds), max(budget / limit, 1))), Checker(name, policy.observer)
    spent = 0
    env_indices, numbers = np.arange(size), np.arange(size)  # each environment's present episode
    returns, lengths = np.zeros(size), np.zeros(size, np.int64)
    with callers_own():
        obs = batch.reset(env_indices, seeds[:size])
    check(obs, None, env_indices, lengths)
    inputs = Inputs(obs, np.ones(size, bool), np.zeros((size, policy.actions.size), np.float32), np.zeros(size))
    state = np.zeros((size, policy.memory.state_size), np.float32)
    while len(env_indices):
        turn = Turn(env_indices, lengths[env_indices], inputs, state)
        if training:
            note_masks(policy, inputs.obs)
        actions, state = act(turn)
        with callers_own():
            step = batch.step(policy.actions.decode(actions), env_indices if len(env_indices) < batch.size else None)
        returns[env_indices] += step.reward
        lengths[env_indices] = turn.ages + 1
        check(step.obs, step.reward, env_indices, lengths)
        over = step.terminated | step.truncated
        inputs = Inputs(step.obs, over | (turn.ages + 1 >= limit), actions, step.reward)
        ended = {}
        for row in inputs.starts.nonzero()[0].tolist():
            index = env_indices[row]
            ended[int(numbers[index])] = Episode(float(returns[index]), int(lengths[index]), step.metrics.get(row, {}))
        yield Move(turn, actions, step, ended, cut=len(ended) > int(np.count_nonzero(over)))
        spent += len(env_indices)
        if not ended:
            continue
        numbers[env_indices[inputs.starts]] += size
        over_budget = spent + size * min(limit, int(lengths.max())) > budget
        going = (numbers[env_indices] < len(seeds)) & ~(inputs.starts & over_budget)
        env_indices, inputs, state = env_indices[going], inputs.select(going), state[going]
        if len(fresh := env_indices[inputs.starts]):
            returns[fresh], lengths[fresh] = 0.0, 0
            with callers_own():
                obs = batch.reset(fresh, seeds[numbers[fresh]])
            check(obs, None, fresh, lengths)
            for path, leaf in obs.items():
                inputs.obs[path][inputs.starts] = leaf
