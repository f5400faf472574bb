"""`auto`: what it measures, what it chooses, and that its run is a plain one."""

from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from torch import nn
from torch.testing import assert_close

import tropism as tp
from tests.runs import awkward
from tropism.cli.main import main
from tropism.envs.task import Task
from tropism.runs import auto, choice, judging
from tropism.runs.choice import Candidate
from tropism.runs.config import Config
from tropism.runs.defaults import Traits, resolve
from tropism.runs.loop import Loop
from tropism.runs.survey import survey
from tropism.settings import Settings


def first_round(env, steps, played=1200, objects=(), tries_idling=False):
    task = Task(env, Settings())
    seen = survey(task, Settings(), played, 60, tries_idling)
    traits = Traits(Settings(), task, frozenset(), objects)
    return list(dict.fromkeys(each.name for each in next(choice.candidates(traits, seen, steps, None))))


def wide_pendulum():
    """It hides nothing, but a few sums of its observation do."""
    space = gym.spaces.Box(-8, 8, (200,))
    return gym.wrappers.TransformObservation(gym.make("Pendulum-v1"), lambda obs: np.pad(obs, (0, 197)), space)


@pytest.mark.parametrize(
    ("env", "steps", "expected"),
    [
        ("CartPole-v1", 20_000, ["dqn"]),
        ("CartPole-v1", 500_000, ["ppo"]),
        ("Pendulum-v1", 20_000, ["sac"]),
        ("Pendulum-v1", 5_000, ["sac updates_per_step=4"]),
        ("tropism/PendulumNoVel-v0", 20_000, ["sac core=gru"]),
        ("tropism/CartPoleNoVel-v0", 500_000, ["ppo core=gru"]),
        (wide_pendulum, 20_000, ["sac", "sac core=gru"]),
        ("MountainCarContinuous-v0", 100_000, ["ppo curiosity=e3b"]),
        ("tropism/Maze-v0", 800_000, ["ppo curiosity=e3b"]),
        (partial(gym.make, "tropism/DelayedCue-v0", discrete=True), 20_000, ["dqn core=gru", "dqn"]),
        (awkward.Echo, 20_000, ["dqn core=gru", "dqn"]),
        (awkward.LongEcho, 20_000, ["dqn core=gru"]),
        (awkward.Evidence, 20_000, ["dqn core=gru", "dqn"]),
        (awkward.GoalOnce, 20_000, ["sac core=gru", "sac"]),
        (awkward.NoisyTrack, 20_000, ["sac core=gru", "sac"]),
        (awkward.Crop, 20_000, ["dqn", "ppo gamma=0.999"]),
        (awkward.Assign, 20_000, ["dqn", "dqn gamma=0.5"]),
        (awkward.Distractor, 20_000, ["sac"]),
        (awkward.Clicks, 20_000, ["dqn"]),
        (awkward.Walled, 20_000, ["sac"]),
        (awkward.Unbounded, 20_000, ["ppo"]),
    ],
)
def test_the_first_choice_follows_from_what_random_play_shows(env, steps, expected):
    assert first_round(env, steps) == expected


def test_sac_is_quieter_where_noise_costs_far_more_than_doing_nothing():
    for env in awkward.Orders, awkward.Drifting:
        assert first_round(env, 20_000, tries_idling=True) == ["sac target_entropy=-3 critic_batch_norm=False"]
    assert first_round("Pendulum-v1", 20_000, tries_idling=True) == ["sac"]


@pytest.mark.parametrize(("algo", "own"), [("ppo", {}), ("dqn", {"warmup_steps": 50})])
def test_the_reward_of_a_step_is_reported_until_an_episode_ends(algo, own):
    small = {"steps": 120, "num_envs": 1, "rollout_steps": 20, "eval_every": 0}
    rows = tp.train(algo, awkward.Endless, max_episode_steps=50, **small, **own).history
    assert ["reward_per_step" in row for row in rows] == [True] * 2 + [False] * 4
    assert 0.2 < rows[0]["reward_per_step"] < 0.8


