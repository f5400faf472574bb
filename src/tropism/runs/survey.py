"""What some random play shows of a task: its cost, its episodes, its rewards, and whether it hides anything."""

import math
import time
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tropism.actions import Actions
from tropism.envs.stale import own_changes
from tropism.envs.task import Task
from tropism.runs import signs
from tropism.runs.signs import Steps
from tropism.seeding import derive, episode_seeds, stream
from tropism.settings import Settings
from tropism.spaces import MASK, Obs, Observations

_NATIVE_SECONDS = 1e-6  # of a compiled task's step inside a kernel, where no Python surrounds it
_LONGEST_HOLD = 64  # steps
_IDLE_EPISODES = 3
_USUAL_LENGTH = 100  # of an episode, where nothing tells
_MOST_FEATURES = 128  # that a regression takes
_USUAL_REWARD = 0.98  # the share of steps with one reward, from which the others count as rare


@dataclass(frozen=True)
class Survey:
    steps: int
    step_seconds: float
    returns: list[float]  # of the episodes that ended, whose actions were drawn afresh at each step
    longest: int  # the steps of an episode, ended or not
    reward_rate: float  # the mean for a step
    reward_spread: float  # and the standard deviation
    best_return: float | None  # if every step pays the same, that of lasting until the time limit
    reward_is_rare: bool  # beyond a constant, or a cost of the action itself
    found_reward: bool
    idle_return: float | None  # of doing nothing, where that is known
    past_predicts: bool  # what the present does not
    past_predicts_reward: bool
    is_whole: bool  # whether those tests saw all of the present, and not only some sums of it
    is_ambiguous: bool  # one observation and action was seen to have different results
    actions_change_nothing: bool  # but the reward
    pays_at_the_end: bool
    rewards_cancel: bool  # over a long stretch, as a stroke's gain is lost when the limb comes back


def seconds_per_step(task: Task) -> float:
    """Of one environment, by a few steps, with a step's share of a reset."""
    return _play(task, steps=20, seconds=0.5, seed=0)[2]


def survey(task: Task, settings: Settings, steps: int, seconds: float, tries_idling: bool = False) -> Survey:
    """Play up to `steps`, for up to `seconds`. Episodes of doing nothing may take as much again."""
    seen, returns, step_seconds = _play(task, steps, seconds, derive(settings.seed, "survey"))
    leaves = Observations(task.observation_space, task.max_items).leaves
    is_whole = sum(math.prod(leaf.shape) for leaf in leaves.values()) <= _MOST_FEATURES
    values, counts = np.unique(seen.rewards, return_counts=True)
    is_cost = counts.max() < _USUAL_REWARD * len(seen.rewards)
    by_action, idle_rate = _by_action(seen, Actions(task.action_space))
    surprises = seen.rewards - (by_action if is_cost else values[counts.argmax()])
    surprises[np.abs(surprises) <= 1e-3 * np.median(np.abs(seen.rewards))] = 0
    paid, longest = (surprises != 0) | seen.terminated, int(seen.ages.max()) + 1
    is_rare = bool(paid.mean() <= 1 - _USUAL_REWARD)
    is_welcome = (surprises > 0) | (seen.terminated & (surprises == 0) & (idle_rate < 0))
    can_idle = is_rare and is_cost and (is_welcome.any() or not paid.any())  # and not, say, fall over
    is_steady = len(values) == 1 and values[0] > 0 and task.max_episode_steps
    is_bandit = is_whole and not is_rare and longest > 1 and signs.actions_change_nothing(seen)
    idle_return, idle_steps = idle_rate * (task.max_episode_steps or longest) if can_idle else None, 0
    if tries_idling and not can_idle and 1 < longest <= len(seen.rewards) / _IDLE_EPISODES:
        idle_return, idle_steps = _idle(task, len(seen.rewards), derive(settings.seed, "idle"))
    return Survey(
        steps=len(seen.rewards) + idle_steps,
        step_seconds=step_seconds,
        returns=returns,
        longest=longest,
        reward_rate=float(seen.rewards.mean()),
        reward_spread=float(seen.rewards.std()),
        best_return=float(values[0] * task.max_episode_steps) if is_steady else None,
        reward_is_rare=is_rare,
        found_reward=bool(paid.any()),
        idle_return=idle_return,
        past_predicts=signs.past_predicts(seen),
        past_predicts_reward=is_whole and signs.past_predicts_reward(seen),
        is_whole=is_whole,
        is_ambiguous=signs.is_ambiguous(seen),
        actions_change_nothing=is_bandit,
        pays_at_the_end=signs.pays_at_the_end(seen),
        rewards_cancel=not is_rare and not is_bandit and signs.rewards_cancel(seen),
    )


def _by_action(seen: Steps, actions: Actions) -> tuple[np.ndarray, float]:
    """Each reward as its action alone predicts it, and the best such reward with all of an action's numbers at 0."""

    def terms(x: np.ndarray) -> np.ndarray:
        return np.hstack([x, x**2, np.abs(x), np.ones((len(x), 1))])

    ordinary = ~seen.terminated
    fit = np.linalg.lstsq(terms(seen.actions[ordinary]), seen.rewards[ordinary], rcond=None)[0]
    still = seen.actions.copy()
    still[:, actions.logits :] = _nearest_zero(actions)
    return terms(seen.actions) @ fit, float((terms(still) @ fit).max())


