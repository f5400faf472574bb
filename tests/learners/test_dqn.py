from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete, MultiBinary, MultiDiscrete
from torch import nn

import tropism as tp
from tests.probes import Noise, Probe, assert_tape_is_autograd, build, experience, shake
from tropism.learners.dqn import dqn_gradient

SMALL = {"hidden": (16,), "minibatch_size": 32, "warmup_steps": 50, "tau": 0.2, "lr": 0.01, "eval_every": 0}


def prepared(env=None, **settings):
    """A learner with a filled replay and unremarkable weights, and a minibatch for it."""
    sizes = {"hidden": (20, 9), "core_size": 11, "minibatch_size": 40, "sequence_length": 3, "burn_in": 1}
    learner = build("dqn", partial(Noise, **env or {"action_space": Discrete(4)}), num_envs=2, **sizes | settings)
    learner.step(1.0)
    shake(learner.values, learner.targets, scale=0.1)
    return learner, learner.loop.sample()


def gradient_of(learner, batch):
    batch = experience(learner, batch._replace(actions=learner.values.numbered(batch.actions)))
    return partial(dqn_gradient, learner.policy, learner.values, learner.targets, batch)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (None, {}),
        (None, {"hidden": (), "n_step": 1}),
        (None, {"value_bins": 1, "critic_hidden": (7,), "activation": "tanh"}),
        ({"action_space": Discrete(5), "masks": True}, {"core": "gru"}),
        ({"action_space": MultiDiscrete([3, 4]), "masks": True}, {"layer_norm": False}),
        ({"action_space": MultiBinary(3)}, {"core": "lstm", "hidden": (8,), "reward_input": True}),
        ({"observation_space": Discrete(2000)}, {}),
    ],
    ids=str,
)
def test_fused_gradients_match_autograds(env, settings):
    learner, batch = prepared(env, **settings)
    assert_tape_is_autograd(gradient_of(learner, batch), learner.values)


def test_replayed_updates_are_autograds_updates():
    env = partial(Noise, action_space=Discrete(4), masks=True)
    learners = [build("dqn", env, hidden=(20,), warmup_steps=80, num_envs=2, fused=fused) for fused in (True, False)]
    fused, plain = (learner.step(1.0).metrics for learner in learners)
    assert learners[0].captured.taped and fused == pytest.approx(plain, rel=1e-3, abs=1e-5)
    torch.testing.assert_close(*(learner.targets.state_dict() for learner in learners), atol=1e-4, rtol=0)


def test_the_policys_greedy_action_has_the_highest_value_of_all_joint_actions():
    learner, batch = prepared({"action_space": MultiDiscrete([3, 2, 2])})
    values, every = learner.values, torch.tensor(list(product(range(3), range(2), range(2)))).float()
    seen = values.reading(learner.policy, batch.windows.inputs, None)(batch.t)
    means = torch.stack([values.bins.mean(values.of(seen, action.expand(len(batch.t), -1))) for action in every])
    greedy = learner.policy.head.mode(learner.policy.outputs(batch.windows.inputs).flatten(0, 1)[batch.t])
    assert torch.equal(every[means.argmax(0)], greedy) and len(greedy.unique(dim=0)) > 1


def test_the_network_chooses_the_next_action_and_its_target_values_it():
    learner, batch = prepared(value_bins=1, n_step=1)
    with torch.no_grad():
        for network, advantages, value in (learner.values, [0, 1, 0, 0], 0), (learner.targets, [9, 2, 9, 9], 10):
            for last, bias in (network.mlp[-1], advantages), (network.state_value.mlp[-1], [value]):
                last.weight.zero_(), last.bias.copy_(torch.tensor(bias))
    ones = np.ones_like(batch.returns)
    batch = batch._replace(actions=ones[:, None], returns=ones, discounts=ones / 2)
    loss = gradient_of(learner, batch)().critic_loss.item()
    assert loss == pytest.approx(0.5 * (1 + (10 + 2 - 7.25) / 2 - (1 - 0.25)) ** 2)


@pytest.mark.parametrize(("ending", "n_step", "value"), [("truncated", 1, 10), ("truncated", 3, 10), ("both", 3, 1)])
def test_a_time_limit_bootstraps_and_termination_wins(ending, n_step, value):
    env = partial(Probe, length=5 if ending == "truncated" else 1, ending=ending)
    run = tp.train("dqn", env, steps=3000, gamma=0.9, n_step=n_step, **SMALL)
    assert run.value(np.zeros(2)) == pytest.approx(value, rel=0.05)
    assert abs(next(row["value_gap"] for row in run.history[::-1] if "value_gap" in row)) < 0.05 * value


class Locked(Probe):
    """Action 2 pays 10, and is legal only at the first of two steps. Both steps look the same."""

    def __init__(self):
        super().__init__(length=2, action_space=Discrete(3))

    def pay(self, t, action):
        assert t == 0 or action != 2
        return 10.0 if action == 2 else 0.0

    def info(self):
        return {"action_mask": np.array([1, 1, self.t == 0])}


