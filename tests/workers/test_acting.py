"""Workers that act for themselves over a whole rollout."""

import os
import signal
import time
from contextlib import closing
from functools import partial

import numpy as np
import psutil
import pytest
from gymnasium.spaces import Discrete

from tests.envs.pitfalls import SharedClock
from tests.envs.specimens import Counter, Faulty, Nested
from tests.probes import build, shake
from tropism.envs import journal
from tropism.errors import RunError


def collector(env, backend="process", **settings):
    learner = build("ppo", env, backend=backend, **{"num_envs": 5, "workers": 2, "hidden": (8,)} | settings)
    shake(learner.policy)
    return closing(learner.collector)


def history(collector):
    """Rollouts of several lengths under changing weights, with a stretch of round trips among them."""
    seen = []
    for steps in (8, 9, 70, 2, 8):
        seen += [vars(collector.collect(steps)), collector.batch.state()]
        shake(collector.policy)
        if steps == 9 and collector.policy.actions.continuous:
            seen.append(vars(collector.explore(3, uniform=True)))
    return seen


@pytest.mark.parametrize(
    ("env", "settings"),
    [(Nested, {"core": "lstm", "reward_input": True}), (partial(Counter, 75, truncates=True), {"workers": 1})],
)
def test_rollouts_and_journals_are_those_of_one_process_and_resume_exactly(env, settings):
    with collector(env, "sync", **settings) as alone:
        expected = history(alone)
    with collector(env, **settings) as shared, collector(env, "sync", **settings) as resumed:
        np.testing.assert_equal(history(shared), expected)
        resumed.policy.load_state_dict(shared.policy.state_dict())
        assert resumed.restore(shared.state())
        shared.batch.batch.step = None  # no round trip may be made
        np.testing.assert_equal(vars(shared.collect(8)), vars(resumed.collect(8)))
        for worker in shared.batch.batch.workers:
            assert not [m.path for m in psutil.Process(worker.process.pid).memory_maps() if "libtorch" in m.path]


class Dawdles(Counter):
    """Takes a while over each step, and hangs in its ninth."""

    def step(self, action):
        time.sleep(600 if self.obs[0] == 8 else 0.15)
        return super().step(action)


def test_the_time_out_is_for_a_step_and_not_for_a_rollout():
    with collector(partial(Dawdles, 99), num_envs=1, worker_timeout=1) as slow:
        assert slow.collect(8).steps == 8
        with pytest.raises(RunError, match=r"(?s)Worker 0 \(environment 0\) has hung.*test_acting.py.* in step"):
            slow.collect(8)


class Interrupts(Counter):
    """Presses Ctrl-C in the process that it works for, in the middle of a rollout."""

    def step(self, action):
        os.kill(os.getppid(), signal.SIGINT)
        time.sleep(600)


def test_an_interrupt_does_not_wait_for_the_rollout_and_leaves_no_worker():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        with collector(Interrupts, num_envs=1) as interrupted:
            with pytest.raises(KeyboardInterrupt):
                interrupted.collect(8)
            assert not psutil.pid_exists(interrupted.batch.batch.workers[0].process.pid)
    finally:
        signal.signal(signal.SIGINT, before)


class Spoils(Counter):
    """Goes wrong at its third step, and must not be stepped again."""

    def __init__(self, fault):
        super().__init__(99)
        self.fault = fault
        if fault == "category":
            self.observation_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return 0 if self.fault == "category" else np.zeros(2, np.float32), {}

    def step(self, action):
        self.steps += 1
        assert self.steps <= 3
        bad = self.steps == 3
        obs = 2 * bad if self.fault == "category" else np.array([0, np.nan if bad else 0], np.float32)
        return obs, 0.0, False, False, {}


@pytest.mark.parametrize(("fault", "value"), [("number", "NaN"), ("category", "2")])
def test_a_worker_stops_at_a_bad_value_and_the_error_is_that_of_one_process(fault, value):
    words = rf"^Spoils gave {value} in the observation.*environment 0, at step 3 "
    with collector(partial(Spoils, fault), num_envs=2, workers=1) as spoilt, pytest.raises(RunError, match=words):
        spoilt.collect(9)


def test_an_error_names_the_worker_the_environment_and_the_step():
    words = r"^Worker 0 \(environment 0\) failed. Faulty, environment 0, at step \d+"
    with collector(partial(Faulty, "raise"), num_envs=1) as faulty, pytest.raises(RunError, match=words):
        faulty.collect(99)


def test_shared_state_is_noticed_within_one_rollout():
    with collector(SharedClock, num_envs=2, workers=1) as sharing, pytest.raises(RunError, match="CLOCK"):
        sharing.collect(20)


def test_the_journal_of_an_endless_episode_stays_bounded(monkeypatch):
    monkeypatch.setattr(journal, "LONGEST_EPISODE", 70)
    with collector(partial(Counter, 999), "sync", num_envs=1) as endless:
        obs, record = endless.collect(1).seen(-1)[0], endless.batch
        record.catch_up(np.ones((99, 1), np.int64), np.zeros(1), np.array([100]), np.zeros(1), obs)
        assert record._actions.shape == (1, 70) and record.state() == {}
