"""A user's loop may do to `run.policy` whatever it would do to any module."""

import copy
from functools import cache
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import tropism as tp
from tests.conformance import tiny

TOUCHES = {
    "float32": lambda policy: policy.to(torch.float32),
    "double": lambda policy: policy.double(),
    "share_memory": lambda policy: policy.share_memory(),
    "sent to a process": ForkingPickler.dumps,
    "zero_grad": lambda policy: policy.zero_grad(),
    "reloaded": lambda policy: policy.load_state_dict(copy.deepcopy(policy.state_dict())),
}


@cache
def trained(algo, touch, **settings):
    with tiny.start(algo, "Pendulum-v1", max_episode_steps=9, **settings) as run:
        returns = [(report.metrics.get("eval_return"), touch(run.policy))[0] for report in run]
    return run.policy.float().state_dict(), returns


@pytest.mark.parametrize("touch", TOUCHES)
@pytest.mark.parametrize(
    ("algo", "settings"), [("ppo", {}), ("ppo", {"fused": False}), ("sac", {"core": "gru"}), ("es", {})], ids=str
)
def test_touching_the_policy_changes_no_result(algo, settings, touch):
    (expected, expected_returns), (found, returns) = (trained(algo, t, **settings) for t in (id, TOUCHES[touch]))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert returns == expected_returns


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("core", ["none", "lstm"])
def test_a_converted_policy_acts(core, dtype):
    policy = tiny.start("ppo", "Pendulum-v1", core=core, reward_input=True, max_episode_steps=9).finish().policy
    converted, obs = copy.deepcopy(policy).to(dtype), [1.0, 0.0, 0.5]
    actions = [p.act(obs, p.act(obs)[1], reward=1.0)[0] for p in (policy, converted)]
    np.testing.assert_allclose(*actions, atol=1e-6 if dtype == torch.float64 else 0.02)
    scores = [tp.evaluate(p, "Pendulum-v1", 2, max_episode_steps=9).mean_return for p in (policy, converted)]
    assert scores[0] == pytest.approx(scores[1], rel=0.01)


@pytest.mark.parametrize(
    "replace",
    [
        lambda policy: policy.mlp.__setitem__(0, nn.Linear(4, 8)),
        lambda policy: policy.load_state_dict(copy.deepcopy(policy.state_dict()), assign=True),
    ],
)
def test_replacing_what_the_optimiser_holds_is_refused(replace):
    with tiny.start("ppo", "CartPole-v1") as run:
        next(run)
        replace(run.policy)
        with pytest.raises(tp.UsageError, match=r"run\.policy\.mlp.* was replaced"):
            next(run)


@pytest.mark.parametrize(
    "change",
    [
        lambda policy: policy.mlp.register_forward_hook(lambda _, __, output: 2 * output),
        lambda policy: policy.mlp[0].weight.register_hook(torch.zeros_like),
        lambda policy: policy.mlp[0].requires_grad_(False),
    ],
)
@pytest.mark.parametrize("optimizer", [None, torch.optim.AdamW])
def test_a_change_in_mid_run_is_followed_as_autograd_follows_it(change, optimizer):
    def trained(fused, change):
        with tiny.start("ppo", "CartPole-v1", fused=fused, optimizer=optimizer) as run:
            next(run), next(run)
            change(run.policy)
            assert run.finish().fused == fused
        return run.policy.state_dict()

    torch.testing.assert_close(found := trained(True, change), trained(False, change), atol=1e-5, rtol=1e-4)
    assert not torch.allclose(found["mlp.0.weight"], trained(True, id)["mlp.0.weight"], atol=1e-5, rtol=0)


def test_frozen_weights_stay_as_they_are_and_one_that_was_frozen_from_the_start_cannot_be_thawed():
    with tiny.start("ppo", "CartPole-v1", encoder=torch.nn.Linear(4, 4).requires_grad_(False)) as run:
        next(run)
        before = run.policy.mlp[0].requires_grad_(False).weight.clone()
        next(run)
        assert torch.equal(run.policy.mlp[0].weight, before)
        run.policy.encoder.requires_grad_(True)
        with pytest.raises(tp.UsageError, match="was frozen when the run began"):
            next(run)


def test_a_layer_may_be_pruned_under_autograd():
    with tiny.start("ppo", "CartPole-v1", fused=False) as run:
        layer = prune.l1_unstructured(run.policy.mlp[0], "weight", 0.5)
        before = layer.weight_orig.detach().clone()
        run.finish()
    assert (layer.weight == 0).float().mean() == 0.5 and not torch.equal(layer.weight_orig, before)
