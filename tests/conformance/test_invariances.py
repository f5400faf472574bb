"""What a result must not depend on: units, the order of a Dict's keys, and what else runs in the process."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from hypothesis import given, settings
from hypothesis import strategies as st
from threadpoolctl import threadpool_info
from torch import nn
from torch.utils.checkpoint import checkpoint

import tropism as tp
from tests.conformance import tiny
from tests.sign import QUICK, Sign
from tropism import headroom, storage, threads
from tropism.maths.moments import Moments
from tropism.policy import Policy
from tropism.settings.policy import PolicySettings

quick = partial(settings, derandomize=True, deadline=None)


def weights(policy):
    return torch.cat([parameter.detach().flatten() for parameter in policy.parameters()])


def train(algo, *, env_args=None, **options):
    env = partial(Sign, continuous=algo == "sac", **env_args or {})
    return tp.train(algo, env, eval_every=0, backend="sync", **QUICK.get(algo, {}) | options), env


@pytest.mark.parametrize("unit", [1e-12, 1e-7, 1, 1e12])
@pytest.mark.parametrize("algo", QUICK)
def test_sign_is_solved_in_any_unit(algo, unit):
    run, env = train(algo, env_args={"unit": unit, "reward_unit": 1 / unit})
    assert tp.evaluate(run.policy, env, 20).mean_return == pytest.approx(8 / unit)


@quick(max_examples=30)
@given(st.lists(st.floats(-30, 30), min_size=3, max_size=3), st.floats(-1e3, 1e3))
def test_the_normaliser_gives_the_same_in_any_units_and_nothing_for_a_constant(exponents, constant):
    sample = np.column_stack([np.random.default_rng(0).normal(3, 2, (50, 2)), np.full(50, constant)])

    def normalised(units):
        normalizer = Policy(Box(-1, 1, (3,)), Discrete(2), PolicySettings()).observer.normalizer
        for part in np.split(sample * units, [7, 30]):
            normalizer.update(Moments.of(part))
        return normalizer(torch.tensor(sample * units)).numpy()

    found = normalised(10 ** np.array(exponents))
    np.testing.assert_allclose(found[:, :2], normalised(1.0)[:, :2], atol=1e-6)
    assert np.abs(found[:, 2]).max() < 0.01


@pytest.mark.parametrize("constant", [0.0, 9.81, 1e-9])
def test_a_feature_that_never_varied_is_harmless_when_it_does(constant):
    normalizer = Policy(Box(-1, 1, (1,)), Discrete(2), PolicySettings()).observer.normalizer
    normalizer.update(Moments.of(np.full((50, 1), constant)))
    assert normalizer(torch.tensor([[constant], [constant + 1]])).abs().max() < 1e-30


@quick(max_examples=3)
@given(st.integers(-40, 40), st.integers(-40, 40), st.sampled_from([None, "rnd"]))
def test_sac_takes_the_same_steps_in_any_units(observations, rewards, curiosity):
    small = {"steps": 350, "curiosity": curiosity}
    scaled, _ = train("sac", env_args={"unit": 2.0**observations, "reward_unit": 2.0**rewards}, **small)
    torch.testing.assert_close(weights(scaled.policy), weights(train("sac", **small)[0].policy), atol=1e-4, rtol=0)


@quick(max_examples=8)
@given(st.sampled_from(["ppo", "a2c", "es", "ars", "cem"]), st.integers(-40, 40))
def test_the_other_learners_take_the_same_steps_in_any_unit_of_reward(algo, exponent):
    first, second = (train(algo, env_args={"reward_unit": unit}, steps=1100)[0].policy for unit in (1, 2.0**exponent))
    torch.testing.assert_close(weights(first), weights(second), atol=1e-5, rtol=0)


@quick(max_examples=8)
@given(st.sampled_from(["ppo", "sac", "es"]), st.permutations(["number", "a", "z"]), st.sampled_from([None, "icm"]))
def test_training_does_not_depend_on_the_order_of_a_dicts_keys(algo, keys, curiosity):
    runs = [
        tiny.start(algo, partial(Sign, continuous=True, keys=order), curiosity=curiosity).finish()
        for order in (keys, sorted(keys))
    ]
    assert torch.equal(*(weights(run.policy) for run in runs))


@pytest.mark.parametrize("version", [1, 2])
def test_a_trained_policy_finds_its_inputs_by_name(version, tmp_path):
    first, second = (partial(Sign, keys=keys) for keys in (["number", "a"], ["a", "number"]))
    tp.train("ppo", first, steps=3072, out=tmp_path / "run", observer_version=version, eval_every=0)
    if version == 1:  # such a checkpoint does not hold its spaces
        checkpoint = storage.load(tmp_path / "run/checkpoint.safetensors", "checkpoint")
        checkpoint["agent"]["spaces"] = None
        storage.save(tmp_path / "run/checkpoint.safetensors", "checkpoint", checkpoint)
    with (
        tp.Run("ppo", second, init_from=tmp_path / "run") as started,
        tp.Run.resume(tmp_path / "run", env=second) as resumed,
    ):
        for policy in (tp.load(tmp_path / "run"), started.policy, resumed.policy):
            assert tp.evaluate(policy, second, 10).mean_return == 8
            assert tp.analysis.record(policy, second(), 2).returns.tolist() == [8, 8]


def dropping(seed):
    generator = torch.Generator().manual_seed(seed)
    layer = nn.utils.skip_init(nn.Linear, 4, 8)
    nn.init.normal_(layer.weight, 0, 0.3, generator), nn.init.zeros_(layer.bias)
    return nn.Sequential(layer, nn.Dropout(0.2))


def seeded_weights(seed):
    algo, options = [("ppo", {}), ("ppo", {"encoder": dropping(seed)}), ("es", {}), ("a2c", {"curiosity": "rnd"})][
        seed % 4
    ]
    return weights(tiny.start(algo, "CartPole-v1", seed=seed, **options).finish().policy)


def test_sixteen_seeds_on_four_threads_give_the_weights_that_they_give_alone():
    alone, done, drawn = list(map(seeded_weights, range(16))), threading.Event(), []
    before = torch.get_num_threads(), [library["num_threads"] for library in threadpool_info()]

    def draw():  # the caller goes on using the generator that the process shares
        while not done.wait(0.001):
            drawn.append(torch.rand(()))

    torch.manual_seed(7)
    with ThreadPoolExecutor(5) as pool:
        drawing = pool.submit(draw)
        try:
            together = list(pool.map(seeded_weights, range(16)))
        finally:
            done.set()
        drawing.result()
    assert all(map(torch.equal, alone, together))
    torch.manual_seed(7)
    assert drawn == [torch.rand(()) for _ in drawn]
    assert before == (torch.get_num_threads(), [library["num_threads"] for library in threadpool_info()])


class Noisy(nn.Linear):
    def forward(self, x):
        noise = torch.distributions.Normal(0, 1).sample(x.shape) + torch.randn_like(x) + torch.rand(x.shape)
        return super().forward(nn.functional.alpha_dropout(x + 0.1 * noise, 0.1, self.training))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("make", [partial(Noisy, 4, 8), lambda: torch.jit.script(dropping(0))], ids=["noisy", "script"])
def test_a_modules_draws_follow_from_the_seed_and_leave_the_callers_generator_alone(make):
    found = []
    for seed in (1, 2):
        torch.manual_seed(0)
        encoder = make()
        state = torch.manual_seed(seed).get_state()
        found.append(weights(tiny.start("ppo", "CartPole-v1", encoder=encoder).finish().policy))
        assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(*found)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def test_gradient_checkpointing_repeats_its_dropout():
    plain, recomputed = (
        weights(tiny.start("ppo", "CartPole-v1", encoder=kind(*dropping(0))).finish().policy)
        for kind in (nn.Sequential, Checkpointed)
    )
    torch.testing.assert_close(plain, recomputed)


def test_the_callers_autocast_changes_nothing():
    with torch.autocast("cpu"):
        inside = weights(tiny.start("ppo", "CartPole-v1", fused=False).finish().policy)
    assert torch.equal(inside, weights(tiny.start("ppo", "CartPole-v1", fused=False).finish().policy))


@pytest.mark.parametrize("gradients", [True, False])
@pytest.mark.parametrize("algo", ["ppo", "sac", "es"])
def test_an_environment_has_its_callers_gradient_mode_and_generator(algo, gradients):
    modes = set()

    class Torchy(Sign):
        def reset(self, *, seed=None, options=None):
            torch.manual_seed(seed)
            assert torch.rand(()) == torch.rand((), generator=torch.Generator().manual_seed(seed))
            return super().reset(seed=seed)

        def observe(self):
            modes.add(torch.is_grad_enabled())
            return super().observe()

    env = partial(Torchy, continuous=True)
    with torch.set_grad_enabled(gradients):
        run = tiny.start(algo, env, encoder=nn.Linear(2, 4)).finish()
        tp.evaluate(run.policy, env, 1), tp.analysis.record(run.policy, env(), 1)
    assert modes == {gradients}


def two_threaded_steps(_=None):
    wide = {"hidden": (256, 256), "fused": False, "threads": 2, "epochs": 1, "minibatch_size": 1024}
    return tp.train("ppo", "CartPole-v1", steps=1, eval_every=0, **wide).steps


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_trains_after_its_parent_has_used_two_threads():
    steps = two_threaded_steps()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(two_threaded_steps).get(timeout=120) == steps


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "200000 100000"}, 2),
        ({"cpu.max": "max 100000", "job/cpu.max": "50000 100000", "job/step/cpu.max": "max 100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_a_containers_quota_limits_the_cores(files, expected, tmp_path, monkeypatch):
    for name, text in (files | {"own": "0::/job/step"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(headroom, "_CGROUPS", tmp_path)
    monkeypatch.setattr(headroom, "_MEMBERSHIP", tmp_path / "own")
    monkeypatch.setattr(threads, "_visible_cores", lambda: 64)
    monkeypatch.setattr(threads, "_quota", threads._quota.__wrapped__)
    assert threads.cores() == expected
