"""Dict and Tuple action spaces."""

from functools import partial

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple, flatten
from gymnasium.vector import SyncVectorEnv, VectorWrapper

import tropism as tp
from tests.conformance import tiny
from tests.probes import Probe, assert_ppos_tape_is_autograd, build, shake
from tropism.actions import Actions, one_by_one
from tropism.experiments.onnx_model import write_onnx
from tropism.settings.policy import PolicySettings

PARTS = {"tool": Discrete(3, start=1), "push": Box(0, 10, (2,)), "lamps": MultiBinary(2)}
MIXED = Dict(list(PARTS.items()))  # not in the order of its keys


class Workshop(Probe):
    """The best action is tool 2, a push of (3, 8) and the first lamp. Tool 3 would pay more, but is never legal."""

    def __init__(self, parts=tuple(PARTS), length=1):
        super().__init__(length, Dict([(key, PARTS[key]) for key in parts]))

    def observe(self, t):
        return self.np_random.normal(size=2).astype(np.float32)

    def pay(self, t, action):
        assert action.get("tool") != 3
        scores = {
            "tool": lambda x: x == 2,
            "push": lambda x: -np.abs(x - [3, 8]).sum() / 5,
            "lamps": lambda x: x @ [1, -1],
        }
        return float(sum(scores[key](part) for key, part in action.items()))

    def info(self):
        return {"action_mask": {"tool": np.array([1, 1, 0], np.int8)}} if "tool" in self.action_space.spaces else {}


QUICK = {"hidden": (8,), "eval_every": 0, "backend": "sync"}


@pytest.mark.parametrize(
    ("algo", "parts", "options"),
    [
        ("ppo", tuple(PARTS), {"steps": 6000, "rollout_steps": 32, "lr": 0.01}),
        ("cem", tuple(PARTS), {"steps": 6000}),
        ("dqn", ("tool", "lamps"), {"steps": 1000, "lr": 0.01}),
        ("sac", ("push",), {"steps": 1500, "lr": 0.01, "minibatch_size": 32, "hidden": (32,)}),
    ],
)
def test_each_part_is_learnt_within_its_mask(algo, parts, options):
    env = Workshop(parts)
    policy = tp.train(algo, partial(Workshop, parts), **QUICK | options).policy
    action = policy.act(np.zeros(2), mask=env.info().get("action_mask"))[0]
    assert env.action_space.contains(action)
    for key in parts:
        np.testing.assert_allclose(action[key], {"tool": 2, "push": [3, 8], "lamps": [1, 0]}[key], atol=0.7)


@pytest.mark.parametrize("core", ["none", "gru"])
def test_ppos_fused_gradient_and_acting_are_autograds(core):
    learner = build("ppo", partial(Workshop, length=3), core=core, rollout_steps=6, entropy_weight=0.1)
    shake(learner.policy, learner.critic, scale=0.1)
    rollout = learner.collect()
    targets, rows = learner.estimate(rollout, learner.rewards(rollout, 1.0)), learner.units(rollout)
    assert assert_ppos_tape_is_autograd(learner, targets, rows).kl == pytest.approx(0, abs=1e-6)


def test_the_order_of_the_keys_and_the_backend_change_nothing():
    makers = [partial(Workshop, order, 3) for order in (tuple(PARTS), sorted(PARTS))]
    vectors = [VectorWrapper(SyncVectorEnv([make] * 2, autoreset_mode="Disabled")) for make in makers]
    for pair in makers, vectors:
        assert tiny.differences(*(tiny.weights(tiny.train("ppo", env).policy) for env in pair)) == []


@pytest.mark.parametrize(
    ("given", "legal"),
    [
        ({"tool": [0, 1, 1]}, [1, 1, 1, 1, 0, 1, 1]),
        ({"tool": None, "push": None, "lamps": np.array([0, 2], np.int8)}, [1, 0, 1, 1, 1, 1, 1]),
        ([0, 0, 1, 1, 0, 0, 1], [1, 0, 0, 1, 0, 0, 1]),  # flat, in the space's own order
    ],
)
def test_a_mask_is_nested_as_the_space_is_or_flat(given, legal):
    assert Actions(MIXED).mask(given).tolist() == legal


def test_misfits_are_refused_by_name():
    for mask, message in ({"tol": [1, 1, 1]}, "'tol', which is no part"), ({"tool": [1]}, "needs 3"), ([1], "needs 7"):
        with pytest.raises(tp.UsageError, match=message):
            Actions(MIXED).mask(mask)
    with pytest.raises(tp.UsageError, match=r"has a Text at say\.1"):
        Actions(Dict(say=Tuple([Discrete(2), Text(3)])))


def test_every_way_of_acting_agrees(tmp_path):
    torch.manual_seed(0)
    policy, obs = tp.Policy(Box(-1, 1, (2,)), MIXED, PolicySettings()), np.float32([[1, 0], [0, -1], [-1, 1]])
    shake(policy)
    tools = np.array([[1, 0, 0], [0, 1, 1], [1, 1, 0]], bool)
    batch = policy.act_batch(obs, mask={"tool": tools})[0]
    write_onnx(policy, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    given = {"obs": obs, "action_mask": np.hstack([tools, np.ones((3, 4), bool)])}
    for key, exported in zip(PARTS, session.run([f"action.{key}" for key in PARTS], given)):
        np.testing.assert_allclose(exported, batch[key], atol=1e-4)
    for row in range(3):
        action, spread = (
            policy.act(obs[row], mask={"tool": tools[row]})[0],
            policy.distribution(obs[row], None, {"tool": tools[row]}),
        )
        np.testing.assert_array_equal(flatten(MIXED, action), flatten(MIXED, {key: batch[key][row] for key in PARTS}))
        assert action["tool"] == 1 + spread["tool"].argmax() and (action["lamps"] == (spread["lamps"] > 0.5)).all()
        np.testing.assert_allclose(action["push"], spread["push"][0].clip(0, 10), atol=1e-4)


def test_bc_clones_nested_actions_from_a_list_or_a_recording():
    best = {"tool": 2, "push": np.float32([3, 8]), "lamps": np.int8([1, 0])}
    shown = [{"observations": np.random.default_rng(0).normal(size=(20, 2)), "actions": [best] * 20}]
    for _ in range(2):
        clone = tp.train("bc", Workshop, demonstrations=shown, steps=6000, minibatch_size=32, lr=0.03, **QUICK).policy
        action = clone.act(np.zeros(2), mask=True)[0]
        np.testing.assert_allclose(flatten(MIXED, action), flatten(MIXED, best), atol=0.5)
        shown = tp.analysis.record(clone, Workshop(length=20), 1)


@pytest.mark.parametrize("space", [Tuple([Discrete(2), Discrete(2)]), MultiDiscrete([2, 2])])
def test_a_tuple_of_batched_masks_has_a_part_in_each_entry(space):
    parts = np.array([[True, False]] * 2), np.array([[False, True]] * 2)
    assert [Actions(space).mask(row).tolist() for row in one_by_one(parts, space)] == [[True, False, False, True]] * 2
    with pytest.raises(tp.UsageError, match="different numbers of rows"):
        one_by_one((parts[0], parts[1][:1]), space)
