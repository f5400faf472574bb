"""Inputs that break RL libraries, through the public interface, for every learner that each can touch.

Resume is held by the sweep, and lost workers and failed writes by the drills.
"""

import math
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from torch import nn

import tropism as tp
from tests.conformance import tiny
from tests.conformance.puzzle import Puzzle
from tests.conformance.tiny import differences, weights
from tropism.errors import FormatError, RunError

every_learner = pytest.mark.parametrize("algo", tiny.CONTINUOUS)  # dqn shares its loop with sac
gradient_learners = pytest.mark.parametrize("algo", [algo for algo in tiny.GRADIENT if algo in tiny.CONTINUOUS])
discrete_learners = pytest.mark.parametrize("algo", tiny.DISCRETE)
both_paths = pytest.mark.parametrize("fused", [True, False])


class StayOrLeave(Puzzle):
    """Leaving pays 3 and ends the episode. Staying pays 1, which at gamma 0.9 is worth 10 if it could go on."""

    def __init__(self, both_flags):
        super().__init__(Box(0, 1, (1,)))
        self.both_flags = both_flags

    def observe(self):
        return np.ones(1, np.float32)

    def step(self, action):
        leaves = bool(action[0] < 0)
        return self.observe(), 3.0 if leaves else 1.0, leaves or self.both_flags, True, {}


@gradient_learners
@pytest.mark.parametrize("both_flags", [False, True])
def test_a_time_limit_is_bootstrapped_and_termination_wins(algo, both_flags):
    pace = {"steps": 600, "tau": 0.2, "minibatch_size": 32} if algo == "sac" else {"steps": 3000}
    run = tiny.train(algo, partial(StayOrLeave, both_flags), gamma=0.9, lr=0.02, **pace)
    assert (run.policy.act([1.0])[0][0] < 0) == both_flags


class Counting(Puzzle):
    """Counts its steps, with no randomness, and so does not depend on how it is seeded."""

    def __init__(self, length):
        super().__init__(Box(0, 9, (1,)), endings=[(length, length == 2, length != 2)])

    def observe(self):
        return np.array([self.time], np.float32)

    def reward(self, action):
        return float(self.time * action[0])


def counting(mode):
    return SyncVectorEnv([partial(Counting, 2), partial(Counting, 3)], autoreset_mode=mode)


@every_learner
def test_every_autoreset_mode_trains_the_same_policy(algo):
    envs = [*map(counting, AutoresetMode), *(VectorWrapper(counting(m)) for m in ("SameStep", "Disabled"))]
    first, *others = [weights(tiny.train(algo, env, num_envs=2).policy) for env in envs]
    assert [differences(first, other) for other in others] == [[]] * 4


@every_learner
def test_a_step_that_only_resets_is_neither_counted_nor_learned_from(algo):
    class Counted(VectorWrapper):
        live, ended = 0, False

        def step(self, actions):
            result = super().step(actions)
            self.live, self.ended = self.live + np.count_nonzero(result[0]), result[2] | result[3]
            return result

    env = Counted(counting(AutoresetMode.NEXT_STEP))
    *_, report = run = tiny.start(algo, env, num_envs=2)
    assert 2 <= report.metrics["length"] <= 3
    assert run.steps == env.live if algo in tiny.GRADIENT else run.steps <= env.live  # members wait for the slowest


class OneArray(Puzzle):
    def observe(self):
        array = vars(self).setdefault("array", np.zeros(3, np.float32))
        array[:] = super().observe()
        return array


@every_learner
def test_an_environment_that_reuses_its_array_trains_the_same_policy(algo, tmp_path):
    for env in (Puzzle, OneArray):
        tiny.train(algo, env, out=tmp_path / env.__name__)
    assert differences(tiny.learned(tmp_path / "Puzzle"), tiny.learned(tmp_path / "OneArray")) == []


@every_learner
@both_paths
def test_act_carries_the_state_that_evaluation_does(algo, fused):
    run = tiny.train(algo, partial(Counting, 8), core="lstm", reward_input=True, fused=fused, eval_every=10**6)
    actions = tiny.play(run.policy, Counting(8))[:, 0]
    assert run.eval_return == pytest.approx(np.arange(1, 9) @ actions, abs=1e-4)


@both_paths
@pytest.mark.parametrize("core", ["rnn", "gru", "lstm"])
def test_ppo_trains_on_the_state_that_acting_saw(core, fused):
    """With one minibatch, the only ratios are the first ones. Episodes outlast rollouts, and end inside them."""
    env = partial(Puzzle, endings=[(11, True, False)])
    for report in tiny.start("ppo", env, core=core, fused=fused, epochs=1, minibatch_size=16, lr=0.1, clip=1e-4):
        assert report.metrics["clip_fraction"] == 0