def _nearest_zero(actions: Actions) -> np.ndarray:
    """The raw numbers that do least: no dose, where doses run from 0 to 1,000."""
    return actions.raw_numbers(np.clip(0, actions.low, actions.high))


def _play(task: Task, steps: int, seconds: float, seed: int) -> tuple[Steps, list[float], float]:
    """Episodes take turns: one draws each action afresh, and the next holds each for a while."""
    actions, rng = Actions(task.action_space), stream(seed, "actions")
    with own_changes(), closing(task.open(1, evaluation=True)) as batch:
        every = np.arange(batch.size)
        episodes, ages, totals = every.copy(), np.zeros(batch.size, int), np.zeros(batch.size)
        draws, hold = np.zeros((batch.size, actions.width)), np.zeros(batch.size, int)
        rows, returns, durations = defaultdict(list), list[float](), list[float]()
        resets = list[float]()  # the seconds of each

        def reset(which: np.ndarray, numbers: np.ndarray | int) -> Obs:
            began = time.perf_counter()
            first = batch.reset(which, episode_seeds(seed, which, numbers))
            resets.extend([(time.perf_counter() - began) / len(which)] * len(which))
            return first

        obs, deadline = reset(every, 0), time.monotonic() + seconds
        while len(durations) * batch.size < steps and (len(durations) < 3 or time.monotonic() < deadline):
            held, due = episodes % 2 == 1, hold <= 0
            draws[due] = rng.uniform(-1, 1, draws[due].shape)
            hold = np.where(due, np.where(held, _LONGEST_HOLD ** rng.random(batch.size), 1), hold).astype(int) - 1
            raw, felt = _legal_actions(actions, obs, draws)
            began = time.perf_counter()
            step = batch.step(actions.decode(raw))
            durations.append(time.perf_counter() - began)
            fields = _flat(obs), felt, _flat(step.obs), step.reward, ages, step.terminated
            for row in every if step.idle is None else every[~step.idle]:
                rows[row].append([np.copy(field[row]) for field in fields])
            obs, ages, totals = step.obs, ages + 1, totals + step.reward
            if len(ended := np.flatnonzero(step.ended)):
                returns += [
                    float(totals[row]) for row in ended if not held[row] and ages[row] > 1 - (step.idle is None)
                ]
                episodes[ended] += 1
                ages[ended], totals[ended], hold[ended] = 0, 0.0, 0
                for path, leaf in reset(ended, episodes[ended]).items():
                    obs[path][ended] = leaf
    found = Steps(*map(np.array, zip(*(each for own in rows.values() for each in own))))
    if task.evaluation_backend == "native":
        return found, returns, _NATIVE_SECONDS
    played, finished = len(durations) * batch.size, len(resets) - batch.size
    length = played / finished if finished else task.max_episode_steps or max(played, _USUAL_LENGTH)
    stepping = np.mean(sorted(durations)[:-1] or durations) / batch.size
    resetting = np.mean(resets[batch.size :] or resets)  # the first may also load things
    return found, returns, float(stepping + resetting / length)


def _idle(task: Task, steps: int, seed: int) -> tuple[float | None, int]:
    """The worst of a few episodes of doing nothing, if they end in time; and their steps."""
    actions, returns, total, taken = Actions(task.action_space), list[float](), 0.0, 0
    with own_changes(), closing(task.open(1, evaluation=True)) as batch:
        if batch.size > 1:
            return None, 0
        first, still = np.zeros(1, int), actions.decode(_nearest_zero(actions)[None])
        batch.reset(first, episode_seeds(seed, first, 0))
        while taken < steps and len(returns) < _IDLE_EPISODES:
            step = batch.step(still)
            total, taken = total + float(step.reward[0]), taken + 1
            if step.ended[0]:
                returns, total = [*returns, total], 0.0
                batch.reset(first, episode_seeds(seed, first, len(returns)))
    return min(returns) if len(returns) == _IDLE_EPISODES else None, taken


def _legal_actions(actions: Actions, obs: Obs, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Raw actions from a draw for each logit and dimension, and the same with one-hot groups."""
    scores, numbers = draws[:, : actions.logits], draws[:, actions.logits :]
    scores = np.where(obs[MASK], scores, -2) if MASK in obs else scores
    chosen = [scores[:, first:last].argmax(1) for first, last in pairwise(actions.edges)]
    codes = [each[:, None] == np.arange(n) for each, n in zip(chosen, actions.groups)]
    return np.column_stack([*chosen, numbers]), np.column_stack([*codes, numbers])


def _flat(obs: Obs) -> np.ndarray:
    """A large observation is stood in for by a few sums of its numbers, which are equal where it is."""
    flat = np.hstack([leaf.reshape(len(leaf), -1) for path, leaf in obs.items() if path != MASK], dtype=float)
    if flat.shape[1] <= _MOST_FEATURES:
        return flat
    return np.add.reduceat(
        flat * np.sqrt(1 + np.arange(flat.shape[1])), np.linspace(0, flat.shape[1], 8, False, dtype=int), 1
    )
