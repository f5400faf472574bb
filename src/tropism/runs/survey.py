"""What some random play shows of a task: its cost, its episodes, its rewards, and whether it hides anything."""

import math
import time
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tropism.actions import Actions
from tropism.envs.stale import own_changes
from tropism.envs.task import Task
from tropism.seeding import derive, episode_seeds, stream
from tropism.settings import Settings
from tropism.spaces import MASK, Obs, Observations

_NATIVE_SECONDS = 1e-6  # of a compiled task's step inside a kernel, where no Python surrounds it
_LONGEST_HOLD = 64  # steps
_MOST_FEATURES, _MOST_ROWS = 128, 1500  # that a regression takes
_USUAL_REWARD = 0.98  # the share of steps with one reward, from which the others count as rare
_SHORT_SPANS, _LONG_SPAN, _CANCELLED = (5, 20), 200, 0.6  # steps; and the share of their variance that is left
_HIDDEN, _REVEALED = 0.3, 0.1  # unexplained variance, by the present alone; and the share of that left by the past


@dataclass(frozen=True)
class Survey:
    steps: int
    step_seconds: float
    returns: list[float]  # of the episodes that ended, whose actions were drawn afresh at each step
    reward_is_rare: bool  # beyond a constant, or a cost of the action itself
    found_reward: bool
    idle_return: float | None  # where an action's own cost is all that a rare reward adds to, that of paying none
    past_predicts: bool  # what the present does not
    is_whole: bool  # whether that test saw all of the present, and not only some sums of it
    is_ambiguous: bool  # one observation and action was seen to have different results
    rewards_cancel: bool  # over a long stretch, as a stroke's gain is lost when the limb comes back


class _Steps(NamedTuple):
    """Transitions, with each episode's in order."""

    obs: np.ndarray  # [N, F]
    actions: np.ndarray  # [N, A]: one-hot groups, and numbers in [-1, 1]
    next_obs: np.ndarray
    rewards: np.ndarray
    ages: np.ndarray
    terminated: np.ndarray


def seconds_per_step(task: Task) -> float:
    """Of one environment, by a few steps."""
    return _play(task, steps=20, seconds=0.5, seed=0)[2]


def survey(task: Task, settings: Settings, steps: int, seconds: float) -> Survey:
    """Play up to `steps`, for up to `seconds`."""
    seen, returns, step_seconds = _play(task, steps, seconds, derive(settings.seed, "survey"))
    ordinary, leaves = ~seen.terminated, Observations(task.observation_space, task.max_items).leaves
    by_action = np.hstack([seen.actions, seen.actions**2, np.abs(seen.actions), np.ones((len(seen.actions), 1))])
    fit = np.linalg.lstsq(by_action[ordinary], seen.rewards[ordinary], rcond=None)[0]
    values, counts = np.unique(seen.rewards, return_counts=True)
    is_cost = counts.max() < _USUAL_REWARD * len(seen.rewards)
    expected = by_action @ fit if is_cost else values[counts.argmax()]
    surprising = _differs(seen.rewards, expected)
    paid = surprising | seen.terminated
    is_rare = bool(paid.mean() <= 1 - _USUAL_REWARD)
    return Survey(
        steps=len(seen.rewards),
        step_seconds=step_seconds,
        returns=returns,
        reward_is_rare=is_rare,
        found_reward=bool(paid.any()),
        idle_return=float(fit[-1] * (task.max_episode_steps or 0)) if is_rare and is_cost else None,
        past_predicts=_past_predicts(seen),
        is_whole=sum(math.prod(leaf.shape) for leaf in leaves.values()) <= _MOST_FEATURES,
        is_ambiguous=_is_ambiguous(seen),
        rewards_cancel=not is_rare and _rewards_cancel(seen),
    )


def _differs(rewards: np.ndarray, expected: np.ndarray) -> np.ndarray:
    return np.abs(rewards - expected) > 1e-3 * np.median(np.abs(rewards))