class Rower(gym.Env):
    """It is paid for each movement of an oar, which can only go so far. With `drift`, for where the oar is."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, drift):
        self.drift = drift

    def reset(self, seed=None, options=None):
        self.oar, self.time = np.zeros(1, np.float32), 0
        return self.oar, {}

    def step(self, action):
        before, self.oar, self.time = self.oar, np.clip(self.oar + 0.2 * action, -1, 1), self.time + 1
        return self.oar, float(self.oar[0] - (0 if self.drift else before[0])), False, self.time == 600, {}


def test_a_long_view_is_tried_where_rewards_cancel():
    assert first_round(partial(Rower, drift=False), 50_000) == ["sac", "ppo gamma=0.999"]
    assert first_round(partial(Rower, drift=True), 50_000) == ["sac"]


def camera(side):
    space = gym.spaces.Box(0, 255, (side, side, 3), np.uint8)
    return lambda: gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda _: space.sample(), space)


def test_a_small_picture_is_also_tried_moving_and_a_screen_is_shrunk_unless_a_module_was_made_for_it():
    assert first_round(camera(20), 200_000) == ["ppo", "ppo frame_stack=3"]
    assert first_round(camera(130), 200_000, played=100) == ["ppo image_size=84 frame_stack=3"]
    assert first_round(camera(130), 200_000, played=100, objects=("encoder",)) == ["ppo"]


def test_ppo_does_more_with_each_step_that_python_takes():
    def settings(env, **given):
        return resolve("ppo", env, {"steps": 50_000} | given)[0]

    thorough = settings(partial(Rower, drift=True))
    assert (thorough.epochs, thorough.lr, thorough.activation, thorough.layer_norm) == (12, 1.5e-3, "relu", True)
    assert settings(partial(Rower, drift=True), steps=500_000).lr == 6e-4
    assert (thorough.gae_lambda, settings(partial(Rower, drift=True), gamma=0.999).gae_lambda) == (0.85, 0.95)
    for plain in settings(partial(Rower, drift=True), hidden=(8,)), settings("MountainCar-v0", backend="sync"):
        assert (plain.epochs, plain.for_critic().activation, plain.for_critic().layer_norm) == (8, "tanh", False)


def test_ppo_keeps_some_noise_in_a_very_long_run():
    pendulum = partial(gym.make, "Pendulum-v1")
    assert [resolve("ppo", pendulum, {"steps": n})[0].entropy_weight for n in (10**6, 10**7)] == [0, 0.005]


class Counted(gym.Wrapper):
    def __init__(self, counts):
        super().__init__(gym.make("CartPole-v1"))
        self.count = counts.append

    def step(self, action):
        self.count(1)
        return super().step(action)


@pytest.fixture
def stubborn(monkeypatch):
    """The first round never learns, and the second is a race."""
    small = {"hidden": (8,), "rollout_steps": 20, "num_envs": 1}
    rounds = [
        [Candidate("dqn", small | {"warmup_steps": 50}, "first")],
        [Candidate("ppo", small | {"epochs": n}, "next") for n in (1, 2)],
    ]
    monkeypatch.setattr(auto, "_FEWEST_STEPS", 0)
    monkeypatch.setattr(choice, "candidates", lambda *_: rounds)
    monkeypatch.setattr(judging, "fair_trial", lambda _: 100)
    monkeypatch.setattr(judging, "is_learning", lambda *_: False)


def test_it_changes_a_choice_that_does_not_learn_counts_every_step_and_leaves_a_plain_run(stubborn, tmp_path):
    counts = []
    run = tp.train("auto", env := partial(Counted, counts), steps=2_000, eval_every=0, backend="sync", out=tmp_path)
    assert run.algo == "ppo" and [line.split()[0] for line in run.why[1:]].count("Tried") == 2
    assert 2_000 <= run.steps < 2_020 and 1_900 < len(counts) < 2_020 + 200  # checks of the environment take a few
    assert sorted(path.name for path in tmp_path.iterdir() if path.is_dir()) == []
    assert Config.read(tmp_path / "config.yaml").choice.why == run.why
    for again in (
        tp.train("ppo", env, config=tmp_path / "config.yaml"),
        tp.train("auto", env, config=tmp_path / "config.yaml"),
    ):
        assert again.steps == run.steps
        assert_close(again.policy.state_dict(), tp.load(tmp_path).state_dict(), atol=0, rtol=0)


def stop_after(iterations, out, monkeypatch):
    left, learn = [iterations], Loop._learn

    def failing(self):
        left[0] -= 1
        if left[0] == -1:
            raise KeyboardInterrupt
        return learn(self)

    monkeypatch.setattr(Loop, "_learn", failing)
    with pytest.raises(KeyboardInterrupt):
        tp.train("auto", "CartPole-v1", steps=2_000, checkpoint_every=100, out=out)


@pytest.mark.parametrize("iterations", [0, 10, 30, 40])
def test_a_run_that_is_stopped_while_it_chooses_ends_as_an_unbroken_one(iterations, stubborn, tmp_path, monkeypatch):
    unbroken = tp.train("auto", "CartPole-v1", steps=2_000)
    stop_after(iterations, tmp_path, monkeypatch)
    with pytest.raises(tp.UsageError, match="still choosing"):
        tp.make_env(tmp_path)
    with pytest.raises(tp.UsageError, match="not chosen its learner"):
        tp.load(tmp_path)
    assert_close(tp.resume(tmp_path).policy.state_dict(), unbroken.policy.state_dict(), atol=0, rtol=0)


@pytest.fixture
def stalled(monkeypatch):
    """The first choice stops improving, and is challenged by another."""
    small = {"hidden": (8,), "rollout_steps": 20, "num_envs": 1}
    first, other = (Candidate("ppo", small | {"epochs": n}, "why") for n in (1, 2))
    monkeypatch.setattr(auto, "_FEWEST_STEPS", 0)
    monkeypatch.setattr(choice, "candidates", lambda *_: [[first]])
    monkeypatch.setattr(choice, "challengers", lambda *_: [other])
    monkeypatch.setattr(judging, "has_stalled", lambda *_: True)


@pytest.mark.parametrize("is_unseated", [False, True])
def test_a_challenge_counts_towards_the_steps_and_its_run_repeats(is_unseated, stalled, tmp_path, monkeypatch):
    monkeypatch.setattr(judging, "is_clearly_better", lambda *_: is_unseated)
    counts = []
    run = tp.train("auto", env := partial(Counted, counts), steps=2_000, eval_every=0, backend="sync", out=tmp_path)
    assert run.settings.epochs == 1 + is_unseated and "stopped improving" in run.why[1]
    assert 2_000 <= run.steps < 2_020 and 1_900 < len(counts) < 2_020 + 200
    again = tp.train("auto", env, config=tmp_path / "config.yaml")
    assert again.steps == run.steps
    assert_close(again.policy.state_dict(), run.policy.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("iterations", [30, 42, 60])
def test_a_run_that_is_stopped_around_a_challenge_ends_as_an_unbroken_one(iterations, stalled, tmp_path, monkeypatch):
    monkeypatch.setattr(judging, "is_clearly_better", lambda *_: False)
    unbroken = tp.train("auto", "CartPole-v1", steps=2_000)
    stop_after(iterations, tmp_path, monkeypatch)
    assert_close(tp.resume(tmp_path).policy.state_dict(), unbroken.policy.state_dict(), atol=0, rtol=0)


def test_it_uses_no_preset_and_keeps_to_what_is_given():
    with tp.Run("auto", "CartPole-v1", steps=4_000, clip=0.1, network=nn.Linear(4, 2)) as run:
        assert (run.algo, run.settings.clip, run.settings.lr) == ("ppo", 0.1, 1e-3)
    for given, cause in [
        ({"clpi": 0.1}, "Did you mean"),
        ({"clip": 0.1, "tau": 0.1}, "tau"),
        ({"temperature": 1}, "actions"),
    ]:
        with pytest.raises(tp.UsageError, match=cause):
            tp.Run("auto", "CartPole-v1", steps=1_000, **given)


def test_the_command_needs_no_learner_and_says_what_it_chose(tmp_path, capfd):
    assert main(["train", "CartPole-v1", "--steps", "1500", "--out", str(tmp_path / "run")]) == 0
    assert "Chose dqn" in capfd.readouterr().out
    assert main(["eval", str(tmp_path / "run"), "--episodes", "1"]) == 0
    assert (
        main(["train", "--seed", "1", "CartPole-v1", "--steps", "1500", "--out", str(tmp_path / "run"), "--overwrite"])
        == 0
    )
    assert Config.read(tmp_path / "run/config.yaml").settings.seed == 1
    assert main(["train", "Nonesuch-v0", "--out", str(tmp_path / "none")]) == 2 and not (tmp_path / "none").exists()


def test_a_run_that_ends_no_better_than_chance_says_so_even_after_a_resume(tmp_path):
    with tp.Run("auto", "MountainCar-v0", steps=6_000, updates_per_step=0.01, out=tmp_path):
        pass
    with pytest.warns(UserWarning, match="not learnt: the final policy scores -200"):
        tp.resume(tmp_path)


class Junction(gym.Env):
    """A cue, and then a corridor in which turning costs a little, and at whose end the cued turn pays."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (2,)), gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.place = self.np_random.integers(2), 0
        return np.float32([2 * self.cue - 1, 0]), {}

    def step(self, action):
        is_over, self.place = bool(self.place == 4 and action > 0), min(self.place + (action == 0), 4)
        reward = float(action - 1 == self.cue) if is_over else -0.1 * (action > 0)
        return np.float32([0, self.place == 4]), reward, is_over, False, {"is_success": False}


