import threading
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from torch import nn

import tropism as tp
from tests.probes import (
    Counter,
    Noise,
    Probe,
    assert_ppos_tape_is_autograd,
    build,
    shake,
)
from tropism.learners.on_policy.update import read
from tropism.learners.ppo import ClippedSurrogate

HEADS = {
    "categorical": {"action_space": Discrete(3)},
    "masked": {"action_space": MultiDiscrete([4, 3]), "masks": True},
    "binary": {"action_space": MultiBinary(3)},
    "gaussian": {"action_space": Box(-1, 3, (2,))},
}
MIXED = Dict(x=Box(-5, 5, (3,), np.float64), n=Discrete(3, start=2), bits=MultiBinary(2))


def compare_paths(head, **settings):
    env = partial(Noise, observation_space=MIXED, **HEADS[head])
    settings = {"num_envs": 6, "rollout_steps": 30, "hidden": (20, 9), "entropy_weight": 0.1} | settings
    learner = build("ppo", env, **settings)
    learner.step(1.0)
    rollout = learner.collect()
    shake(learner.policy, learner.critic)
    targets = learner.estimate(rollout, learner.rewards(rollout, 1.0))
    shake(learner.critic)  # away from its own targets, or its errors can cancel until only their rounding is left
    chosen = np.random.default_rng(0).permutation(learner.units(rollout))[:-2]
    assert 0 < assert_ppos_tape_is_autograd(learner, targets, chosen).clip_fraction < 1


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("activation", ["tanh", "relu", "leaky_relu"])
@pytest.mark.parametrize("layer_norm", [False, True])
def test_fused_gradients_match_autograds(head, activation, layer_norm):
    compare_paths(head, activation=activation, layer_norm=layer_norm, value_loss="huber" if layer_norm else "squared")


@pytest.mark.parametrize("core", ["rnn", "gru", "lstm"])
@pytest.mark.parametrize(
    ("head", "settings"),
    [
        ("masked", {"reward_input": True, "layer_norm": True}),
        ("gaussian", {"core_skip": False, "critic_memory": False}),
        ("gaussian", {"hidden": (), "action_input": False}),
    ],
)
def test_fused_gradients_match_autograds_through_time(core, head, settings):
    compare_paths(head, core=core, core_size=19, **settings)


def test_fused_gradients_match_autograds_for_linear_and_wide_policies():
    compare_paths("categorical", hidden=())
    compare_paths("gaussian", hidden=(70, 128, 3))


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("core", ["none", "rnn", "gru", "lstm"])
def test_the_first_ratio_is_one(core, fused):
    env = partial(Noise, **HEADS["masked"])
    learner = build("ppo", env, core=core, fused=fused, num_envs=3, rollout_steps=9, reward_input=True)
    shake(learner.policy)
    learner.step(1.0)  # so that the next rollout starts in mid-episode, with statistics that have moved
    rollout = learner.collect()
    targets = learner.estimate(rollout, learner.rewards(rollout, 1.0))
    assert not rollout.starts[0].all()
    assert read(learner.update(targets, [learner.units(rollout)], ClippedSurrogate(0.2)))[0].kl < 1e-6


@pytest.mark.parametrize("algo", ["ppo", "a2c"])
@pytest.mark.parametrize(("ending", "value"), [("truncated", 10), ("terminated", 1), ("both", 1)])
def test_a_time_limit_bootstraps_and_termination_wins(algo, ending, value):
    env = partial(Probe, length=5 if ending == "truncated" else 1, ending=ending)
    learner = build(algo, env, gamma=0.9, normalize_reward=False, num_envs=2, rollout_steps=8, lr=0.02, hidden=(8,))
    for remaining in np.linspace(1, 0, 300 if algo == "ppo" else 1200 if value == 10 else 300):
        metrics = learner.step(remaining).metrics
    assert metrics["value"] == pytest.approx(value, rel=0.03)


@pytest.mark.parametrize("fused", [True, False])
def test_a_time_limit_is_valued_with_the_state_from_before_the_reset(fused):
    def values(length):
        env = partial(Counter, length=length, ending="truncated")
        learner = build("ppo", env, core="lstm", num_envs=1, rollout_steps=6, fused=fused, normalize_obs=False)
        shake(learner.critic)
        return learner._valuer(learner.collect(), learner._critic_state)[:2]

    (after_reset, cut), (_, uncut) = values(3), values(100)
    np.testing.assert_allclose(cut[:3], uncut[:3], atol=1e-6)
    assert abs(cut[2] - after_reset[3]) > 1e-3


def test_an_edit_to_the_loss_is_followed_on_the_fast_path(monkeypatch):
    def final_return():
        run = tp.train("ppo", "CartPole-v1", steps=8192, eval_every=0)
        assert run.fused
        return run.history[-1]["return"]

    assert final_return() > 80
    monkeypatch.setattr(ClippedSurrogate, "__call__", lambda _, log_ratio, advantages: log_ratio.exp() * advantages)
    assert final_return() < 12


def test_the_kl_stop_ends_an_update_and_leaves_no_gradient_behind():
    stopped, free = (build("ppo", "CartPole-v1", lr=0.01, target_kl=kl) for kl in (1e-4, None))
    stopped.step(1.0), free.step(1.0)
    assert 0 < stopped.optimizer.state()["steps"] < free.optimizer.state()["steps"] == 8 * 1024 // 128
    assert not stopped.policy.mlp[0].weight.grad.any()


