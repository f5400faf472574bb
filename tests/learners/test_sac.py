from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from torch import nn

import tropism as tp
from tests.probes import (
    Noise,
    Probe,
    assert_same_gradients,
    assert_tape_is_autograd,
    build,
    experience,
    shake,
    take_gradients,
)
from tropism.capture import capture
from tropism.learners.off_policy.critics import polyak_update
from tropism.learners.sac import sac_gradient

MUSCLES = Box(0, 1, (3,))


def prepared(**settings):
    """A learner with a filled replay and unremarkable weights, and a minibatch for it."""
    sizes = {"hidden": (20, 9), "core_size": 11, "minibatch_size": 40, "sequence_length": 3, "burn_in": 1}
    learner = build("sac", partial(Noise, action_space=MUSCLES), num_envs=2, **sizes | settings)
    learner.step(1.0)
    shake(learner.policy, learner.critics, learner.targets)
    return learner, learner.loop.sample()


@pytest.mark.parametrize(
    "settings",
    [
        {"activation": "relu"},
        {"pessimistic": False},
        {"pessimistic": False, "value_bins": 1, "core": "gru"},
        {"activation": "tanh", "n_step": 1},
        {"value_bins": 1, "critic_batch_norm": False, "layer_norm": False},
        {"value_bins": 5, "critic_hidden": (200, 40)},
        {"activation": "leaky_relu", "critic_layer_norm": True},
        {"core": "rnn", "core_skip": False, "n_step": 2},
        {"core": "gru", "critic_memory": False},
        {"core": "gru", "sequence_length": None},
        {"core": "lstm", "reward_input": True, "layer_norm": True},
    ],
    ids=str,
)
def test_fused_gradients_match_autograds(settings):
    learner, batch = prepared(**settings)
    batch = experience(learner, batch)
    gradient = partial(sac_gradient, learner.nets, batch, torch.randn(2, *batch.actions.shape), True)
    assert_tape_is_autograd(gradient, learner.policy, learner.critics)


@pytest.mark.parametrize(("pessimistic", "value"), [(True, 1.0), (False, 2.5)])
def test_the_lower_critic_or_the_mean_of_both_gives_the_target_and_judges_the_actor(pessimistic, value):
    learner, batch = prepared(pessimistic=pessimistic, value_bins=1)
    with torch.no_grad():
        for critics in learner.critics, learner.targets:
            for twin, constant in zip(critics.twins, (4.0, 1.0)):
                twin[-1].weight.zero_()
                twin[-1].bias.fill_(constant)
        learner.log_temperature.fill_(-99)
    losses = sac_gradient(learner.nets, experience(learner, batch), torch.zeros(2, *batch.actions.shape), True)
    critic_loss, actor_loss = losses.critic_loss.item(), losses.actor_loss.item()
    target = batch.returns + batch.discounts * value
    assert critic_loss == pytest.approx(np.mean((4 - target) ** 2 + (1 - target) ** 2) / 2, rel=1e-5)
    assert actor_loss == pytest.approx(-value)


@pytest.mark.parametrize(
    ("ending", "given", "pessimistic"),
    [
        ("truncated", {}, False),
        ("terminated", {}, True),
        ("terminated", {"pessimistic": False}, False),
        ("truncated", {"value_bins": 1}, True),
        ("truncated", {"core": "gru"}, True),
    ],
    ids=str,
)
def test_pessimism_follows_how_episodes_end_and_survives_a_resume(ending, given, pessimistic, tmp_path):
    env = partial(Probe, length=5, ending=ending, action_space=Box(-1, 1, (12,)))  # too many for a small task
    run = tp.train("sac", env, steps=100, warmup_steps=90, hidden=(8,), eval_every=0, out=tmp_path / "run", **given)
    with tp.Run.resume(tmp_path / "run", env=env, steps=200) as resumed:
        assert [each._agent.learner.critics.pessimistic for each in (run, resumed)] == [pessimistic] * 2