class Recording(Puzzle):
    def __init__(self, seen, **options):
        super().__init__(**options)
        self.seen = seen

    def reward(self, action):
        self.seen.append(action)
        return super().reward(action)


@every_learner
def test_lopsided_bounds_are_spanned_from_the_first_step_to_the_last(algo):
    seen, low, high = [], np.array([100, -0.02], np.float32), np.array([300, 0], np.float32)
    options = {"sigma": 0.3} if algo in tiny.EVOLUTION else {}
    tiny.train(algo, lambda: Recording(seen, actions=Box(low, high)), **options)
    for part in np.array_split((np.array(seen) - low) / (high - low), 2):
        assert (part.min(axis=0) < 0.5).all() and (part.max(axis=0) > 0.5).all()
        assert ((part > 0) & (part < 1)).mean() > 0.5  # a second scaling would pin them to a bound


def first_convolution(policy):
    return next((module.in_channels for module in policy.modules() if isinstance(module, nn.Conv2d)), None)


@pytest.mark.parametrize("algo", ["ppo", "sac", "es"])
@pytest.mark.parametrize(
    ("shape", "layout", "channels"),
    [
        ((3, 64, 64), "auto", 3),
        ((64, 64, 3), "auto", 3),
        ((64, 64), "auto", 1),
        ((7, 7, 20), "auto", 20),
        ((7, 7, 20), "chw", 7),
        ((7, 7, 20), "flat", None),
    ],
)
def test_an_images_layout_is_detected_or_overridden_and_saved(algo, shape, layout, channels, tmp_path):
    env = partial(Puzzle, Box(0, 255, shape, np.uint8))
    run = tiny.train(algo, env, image_layout=layout, steps=24, out=tmp_path)
    assert first_convolution(tp.load(tmp_path)) == first_convolution(run.policy) == channels
    np.testing.assert_array_equal(tiny.play(tp.load(tmp_path), env()), tiny.play(run.policy, env()))


@discrete_learners
@both_paths
def test_masked_actions_are_never_taken_and_entropy_stays_finite(algo, fused):
    options = {"greedy": False} if algo in tiny.EVOLUTION else {}
    env = partial(Puzzle, actions=Discrete(50), masked=True)
    for report in tiny.start(algo, env, fused=fused, eval_every=1, **options):
        assert report.metrics.get("entropy", 0) <= math.log(2) + 1e-6


@discrete_learners
def test_an_empty_mask_is_an_error(algo):
    class Cornered(Puzzle):
        def info(self):
            return {"action_mask": np.full(3, self.time < 2)}

    with pytest.raises(tp.TropismError, match=r"step 2.*no legal action"):
        tiny.train(algo, partial(Cornered, actions=Discrete(3)))


@gradient_learners
@both_paths
@pytest.mark.parametrize("rollout", [65, 1])
def test_a_small_batch_gives_no_nan(algo, fused, rollout):
    sizes = {"num_envs": 1, "rollout_steps": rollout} | ({} if algo == "a2c" else {"minibatch_size": 64})
    assert tiny.train(algo, Puzzle, fused=fused, steps=max(rollout, 20), **sizes).finished  # a NaN would stop it


class Spoiling(Puzzle):
    """From when `fault` is filled, the seventh step of an episode gives a bad number."""

    def __init__(self, fault):
        super().__init__(endings=[(8, True, False)])
        self.fault = fault

    def step(self, action):
        obs, reward, *rest = super().step(action)
        fault = self.fault if self.time == 7 else {}
        return obs + fault.get("observation", 0), reward + fault.get("reward", 0), *rest


@every_learner
@pytest.mark.parametrize(
    ("field", "value"), [("observation", math.nan), ("observation", math.inf), ("reward", math.nan)]
)
def test_a_bad_number_stops_the_run_before_any_weight_or_statistic_changes(algo, field, value):
    fault = {}
    run = tiny.start(algo, lambda: Spoiling(fault), steps=1000, **{"rollout_steps": 8} if algo == "sac" else {})
    next(run), next(run)
    before = weights(run.policy)
    fault[field] = value
    with pytest.raises(RunError, match=rf"{field}.*(environment|member) \d+.*step 7"):
        next(run)
    assert differences(before, weights(run.policy)) == []


def noisy_encoder():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(3, 6), nn.BatchNorm1d(6), nn.Dropout(0.5))