def test_a_shaped_reward_does_not_hide_the_need_for_memory():
    assert first_round(Junction, 20_000) == ["dqn", "dqn core=gru"]


def test_a_policy_that_never_succeeds_is_not_taken_for_a_success():
    with pytest.warns(UserWarning, match="never succeeds"):
        tp.train("auto", Junction, steps=2_000, core="none", hidden=(16,), max_episode_steps=30)


@pytest.mark.parametrize(("step_seconds", "expected"), [(1e-6, ["ppo"]), (5e-5, ["sac", "ppo"]), (1e-3, ["sac"])])
def test_with_minutes_the_cost_of_a_step_decides(step_seconds, expected):
    task = Task("Pendulum-v1", Settings())
    seen = replace(survey(task, Settings(), 600, seconds=60), step_seconds=step_seconds)
    first = next(choice.candidates(Traits(Settings(), task, frozenset(), ()), seen, None, 600.0))
    assert [each.name for each in first] == expected


@pytest.mark.filterwarnings("ignore:The task was not learnt")
@pytest.mark.parametrize("given", [{"steps": 50}, {"steps": 6_000, "rollout_steps": 1_000, "epochs": 1}])
def test_a_budget_of_one_iteration_ends_with_a_score(given, tmp_path):
    run = tp.train("auto", "CartPole-v1", out=tmp_path, **given)
    assert run.finished and run.eval_return > 0 and tp.resume(tmp_path).why == run.why


def test_stop_at_ends_a_trial_where_it_ends_the_plain_run(tmp_path):
    run = tp.train("auto", "CartPole-v1", stop_at=100, out=tmp_path)
    again = tp.train("auto", "CartPole-v1", config=tmp_path / "config.yaml")
    assert run.steps == again.steps < 30_000 and run.eval_return == again.eval_return >= 100


def test_it_gives_no_reason_for_what_has_been_ruled_out():
    with tp.Run("auto", awkward.Echo, steps=4_000, core="none") as run:
        assert run.why[-1].startswith("Chose dqn updates_per_step=4: it needs the fewest steps.")
