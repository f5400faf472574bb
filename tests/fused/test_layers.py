import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import tropism as tp
from tests.probes import shake
from tropism import fused
from tropism.fused.built_in import layers_of
from tropism.fused.members import _packing
from tropism.kernels.layers import forward, make_net
from tropism.kernels.members import forward_each
from tropism.learners.evolution.genome import Genome
from tropism.nets.mlp import MLP
from tropism.policy import Policy
from tropism.settings.policy import PolicySettings

KNOWN = {  # each makes a layer for a number of units
    "linear": lambda units: nn.Linear(units, units + 2),
    "layer norm": nn.LayerNorm,
    "tanh": lambda _: nn.Tanh(),
    "relu": lambda _: nn.ReLU(),
    "leaky relu": lambda _: nn.LeakyReLU(),
}


def chain(kinds):
    torch.manual_seed(0)
    mlp = MLP([5, 19], PolicySettings(), gain=1.0)
    for kind in kinds:
        mlp.append(KNOWN[kind](mlp(torch.zeros(1, 5)).shape[1]))
    shake(mlp)
    return mlp


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(list(KNOWN)), max_size=6))
def test_any_list_of_known_layers_gives_pytorchs_outputs(kinds):
    mlp, x = chain(kinds), torch.randn(7, 5)
    expected = mlp(x)
    net = make_net(layers_of(mlp), 5, 7, Genome(mlp).read())
    net.work[net.x :][: x.numel()] = x.ravel()
    forward(net, 7, True)
    np.testing.assert_allclose(net.work[net.y :][: expected.numel()], expected.detach().ravel(), atol=1e-4)

    genome = Genome(mlp)
    layers, order = _packing(layers_of(mlp), 5, [[*map(genome.places, layer.parameters())] for layer in mlp])
    found = forward_each(layers, genome.read()[order][None], np.zeros(7, np.int64), x.detach().numpy())
    np.testing.assert_allclose(found, expected.detach(), atol=1e-4)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


EDITS = {
    "an unknown layer": lambda policy: policy.mlp.insert(1, nn.Softsign()),
    "another slope": lambda policy: policy.mlp.insert(1, nn.LeakyReLU(0.5)),
    "another epsilon": lambda policy: policy.mlp.insert(1, nn.LayerNorm(64, eps=1.0)),
    "no bias": lambda policy: policy.mlp.insert(1, nn.Linear(64, 64, bias=False)),
    "a subclass": lambda policy: policy.mlp.insert(1, Doubled(64, 64)),
    "a hook": lambda policy: policy.mlp[0].register_forward_hook(lambda *_: None),
    "float64": lambda policy: policy.double(),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_policy_that_kernels_would_not_follow_is_left_to_pytorch(edit):
    policy = Policy(Box(-1, 1, (4,)), Discrete(2), PolicySettings())
    assert fused.applies(policy)
    EDITS[edit](policy)
    assert not fused.applies(policy)


def test_evaluation_calls_a_hook_on_the_policy():
    policy = tp.train("ppo", "CartPole-v1", steps=10_000, eval_every=0).policy
    assert tp.evaluate(policy, "CartPole-v1", 5).mean_return > 50
    policy.mlp[-1].register_forward_hook(lambda _, __, logits: -logits)
    assert tp.evaluate(policy, "CartPole-v1", 5).mean_return < 15
