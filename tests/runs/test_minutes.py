"""Runs of `minutes`, on a clock that the environment moves."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from torch.testing import assert_close

import tropism as tp
from tests.runs import awkward
from tropism.envs.task import Task
from tropism.runs import evaluations
from tropism.runs.config import Config
from tropism.runs.survey import survey
from tropism.settings import Settings


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now

    perf_counter = monotonic


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in ("run", "loop", "trial", "auto", "horizon", "survey"):
        monkeypatch.setattr(f"tropism.runs.{module}.time", clock)
    for module in ("tropism.runs.agent", evaluations.__name__):
        monkeypatch.setattr(f"{module}.working_time", clock.monotonic)
    return clock


def slow(env_id, clock, seconds):
    class Slow(gym.Wrapper):
        def __deepcopy__(self, memo):
            raise TypeError

        def step(self, action):
            Slow.tick()
            return super().step(action)

    Slow.tick = partial(lambda: setattr(clock, "now", clock.now + seconds))
    return lambda: Slow(gym.make(env_id, max_episode_steps=50))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("algo", "seconds"), [("ppo", 0.01), ("ppo", 0.1), ("sac", 0.1), ("dqn", 0.1), ("es", 0.004), ("auto", 0.1)]
)
def test_a_run_ends_on_time_with_its_schedule_run_out_and_its_config_repeats_it(
    algo, seconds, clock, tmp_path, monkeypatch
):
    monkeypatch.setattr("tropism.envs.sharing.Sharing.watch", lambda *_: lambda: None)  # the copies share the clock
    env = slow("Pendulum-v1" if algo == "sac" else "CartPole-v1", clock, seconds)
    run = tp.train(algo, env, minutes=2, backend="sync", out=tmp_path)
    assert 112 < clock.now < 125 and run.eval_return is not None
    rates = [row["lr"] for row in run.history if "lr" in row]
    assert algo == "es" or rates[-1] < 0.1 * run.settings.lr
    stored = Config.read(tmp_path / "config.yaml")
    assert (stored.settings.minutes, stored.settings.steps) == (None, run.steps)
    again = tp.train(stored.algo, env, config=tmp_path / "config.yaml")
    assert_close(again.policy.state_dict(), run.policy.state_dict(), atol=0, rtol=0)


def test_the_clock_stands_while_a_run_is_stopped_and_steps_may_end_it_first(clock, tmp_path):
    env = slow("CartPole-v1", clock, 0.05)
    for report in tp.Run("ppo", env, minutes=1, num_envs=1, out=tmp_path):
        if report.train_seconds > 30:
            break
    clock.now += 1000
    finished = tp.resume(tmp_path, env=env)
    assert 1054 < clock.now < 1063
    assert tp.resume(tmp_path, env=env, steps=finished.steps + 100).settings.schedule_stages == ()
    assert 200 <= tp.train("ppo", env, minutes=1, steps=200, num_envs=1).steps < 300


def test_a_last_evaluation_that_would_outlast_the_time_gives_no_score(clock, monkeypatch, tmp_path):
    monkeypatch.setattr("tropism.envs.sharing.Sharing.watch", lambda *_: lambda: None)

    class Steady(gym.Env):
        """Only a policy that adds no noise goes on for long."""

        observation_space = action_space = gym.spaces.Box(-5, 5, (1,))

        def reset(self, seed=None, options=None):
            self.last = None
            return np.zeros(1, np.float32), {}

        def step(self, action):
            clock.now += 0.1
            has_changed, self.last = self.last not in (None, action[0]), action[0]
            return np.zeros(1, np.float32), 1.0, has_changed, False, {}

    with pytest.warns(UserWarning, match="minutes were over"):
        run = tp.train("ppo", Steady, minutes=2, backend="sync", max_episode_steps=1000, out=tmp_path)
    assert 112 < clock.now < 127
    assert run.eval_return is None
    assert all(row["eval_length"] in (1000, 2) for row in run.history if "eval_length" in row)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("algo", "budget"), [("ppo", {"minutes": 1}), ("dqn", {"steps": 1200})])
def test_a_finished_run_goes_on_for_more_minutes_from_the_middle_of_its_schedule(algo, budget, clock, tmp_path):
    env = slow("CartPole-v1", clock, 0.05)
    first = tp.train(algo, env, num_envs=1, eval_every=0, out=tmp_path, **budget)
    ended = clock.now
    tp.Run.resume(tmp_path, env=env, minutes=1).close()  # the new time is kept, though no step was taken in it
    run = tp.resume(tmp_path, env=env)
    assert 56 < clock.now - ended < 64
    rates = [row["lr"] / run.settings.lr for row in run.history if row["steps"] > first.steps]
    assert 0.4 < rates[0] < 0.6 and rates[-1] < 0.1
    assert tp.Run.resume(tmp_path, env=env).finished
    stages = np.array(run.settings.schedule_stages) / run.steps  # a run from its config has an even schedule
    assert np.abs(stages - np.arange(1, 33) / 32).max() < 0.1


@pytest.mark.filterwarnings("ignore")
def test_the_cost_of_a_step_includes_its_share_of_a_reset(clock):
    class SlowToReset(awkward.Walled):
        def begin(self):
            clock.now += 5
            super().begin()

    seen = survey(Task(SlowToReset, Settings()), Settings(), 300, seconds=60)
    assert seen.step_seconds == pytest.approx(5 / SlowToReset.length, rel=0.05)


@pytest.mark.filterwarnings("ignore")
def test_a_guess_at_an_episodes_length_does_not_end_a_run_early(clock):
    class Slow(awkward.Walled):
        def act(self, action):
            clock.now += 0.1
            return super().act(action)

    assert tp.train("ppo", Slow, minutes=1, num_envs=1, backend="sync").steps > 400