def _play(task: Task, steps: int, seconds: float, seed: int) -> tuple[_Steps, list[float], float]:
    """Episodes take turns: one draws each action afresh, and the next holds each for a while."""
    actions, rng = Actions(task.action_space), stream(seed, "actions")
    with own_changes(), closing(task.open(1, evaluation=True)) as batch:
        every = np.arange(batch.size)
        episodes, ages, totals = every.copy(), np.zeros(batch.size, int), np.zeros(batch.size)
        draws, hold = np.zeros((batch.size, actions.width)), np.zeros(batch.size, int)
        rows, returns, durations = defaultdict(list), list[float](), list[float]()
        obs, deadline = batch.reset(every, episode_seeds(seed, every, 0)), time.monotonic() + seconds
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
                for path, leaf in batch.reset(ended, episode_seeds(seed, ended, episodes[ended])).items():
                    obs[path][ended] = leaf
    found = _Steps(*map(np.array, zip(*(each for own in rows.values() for each in own))))
    is_native = task.evaluation_backend == "native"
    return (
        found,
        returns,
        _NATIVE_SECONDS if is_native else float(np.mean(sorted(durations)[:-1] or durations)) / batch.size,
    )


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


def _past_predicts(seen: _Steps) -> bool:
    """Whether some number's next change is largely a mystery from the present, and plain from the step before.

    The present gets a flexible model and the past only a linear one, so that mere curvature does not pass for memory.
    """
    rows = np.flatnonzero((seen.ages > 0) & ~seen.terminated)[:_MOST_ROWS]
    if len(rows) < 50 + 8 * seen.obs.shape[1]:
        return False
    obs, change = _standardized(seen.obs[rows]), _standardized((seen.next_obs - seen.obs)[rows])
    present = np.hstack([obs, seen.actions[rows]])
    past = np.hstack([_standardized(seen.obs[rows] - seen.obs[rows - 1]), seen.actions[rows - 1]])
    rng = np.random.default_rng(0)
    curved = np.cos(
        present @ rng.normal(0, 1.5 / math.sqrt(present.shape[1]), (present.shape[1], 128)) + rng.uniform(0, 7, 128)
    )
    by_present = np.minimum(_unexplained(present, change), _unexplained(np.hstack([present, curved]), change))
    return bool(
        ((by_present > _HIDDEN) & (_unexplained(np.hstack([present, past]), change) < _REVEALED * by_present)).any()
    )


def _standardized(x: np.ndarray) -> np.ndarray:
    return np.nan_to_num((x - x.mean(0)) / np.where(x.std(0) > 0, x.std(0), 1))


def _unexplained(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The mean squared error of a ridge regression for each column of y, on rows that it was not fitted to."""
    x, is_held_out = np.hstack([x, np.ones((len(x), 1))]), np.arange(len(x)) // 20 % 4 == 0
    fitted = x[~is_held_out]
    weights = np.linalg.solve(fitted.T @ fitted + 1e-3 * np.eye(x.shape[1]), fitted.T @ y[~is_held_out])
    return ((x[is_held_out] @ weights - y[is_held_out]) ** 2).mean(0)


def _is_ambiguous(seen: _Steps) -> bool:
    """Chance does this too, so it only raises a doubt."""
    rewards: dict[bytes, set[float]] = defaultdict(set)
    is_discrete = np.isin(seen.actions, (0, 1)).all()  # other actions never recur, and are told apart by their signs
    results = seen.rewards if is_discrete else np.sign(seen.rewards - np.median(seen.rewards))
    for obs, action, result in zip(seen.obs, seen.actions, results):
        rewards[obs.tobytes() + np.sign(action).tobytes()].add(float(result))
    return any(len(each) > 1 for each in rewards.values())


def _rewards_cancel(seen: _Steps) -> bool:
    """A variance ratio: sums of independent rewards vary in proportion to their length, and these by much less.

    Swimmer's ratio is 0.2 to 0.4, and that of a body that runs or balances about 2.
    """
    episodes = np.split(seen.rewards, np.flatnonzero(seen.ages == 0)[1:])
    centred = [rewards - rewards.mean() for rewards in episodes if len(rewards) >= 2 * _LONG_SPAN]
    if seen.terminated.any() or not centred:
        return False

    def variance_per_step(span: int) -> float:
        return float(np.mean(np.hstack([np.convolve(each, np.ones(span), "valid") for each in centred]) ** 2)) / span

    return variance_per_step(_LONG_SPAN) < _CANCELLED * max(map(variance_per_step, _SHORT_SPANS))