def test_recomputing_advantages_changes_the_update_and_rates_decay():
    plain, recomputed = (build("ppo", "CartPole-v1", recompute_advantages=on, lr=1e-3) for on in (False, True))
    assert plain.step(0.25).metrics["lr"] == recomputed.step(0.25).metrics["lr"] == 2.5e-4
    assert not torch.equal(plain.policy.mlp[0].weight, recomputed.policy.mlp[0].weight)


@pytest.mark.parametrize("fused", [True, False])
def test_a_second_thread_changes_nothing(fused):
    learners = [build("ppo", "CartPole-v1", minibatch_size=1024, threads=threads, fused=fused) for threads in (1, 2)]
    for learner in learners:
        learner.step(1.0)
    assert np.array_equal(*(learner.optimizer._memory.weights for learner in learners))
    learners[1].close()


@pytest.mark.parametrize("recompute", [False, True])
def test_a_thread_that_watches_for_small_minibatches_changes_nothing_and_then_leaves(recompute, monkeypatch):
    monkeypatch.setattr("tropism.learners.compiling.cores", lambda: 2)
    monkeypatch.setattr("tropism.capture.schedule._WORTH_SHARING", 1000)
    alone, shared = (build("ppo", "CartPole-v1", threads=n, recompute_advantages=recompute) for n in (1, 2))
    for _ in range(3):
        assert alone.step(1.0).metrics == shared.step(1.0).metrics
    assert np.array_equal(alone.optimizer._memory.weights, shared.optimizer._memory.weights)
    for partner in [thread for thread in threading.enumerate() if thread.name == "tropism"]:
        partner.join(60)
        assert not partner.is_alive()
    (replay,) = [each[0] for each in shared.captured._replays.values()]
    assert replay._tape._parts[0].stages is not None
    shared.close()


@pytest.mark.parametrize("trait", ["plain", "dropout", "shared"])
def test_modules_that_draw_random_numbers_or_share_weights_stay_on_one_thread(trait, monkeypatch):
    monkeypatch.setattr("tropism.threads.cores", lambda: 2)
    trunks = [nn.Sequential(nn.Linear(4, 999), nn.Dropout(0.1 * (trait == "dropout"))) for _ in range(2)]
    network, critic = (
        nn.Sequential(trunks[0], nn.Linear(999, 2)),
        nn.Sequential(trunks[trait != "shared"], nn.Linear(999, 1)),
    )
    run = tp.train(
        "ppo",
        "CartPole-v1",
        network=network,
        critic=critic,
        steps=1,
        minibatch_size=1024,
        epochs=2,
        fused=False,
        eval_every=0,
    )
    assert run._agent.learner.update.apart == (trait == "plain")


@pytest.mark.parametrize(("algo", "fused"), [("ppo", True), ("ppo", False), ("a2c", True)])
def test_it_learns_cartpole(algo, fused):
    run = tp.train(algo, "CartPole-v1", stop_at=475, fused=fused)
    assert run.fused == fused
    assert tp.evaluate(run.policy, "CartPole-v1", episodes=20, seed=1).mean_return > 400


@pytest.mark.parametrize("core", ["rnn", "gru", "lstm"])
def test_recurrent_ppo_solves_the_delayed_cue_with_default_settings(core):
    run = tp.train("ppo", "tropism/DelayedCue-v0", core=core, stop_at=0.99)
    assert tp.evaluate(run.policy, "tropism/DelayedCue-v0", episodes=100, seed=1).mean_return > 0.9


def test_ppo_does_not_drift_before_it_has_found_any_reward():
    class Barren(Noise):
        def pay(self, t, action):
            return 0.0

    learner = build("ppo", Barren)
    start = [weights.clone() for weights in learner.policy.parameters()]
    for _ in range(3):
        learner.step(1.0)
    assert all(map(torch.equal, start, learner.policy.parameters()))


def on_images(**settings):
    env = partial(Noise, observation_space=Dict(x=Box(-5, 5, (3,)), image=Box(0, 255, (2, 9, 9), np.uint8)))
    return build("ppo", env, num_envs=3, rollout_steps=12, cnn="small", max_episode_steps=5, **settings)


@pytest.mark.parametrize("core", ["none", "gru"])
def test_the_features_kept_from_acting_give_the_same_values_with_no_second_convolution(core):
    learner, convolved = on_images(core=core), []
    shake(learner.policy, learner.critic)
    learner.collect()  # the first rollout is seen again, with its own statistics
    rollout = learner.collect()
    rewards = learner.rewards(rollout, 1.0)
    learner.policy.encoder.cnns[0].register_forward_hook(lambda _, __, out: convolved.append(len(out)))
    kept = learner.estimate(rollout, rewards)
    assert rollout.ends.truncated.any() and sum(convolved) == 3 + rollout.ends.truncated.sum()
    with learner.learning(1.0):
        pass
    fresh = learner.estimate(rollout, rewards)
    assert sum(convolved) > 3 * 12 and np.abs(fresh.values).max() > 0.01
    np.testing.assert_allclose(kept.returns, fresh.returns, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(kept.next_critic_state, fresh.next_critic_state, rtol=1e-4, atol=1e-5)