@every_learner
def test_batch_norm_and_dropout_act_in_eval_mode_and_resume_exactly(algo, tmp_path):
    encoder = noisy_encoder()
    run = tiny.train(algo, Puzzle, encoder=encoder, out=tmp_path / "whole")
    before, actions = weights(run.policy), tiny.play(run.policy.train(), Puzzle())
    np.testing.assert_array_equal(tiny.play(tp.load(tmp_path / "whole", encoder=noisy_encoder()), Puzzle()), actions)
    assert differences(before, weights(run.policy)) == []
    if algo in tiny.EVOLUTION:
        assert differences(dict(encoder.named_buffers()), dict(noisy_encoder().named_buffers())) == []

    with tiny.start(algo, Puzzle, encoder=noisy_encoder(), out=tmp_path / "broken") as broken:
        next(broken), next(broken), next(broken)
    tp.resume(tmp_path / "broken", env=Puzzle, encoder=noisy_encoder())
    assert differences(tiny.learned(tmp_path / "whole"), tiny.learned(tmp_path / "broken")) == []


@pytest.mark.parametrize("algo", tiny.EVOLUTION)
def test_flat_fitness_gives_a_zero_step(algo):
    class Flat(Puzzle):
        def reward(self, action):
            return 1.0

    run = tiny.start(algo, partial(Flat, endings=[(3, True, False)]), normalize_obs=False)
    before = weights(run.policy)
    assert differences(before, weights(run.finish().policy)) == []


WRONG = [
    *((algo, {"gamma": 99}, "gamma") for algo in tiny.GRADIENT),
    *((algo, {"sigma": 0}, "sigma") for algo in tiny.EVOLUTION),
    *((algo, {"population": 1}, "population") for algo in tiny.EVOLUTION),
    *((algo, {"elite_fraction": 0}, "elite") for algo in ("ars", "cem")),
    *((algo, {"hiden": (8,)}, "Did you mean 'hidden'") for algo in tiny.SETTINGS),
    *((algo, {"steps": math.nan}, "steps") for algo in tiny.SETTINGS),
]


@pytest.mark.parametrize(("algo", "settings", "message"), WRONG)
def test_a_wrong_setting_is_refused_before_any_step(algo, settings, message):
    seen = []
    with pytest.raises(tp.UsageError, match=message):
        tiny.start(algo, lambda: Recording(seen), **settings)
    assert not seen


@every_learner
def test_statistics_far_from_zero_are_saved_and_frozen_in_evaluation(algo, tmp_path):
    env = partial(Puzzle, Box(9990, 10010, (3,)))
    run = tiny.train(algo, env, normalize_obs=True, out=tmp_path)
    loaded, actions = tp.load(tmp_path), tiny.play(run.policy, env())
    tp.evaluate(loaded, env, episodes=3)
    assert differences(weights(loaded), weights(run.policy)) == []
    np.testing.assert_array_equal(tiny.play(loaded, env()), actions)
    assert len(np.unique(actions)) > 1  # without the statistics, every unit would be saturated


@every_learner
def test_a_cut_or_foreign_checkpoint_is_named(algo, tmp_path):
    checkpoint = tiny.train(algo, Puzzle, out=tmp_path).out / "checkpoint.safetensors"
    for data, cause in (
        (checkpoint.read_bytes()[:-1], "cut"),
        ((tmp_path / "policy.safetensors").read_bytes(), "holds a policy"),
    ):
        checkpoint.write_bytes(data)
        with pytest.raises(FormatError, match=f"checkpoint.safetensors .*{cause}"):
            tp.resume(tmp_path, env=Puzzle)


def test_a_replay_that_cannot_fit_is_refused_with_its_size():
    with pytest.raises(tp.UsageError, match=r"\d [GT]i?B"):
        tiny.start("sac", partial(Puzzle, Box(0, 255, (3, 96, 72), np.uint8)), steps=10**8, replay_size=10**8)


class OldReset(Puzzle):
    def reset(self, **options):
        return super().reset(**options)[0]


class OldStep(Puzzle):
    def step(self, action):
        obs, reward, terminated, _, info = super().step(action)
        return obs, reward, terminated, info


@every_learner
@pytest.mark.parametrize("env", [OldReset, OldStep, lambda: gym.wrappers.TimeLimit(OldStep(), 5)])
def test_the_old_gym_api_is_named_with_its_fix(algo, env, tmp_path):
    with pytest.raises(tp.UsageError, match=r"old Gym API.*terminated, truncated"):
        tiny.train(algo, env, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
