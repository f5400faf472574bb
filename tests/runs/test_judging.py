"""How `auto` judges a trial."""

import warnings
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from tests.runs import awkward
from tropism.envs.task import Task
from tropism.runs import judging
from tropism.runs.config import Chance, Choice
from tropism.runs.defaults import Traits
from tropism.runs.judging import Record
from tropism.runs.survey import survey
from tropism.settings import Settings


@cache
def surveyed(env="CartPole-v1"):
    task = Task(env, Settings())
    return Traits(Settings(), task, frozenset(), ()), survey(task, Settings(), 600, seconds=60)


def record(returns, steps=10_000, curve=(), episodes=40, **metrics):
    """`curve` is the mean return at even intervals."""
    rows = [
        {"steps": steps * k // len(curve), "episodes": episodes * k // len(curve), "return": each, "length": 1}
        | metrics
        for k, each in enumerate(curve, 1)
    ]
    return Record(steps, returns, rows or [{"steps": steps, "length": 1}])


@pytest.mark.parametrize(("returns", "expected"), [([10, 12, 11], False), ([30, 35, 40], True), ([5], True)])
def test_learning_is_judged_against_random_play(returns, expected):
    assert 15 < np.mean(surveyed()[1].returns) < 28
    assert judging.is_learning(record(returns), *surveyed()) == expected
    assert judging.is_learning(record(returns, steps=1_000), *surveyed())  # it is too soon to tell


def test_doing_nothing_is_no_mark_to_beat_where_it_never_ends_the_episode():
    assert judging.is_learning(record([-18, -19, -20]), *surveyed(awkward.Route))


def test_chance_grows_with_the_length_of_an_episode_that_random_play_did_not_finish():
    chance = judging.chance(surveyed(awkward.LongEcho)[1])
    assert chance.over(2_500) == pytest.approx(1_250, rel=0.1)


@pytest.mark.parametrize(
    ("plain", "other", "steps", "expected"),
    [
        ([30, 50, 70], [35, 55, 75], 10_000, 0),  # by luck
        ([30, 35, 40], [60, 65, 70], 10_000, 1),
        ([5, 10, 15], [6, 11, 16], 1_000, 0),  # it is too soon to tell
        ([5, 10, 15], [6, 11, 16], 10_000, 1),  # the plain one has had its chance
        ([5, 10, 15], [90], 10_000, 0),
    ],
)
def test_luck_does_not_win_a_race(plain, other, steps, expected):
    assert judging.winner([record(plain, steps), record(other, steps)], [True, True], *surveyed()) == expected


@pytest.mark.parametrize(
    ("trial", "expected"),
    [
        (record([95, 105] * 10, curve=[50, 100, 100, 100]), True),
        (record([95, 105] * 10, curve=[25, 50, 75, 100]), False),
        (record([100] * 20, curve=[25, 50, 100, 100]), True),
        (record([20, 180] * 10, curve=[50, 100, 100, 100]), False),  # noise may hide its progress
        (record([500] * 20, curve=[500] * 4), False),  # there is no more to be had
        (record([100] * 20, curve=[100] * 4, is_success=1), False),
    ],
)
def test_a_trial_has_stalled_if_it_is_flat_and_may_fall_short(trial, expected):
    assert judging.has_stalled(trial, *surveyed()) == expected


def test_many_short_episodes_are_judged_by_more_than_the_latest_few():
    trial = record([0] * 20, curve=[0.1, 0, 0.15, 0.05] * 100, episodes=10_000)
    assert (trial.mean, trial.error) == pytest.approx((0.075, 0.0056), rel=0.01)
    with warnings.catch_warnings(action="error"):
        judging.warn_unless_it_beats_chance(Choice((), Chance(0.05)), {"eval_return": 0, "eval_length": 1}, trial)
    with pytest.warns(UserWarning, match="not learnt"):
        judging.warn_unless_it_beats_chance(Choice((), Chance(0.05)), {"eval_return": -1, "eval_length": 1}, trial)


def test_doing_nothing_is_the_mark_where_it_beats_random_play():
    seen = survey(Task(awkward.Drifting, Settings()), Settings(), 600, seconds=60, tries_idling=True)
    assert seen.steps == 900 and -100 < seen.idle_return < 0 and np.mean(seen.returns) < -1_000
    assert judging.chance(seen).score >= seen.idle_return


def test_a_racer_that_had_little_of_its_time_does_not_win_by_default():
    good = record([60, 65, 70])
    assert judging.winner([record([], steps=100), good], [True, True], *surveyed()) == 1
    assert judging.winner([record([500]), good], [True, True], *surveyed()) == 0


def test_a_rival_that_is_as_likely_wins_by_its_mean():
    behind, ahead = record([30, 50, 70]), record([35, 55, 75])
    assert [judging.winner(order, [True, False], *surveyed()) for order in ([behind, ahead], [ahead, behind])] == [1, 0]


@pytest.mark.parametrize(("rate", "expected"), [(0.45, False), (0.8, True)])
def test_where_no_episode_ends_a_trial_is_judged_by_the_reward_of_its_later_steps(rate, expected):
    rows = [{"steps": 500 * k, "reward_per_step": rate if k > 10 else 0} for k in range(1, 21)]
    (trial,) = judging.with_stretches([Record(10_000, [], rows)], *surveyed(awkward.Endless))
    assert trial.returns == pytest.approx([600 * rate] * 5)
    assert judging.is_learning(trial, *surveyed(awkward.Endless)) == expected
    assert not judging.has_stalled(trial, *surveyed(awkward.Endless))


def test_one_lucky_episode_does_not_outweigh_many_bad_ones():
    task, seen = surveyed()
    seen = replace(seen, reward_is_rare=True, returns=[-4, -10, -16])
    assert judging.is_learning(record([-3, -10, -12, -16]), task, seen)
    assert not judging.is_learning(record([-3, *[-40] * 19]), task, seen)


def test_doing_nothing_is_the_legal_action_nearest_zero_and_beating_only_random_play_is_halfway():
    seen = survey(Task(awkward.Orders, Settings()), Settings(), 600, seconds=60, tries_idling=True)
    assert 15 < seen.idle_return <= 20
    assert judging.beats_only_random_play(record([-200, -300, -400]), seen)
    assert not judging.beats_only_random_play(record(seen.returns), seen)