@pytest.mark.parametrize(("ending", "logged"), [("truncated", 0), ("terminated", 1)])
def test_pessimism_is_logged_where_the_run_chooses_it(ending, logged):
    env = partial(Probe, length=5, ending=ending, action_space=Box(-1, 1, (1,)))
    run = tp.train("sac", env, steps=100, warmup_steps=90, hidden=(8,), eval_every=0, pessimistic=None)
    assert run.history[-1]["pessimistic"] == logged


def test_the_entropy_follows_its_target_down_in_the_second_half():
    small = {"hidden": (8,), "minibatch_size": 32, "warmup_steps": 50, "lr": 0.03, "lr_schedule": "constant"}
    run = tp.train("sac", "Pendulum-v1", steps=2_000, target_entropy=0, entropy_fall=1.5, eval_every=0, **small)
    middle, end = (
        [row["entropy"] for row in run.history if last - 200 < row["steps"] <= last] for last in (1000, 2000)
    )
    assert (np.mean(middle), np.mean(end)) == pytest.approx((0, -1.5), abs=0.3)


def test_an_entropy_that_no_policy_can_reach_is_named(recwarn):
    env = partial(Probe, action_space=Box(-50, 50, (3,)))
    build("sac", env, target_entropy=2.0)
    build("sac", env, target_entropy=3.0, learn_temperature=False)
    assert not recwarn
    with pytest.warns(UserWarning, match="target_entropy=3: uniformly random actions have 2.08"):
        build("sac", env, target_entropy=3.0)


@pytest.mark.parametrize(("algo", "env"), [("sac", "Pendulum-v1"), ("dqn", "CartPole-v1")])
def test_targets_that_never_move_are_named(algo, env):
    with pytest.warns(UserWarning, match="With tau=0 the target critics never move"):
        build(algo, env, tau=0)


def test_a_run_that_is_all_warm_up_says_so():
    env = partial(Probe, action_space=Box(-1, 1, (1,)))
    with pytest.warns(UserWarning, match="within its 100 warmup_steps, and so learned nothing"):
        tp.train("sac", env, steps=100, warmup_steps=100, hidden=(8,), eval_every=0)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("core", ["rnn", "gru", "lstm"])
def test_padding_changes_no_gradient(core, fused):
    learner, batch = prepared(core=core, sequence_length=None, n_step=2)
    noise, weights = torch.randn(2, *experience(learner, batch).actions.shape), deepcopy(learner.critics.state_dict())

    def gradients():
        learner.critics.load_state_dict(weights)
        gradient = partial(sac_gradient, learner.nets, experience(learner, batch), noise, True)
        (capture(gradient) if fused else gradient)()
        return take_gradients(learner.policy, learner.critics)

    before = gradients()
    inputs, padding = batch.windows.inputs, ~batch.windows.valid
    assert padding.any()
    inputs.obs["obs"][1:][padding], inputs.last_action[1:][padding], inputs.last_reward[1:][padding] = 77, -0.5, 1e6
    assert_same_gradients(gradients(), before, tolerance=1e-7)


@pytest.mark.parametrize(("ending", "n_step", "value"), [("truncated", 1, 10), ("truncated", 3, 10), ("both", 3, 1)])
def test_a_time_limit_bootstraps_and_termination_wins(ending, n_step, value):
    env = partial(Probe, length=5 if ending == "truncated" else 1, ending=ending, action_space=MUSCLES)
    no_entropy = {"temperature": 1e-6, "learn_temperature": False}
    small = {"hidden": (16,), "minibatch_size": 32, "warmup_steps": 50, "tau": 0.2, "lr": 0.01}
    small |= {"critic_batch_norm": False, "updates_per_step": 1}
    learner = build("sac", env, gamma=0.9, n_step=n_step, normalize_reward=False, **no_entropy, **small)
    for _ in range(20):
        metrics = learner.step(1.0).metrics
    assert metrics["value"] == pytest.approx(value, rel=0.03)


