"""`run.set` and `run.get_env`: what a callback would do, in the user's own loop."""

from functools import partial

import gymnasium as gym
import pytest
from torch.testing import assert_close

import tropism as tp
from tests.conformance import tiny
from tropism.capture import Captured

CHANGES = [
    ("ppo", {"lr": 0.01, "entropy_weight": 0.3, "value_weight": 2.0, "clip": 0.05, "max_grad_norm": 0.01}, {}),
    ("a2c", {"intrinsic_weight": 3.0, "curiosity_lr": 0.02, "gae_lambda": 0.2}, {"curiosity": "rnd"}),
    ("sac", {"lr": 0.01, "tau": 0.5, "target_entropy": -3.0, "activity_penalty": 0.1}, {"core": "gru"}),
    ("sac", {"temperature": 2.0, "updates_per_step": 2.0}, {"learn_temperature": False}),
    ("dqn", {"lr": 0.01, "tau": 0.5, "epsilon": 0.9}, {}),
    ("es", {"lr": 0.3, "sigma": 0.5}, {}),
]


def starting(algo, settings):
    return partial(tiny.start, algo, "Pendulum-v1" if algo == "sac" else "CartPole-v1", **settings)


@pytest.mark.parametrize(("algo", "values", "settings"), CHANGES)
def test_a_value_that_is_set_first_is_as_one_that_was_given(algo, values, settings):
    run = starting(algo, settings)()
    run.set(**values)
    assert_close(run.finish().policy.state_dict(), starting(algo, settings)(**values).finish().policy.state_dict())


@pytest.mark.parametrize(("algo", "values", "settings"), CHANGES)
def test_a_change_in_mid_run_counts_and_resume_keeps_it(algo, values, settings, tmp_path):
    start = starting(algo, settings)
    unbroken, broken = start(), start(out=tmp_path)
    for run in unbroken, broken:
        next(run)
        run.set(**values)
    broken.close()
    resumed = tp.resume(tmp_path)
    assert {name: getattr(resumed.settings, name) for name in values} == values
    assert_close(resumed.policy.state_dict(), unbroken.finish().policy.state_dict(), atol=0, rtol=0)
    unchanged = start().finish().policy.state_dict()
    assert any(not weights.equal(unchanged[name]) for name, weights in resumed.policy.state_dict().items())


def test_a_schedule_of_the_users_own_needs_no_new_recording(monkeypatch):
    run, recordings, record = tiny.start("ppo", "CartPole-v1", entropy_weight=0.1, steps=400), [], Captured._record
    next(run)
    monkeypatch.setattr(Captured, "_record", lambda *given: recordings.append(1) or record(*given))
    for report in run:
        run.set(entropy_weight=1 / report.steps, lr=0.1 / report.steps, clip=10 / report.steps)
    assert not recordings


def test_an_edit_of_the_config_wins_over_what_was_set(tmp_path):
    with tiny.start("ppo", "CartPole-v1", out=tmp_path, lr=0.001) as run:
        next(run)
        run.set(lr=0.5, clip=0.3)
    config = tmp_path / "config.yaml"
    config.write_text(config.read_text().replace("\nlr: 0.001", "\nlr: 0.002"))
    settings = tp.resume(tmp_path).settings
    assert (settings.lr, settings.clip) == (0.002, 0.3)


@pytest.mark.parametrize(
    ("algo", "values", "cause"),
    [
        ("ppo", {"hidden": 8}, "cannot set hidden.*It can set lr"),
        ("ppo", {"entropy_wieght": 1}, "Did you mean 'entropy_weight'"),
        ("ppo", {"clip": 0.1, "lr": -1}, "lr"),
        ("ppo", {"intrinsic_weight": 2}, "no effect"),
        ("sac", {"temperature": 1}, "only a starting value"),
        ("sac", {"lr": 0.5, "activity_penalty": 1}, "recurrent actor"),
    ],
)
def test_what_would_not_take_effect_is_refused_and_nothing_changes(algo, values, cause):
    with starting(algo, {})() as run:
        before = dict(run.settings)
        with pytest.raises(tp.UsageError, match=cause):
            run.set(**values)
        assert dict(run.settings) == before


class Counting(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))
        self.taken = 0

    def step(self, action):
        self.taken += 1
        return super().step(action)

    @property
    def doubled(self):
        return 2 * self.taken


@pytest.mark.parametrize("backend", ["sync", "process"])
def test_an_attribute_of_each_training_copy_is_read_to_the_last_report(backend):
    run = tiny.start("ppo", Counting, backend=backend, workers=2, num_envs=3, eval_every=1, eval_episodes=1)
    assert run.get_env("taken") == [0, 0, 0]
    with pytest.raises(tp.UsageError, match="no attribute 'takne'"):
        run.get_env("takne")
    for report in run:
        assert run.get_env("doubled") == [2 * report.steps // 3] * 3
    assert run.get_env("gravity") == [9.8] * 3


def test_compiled_code_gives_what_is_fixed_and_refuses_the_rest():
    with tiny.start("es", "CartPole-v1") as run:
        next(run)
        assert set(run.get_env("gravity")) == {9.8}
        with pytest.raises(tp.UsageError, match="backend='sync'"):
            run.get_env("state")