@pytest.mark.parametrize("fused", [True, False])
def test_the_bootstrap_counts_only_legal_actions(fused):
    learner = build("dqn", Locked, gamma=0.9, n_step=1, value_bins=1, normalize_reward=False, fused=fused, **SMALL)
    learner.step(1.0), learner.step(1.0)
    batch = learner.loop.sample()
    with torch.no_grad():
        for network in learner.values, learner.targets:
            for last, bias in (network.mlp[-1], [-5, -5, 10]), (network.state_value.mlp[-1], [3]):
                last.weight.zero_(), last.bias.copy_(torch.tensor(bias))
    masks = batch.windows.inputs.obs["action_mask"].reshape(-1, 3)
    assert not masks[batch.bootstrap_t[batch.discounts > 0], 2].any()
    values = 3 + np.where(batch.actions[:, 0] == 2, 10, -5)
    expected = 0.5 * np.square(values - batch.returns - batch.discounts * (3 - 5)).mean()
    assert gradient_of(learner, batch)().critic_loss.item() == pytest.approx(expected, rel=1e-5)


def test_demonstrations_bring_their_masks():
    masks = np.array([[1, 1, 1], [1, 1, 0], [0, 0, 0]])
    episode = {"observations": np.zeros((3, 2)), "actions": [2, 0], "rewards": [10, 0], "terminations": [0, 1]}
    with tp.Run("dqn", Locked, demonstrations=[episode | {"infos": {"action_mask": masks}}], **SMALL) as run:
        next(run), next(run)
        loop = run._agent.learner.loop
        windows = loop.demonstrations.transitions(loop.rng, 20, 1)
    assert np.array_equal(windows.inputs.obs["action_mask"][0, :, 2], windows.ages[0] == 0)


@pytest.mark.parametrize("fused", [True, False])
def test_exploration_is_greedy_or_even_over_the_legal_actions(fused):
    learner = build("dqn", Locked, num_envs=20, fused=fused, backend="sync")
    with torch.no_grad():
        learner.policy.mlp[-1].bias.copy_(torch.tensor([-500.0, 0, -1]))
    rollout = learner.loop.collector.explore(200, epsilon=0.3)
    for step, expected in (0, [0.1, 0.8, 0.1]), (1, [0.15, 0.85, 0]):
        counts = np.bincount(rollout.actions[step::2].astype(int).ravel(), minlength=3)
        np.testing.assert_allclose(counts / counts.sum(), expected, atol=0.025)


@pytest.mark.parametrize(
    ("schedule", "expected"), [("linear", [1, 0.575, 0.1, 0.05, 0]), ("constant", [1, 0.6, 0.2, 0.2, 0.2])]
)
def test_exploration_falls_from_certainty_and_then_follows_its_schedule(schedule, expected):
    settings = {"epsilon": 0.2, "epsilon_decay": 0.5, "epsilon_schedule": schedule, "warmup_steps": 0}
    learner = build("dqn", partial(Noise, action_space=Discrete(4)), **settings)
    logged = [learner.step(remaining).metrics["epsilon"] for remaining in (1.0, 0.75, 0.5, 0.25, 0.0)]
    assert logged == pytest.approx(expected)


class Combination(Probe):
    def pay(self, t, action):
        return float(np.sum(action == [2, 0, 1]))


def test_it_finds_each_groups_best_action():
    run = tp.train("dqn", partial(Combination, action_space=MultiDiscrete([4, 3, 2])), steps=1500, **SMALL)
    assert run.policy.act(np.zeros(2))[0].tolist() == [2, 0, 1]
    assert run.value(np.zeros(2)) == pytest.approx(3, abs=0.2)


def test_a_users_network_learns():
    env = partial(Combination, action_space=MultiDiscrete([4, 3, 2]))
    torch.manual_seed(0)
    run = tp.train("dqn", env, steps=600, network=nn.Linear(2, 9), **SMALL)
    assert run.policy.act(np.zeros(2))[0].tolist() == [2, 0, 1]


def test_it_learns_cart_pole():
    run = tp.train("dqn", "CartPole-v1", steps=15_000, eval_every=0)
    assert tp.evaluate(run.policy, "CartPole-v1", episodes=50, seed=1).mean_return > 250


@pytest.mark.parametrize("core", ["rnn", "gru", "lstm"])
def test_it_solves_the_delayed_cue_with_a_core(core):
    task = {"env_args": {"discrete": True}}
    run = tp.train("dqn", "tropism/DelayedCue-v0", core=core, steps=4000, eval_every=0, **task)
    assert tp.evaluate(run.policy, "tropism/DelayedCue-v0", episodes=100, seed=1, **task).mean_return == 1


def test_misfits_are_refused_with_the_reason():
    with pytest.raises(tp.UsageError, match=r"needs discrete.*Use sac"):
        tp.train("dqn", "Pendulum-v1")
    with pytest.raises(tp.UsageError, match="no use for critic="):
        tp.train("dqn", "CartPole-v1", critic=nn.Linear(4, 1))