class Target(Probe):
    def pay(self, t, action):
        return -float(np.square(action - [0.9, 14]).sum())


@pytest.mark.parametrize("fused", [True, False])
def test_it_finds_the_best_action_in_lopsided_bounds_and_holds_the_entropy_at_its_target(fused):
    env = partial(Target, action_space=Box(np.float32([0, 10]), np.float32([1, 15])))
    learner = build("sac", env, hidden=(32,), minibatch_size=64, warmup_steps=100, lr=0.02, fused=fused)
    entropies = [learner.step(1 - k / 20).metrics.get("entropy") for k in range(20)]  # the rate falls, as in a run
    np.testing.assert_allclose(learner.policy.act(np.zeros(2))[0], [0.9, 14], atol=0.25)
    assert np.mean(entropies[-5:]) == pytest.approx(-2, abs=0.5)


def test_the_update_ratio_is_kept_after_the_warm_up():
    learner = build("sac", "Pendulum-v1", hidden=(8,), warmup_steps=70, updates_per_step=0.25, num_envs=2)
    for _ in range(3):
        learner.step(1.0)
    assert [optimizer.state()["steps"] for optimizer in learner.optimizers] == [29, (300 - 70) // 4, 29]


@pytest.mark.parametrize("fused", [True, False])
def test_the_critics_normalised_units_keep_weights_of_length_one(fused):
    learner = build("sac", "Pendulum-v1", hidden=(8, 6), warmup_steps=40, lr=0.1, fused=fused)
    learner.step(1.0)
    lengths = [layer.weight.norm(dim=1) for layer in learner.critics.twins[1] if isinstance(layer, nn.Linear)]
    assert [torch.allclose(each, torch.ones_like(each)) for each in lengths] == [True, True, False]


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_values_lie_within_the_bins_in_any_unit_and_are_what_episodes_earn(unit):
    class Paying(Probe):
        def pay(self, t, action):
            return unit

    env = partial(Paying, length=5, ending="truncated", action_space=MUSCLES)
    no_entropy = {"temperature": 1e-6, "learn_temperature": False, "updates_per_step": 1, "eval_every": 0}
    small = {"hidden": (16,), "minibatch_size": 32, "warmup_steps": 50, "tau": 0.2, "lr": 0.01, "steps": 1200}
    run = tp.train("sac", env, gamma=0.9, **no_entropy, **small)
    gaps = [row["value_gap"] for row in run.history if "value_gap" in row]
    assert run.value(np.zeros(2)) == pytest.approx(10 * unit, rel=0.05) and run.history[-1]["at_edge"] < 0.01
    assert gaps[0] < -unit and abs(gaps[-1]) < 0.3 * unit


def test_returns_beyond_the_bins_are_reported(monkeypatch):
    env, small = partial(Probe, length=50, ending="truncated", action_space=MUSCLES), {"hidden": (8,), "lr": 0.03}
    learner = build("sac", env, temperature=100, learn_temperature=False, warmup_steps=20, **small)
    monkeypatch.setattr("tropism.learners.off_policy.loop._SETTLED", 100)
    with pytest.warns(UserWarning, match="beyond its bins"):
        assert [learner.step(1.0).metrics["at_edge"] for _ in range(3)][-1] > 0.5


def test_sizes_and_the_discount_follow_the_task_unless_they_are_given():
    def settings(size, limit, **given):
        env = partial(Probe, action_space=MUSCLES, observation_space=Box(-1, 1, (size,)))
        return tp.Run("sac", env, max_episode_steps=limit, **given).settings

    small, large, given = settings(2, 50), settings(200, 1000), settings(200, 50, hidden=(7,), gamma=0.5)
    assert sum(small.critic_hidden) < sum(large.critic_hidden) and (small.gamma, large.gamma) == (0.95, 0.99)
    assert (given.for_critic().hidden, given.gamma) == ((7,), 0.5)
    longer = [settings(200, 50, steps=steps).warmup_steps for steps in (1000, 20_000, 60_000)]
    assert (small.warmup_steps, longer) == (500, [500, 2000, 5000])


def test_targets_trail_the_weights_and_copy_the_buffers():
    learner, _ = prepared(tau=0.25)
    learner.critics.extra, learner.targets.extra = nn.BatchNorm1d(2, affine=False), nn.BatchNorm1d(2, affine=False)
    learner.critics.extra.running_mean += 5
    weight, before = learner.critics.twins[1][0].weight, learner.targets.twins[1][0].weight.clone()
    polyak_update(learner.targets, learner.critics, 0.25)
    torch.testing.assert_close(learner.targets.twins[1][0].weight, 0.75 * before + 0.25 * weight)
    assert learner.targets.extra.running_mean.tolist() == [5, 5]


class Judge(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 1)

    def forward(self, obs, action):
        return self.linear(torch.cat([obs, action], 1))


@pytest.mark.parametrize("make", [Judge, partial(nn.Linear, 4, 1)])
def test_a_users_critic_trains_with_a_different_twin(make):
    critic = make()
    before = next(critic.parameters()).clone()
    tp.train("sac", "Pendulum-v1", steps=100, warmup_steps=90, critic=critic, network=nn.Linear(3, 2), eval_every=0)
    assert not torch.equal(next(critic.parameters()), before)


def test_misfits_are_refused_with_the_reason():
    with pytest.raises(tp.UsageError, match=r"discrete.*ppo, a2c, es"):
        tp.train("sac", "CartPole-v1")
    with pytest.raises(tp.UsageError, match="infinite"):
        tp.train("sac", partial(Probe, action_space=Box(-np.inf, np.inf, (1,))))
    with pytest.raises(tp.UsageError, match=r"needs 2,07\d\.\d GB"):
        huge = partial(Noise, action_space=MUSCLES, observation_space=Box(0, 255, (3, 960, 720), np.uint8))
        tp.train("sac", huge, steps=1_000_000, replay_size=1_000_000, cnn="small")


def test_it_learns_pendulum():
    run = tp.train("sac", "Pendulum-v1", steps=10_000, stop_at=-200)
    assert tp.evaluate(run.policy, "Pendulum-v1", episodes=50, seed=1).mean_return > -260


@pytest.mark.parametrize("core", ["rnn", "gru", "lstm"])
def test_recurrent_sac_solves_the_delayed_cue_with_default_settings(core):
    run = tp.train("sac", "tropism/DelayedCue-v0", core=core, stop_at=0.95)
    assert tp.evaluate(run.policy, "tropism/DelayedCue-v0", episodes=100, seed=1).mean_return > 0.9


@pytest.mark.parametrize(
    "settings", [{}, {"n_step": 3, "learn_temperature": False, "critic_layer_norm": True}], ids=str
)
def test_replayed_updates_are_autograds_updates_and_a_second_thread_changes_nothing(settings, monkeypatch):
    monkeypatch.setattr("tropism.capture.schedule._WORTH_SHARING", 0)
    monkeypatch.setattr("tropism.capture.schedule._WORTH_STARTING", 1)
    monkeypatch.setattr("tropism.learners.compiling.cores", lambda: 2)
    small = {"hidden": (20, 9), "minibatch_size": 24, "warmup_steps": 80, "num_envs": 2} | settings
    paths = [{"threads": 1}, {"threads": 2}, {"fused": False}]
    learners = [build("sac", partial(Noise, action_space=MUSCLES), **small | path) for path in paths]
    one, two, plain = (learner.step(1.0).metrics for learner in learners)
    assert one == two == pytest.approx(plain, rel=1e-3)
    one, two, plain = ([learner.policy.state_dict(), learner.targets.state_dict()] for learner in learners)
    torch.testing.assert_close(one, two, atol=0, rtol=0)
    torch.testing.assert_close(one, plain, atol=1e-4, rtol=0)
    assert len({learner.loop.rng.random() for learner in learners}) == 1
    learners[1].close()
