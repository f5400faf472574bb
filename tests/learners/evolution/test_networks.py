import copy
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from torch import nn

from tropism.fused import Packed, RecordedMembers
from tropism.learners.evolution.genome import Genome
from tropism.learners.evolution.members import Looped, Vmapped, make_networks
from tropism.policy import Inputs, Policy
from tropism.search import ES
from tropism.settings.policy import PolicySettings

VECTOR = Box(-3, 3, (5,))


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.sum().item() > 0 else -x)


class Tied(nn.Linear):
    """Uses its weight as a layer and as a plain matrix."""

    def forward(self, x):
        return super().forward(super().forward(x).tanh() @ self.weight)


def make(observations=VECTOR, encoder=None, network=None, **settings):
    torch.manual_seed(0)
    return Policy(observations, MultiDiscrete([2, 2]), PolicySettings(**settings), encoder=encoder, network=network)


def assert_each_row_is_its_own_member(policy, networks, rank=None):
    genome, rows, random = Genome(policy), np.array([0, 2, 3]), np.random.default_rng(0)
    members = ES(genome.read(), population=8, sigma=0.1, noise_rank=rank, shapes=genome.shapes).ask()
    policy.observation_space.seed(0)
    samples = [policy.observer.observations.flatten(policy.observation_space.sample()) for _ in rows]
    obs = {path: np.stack([sample[path] for sample in samples]) for path in samples[0]}
    inputs = Inputs(obs, np.zeros(3, bool), np.ones((3, 2), np.float32), random.normal(size=3))
    state = random.normal(size=(3, policy.memory.state_size)).astype(np.float32)
    before, alone = copy.deepcopy(policy.state_dict()), copy.deepcopy(policy).eval()

    networks.load(members, slice(3, 8))  # it starts in the middle of a pair
    outputs, next_state = networks(rows, inputs, state)

    torch.testing.assert_close(policy.state_dict(), before, rtol=0, atol=0)
    for i, row in enumerate(rows):
        Genome(alone).write(members[3 + row])
        with torch.no_grad():
            expected = alone(inputs.select((None, [i])).tensors("cpu"), torch.tensor(state[[i]]))
        np.testing.assert_allclose(outputs[i], expected.params[0, 0], rtol=1e-4, atol=1e-4)
        np.testing.assert_allclose(next_state[i], expected.state[0], atol=1e-4)


@pytest.mark.parametrize("rank", [None, 2])
@pytest.mark.parametrize("kind", [partial(make_networks, fused=True), Vmapped, Looped])
@pytest.mark.parametrize(
    "settings",
    [
        {"hidden": ()},
        {"hidden": (33,), "activation": "leaky_relu"},
        {"hidden": (21, 16, 7), "activation": "relu", "layer_norm": True},
        {"hidden": (9, 9), "observations": Dict(a=VECTOR, b=Discrete(3, start=1))},
        {"hidden": (), "core": "rnn", "core_size": 6, "action_input": False},
        {"hidden": (9,), "core": "gru", "core_size": 6, "core_skip": False, "reward_input": True},
        {"hidden": (9, 5), "core": "lstm", "core_size": 6, "layer_norm": True},
    ],
)
def test_every_way_of_batching_gives_each_members_own_output(settings, kind, rank):
    policy = make(**settings)
    assert_each_row_is_its_own_member(policy, kind(policy), rank)


@pytest.mark.parametrize("rank", [None, 1])
@pytest.mark.parametrize(
    ("build", "kind"),
    [
        (lambda: make(), Packed),
        (lambda: make(core="gru"), RecordedMembers),
        (lambda: make(Box(0, 255, (3, 12, 12), np.uint8), cnn="small", hidden=(8,)), Vmapped),
        (lambda: make(encoder=nn.Sequential(nn.Linear(5, 6), nn.BatchNorm1d(6), nn.Dropout())), RecordedMembers),
        (lambda: make(network=Tied(5, 4)), RecordedMembers),
        (lambda: make(network=Branching(5, 4)), Looped),
    ],
    ids=["built in", "core", "images", "batch norm and dropout", "tied weight", "branching"],
)
def test_a_module_takes_the_fastest_way_that_can_run_it(build, kind, rank):
    policy = build()
    networks = make_networks(policy, fused=True)
    assert type(networks) is kind
    assert_each_row_is_its_own_member(policy, networks, rank)


def test_the_genome_leaves_out_buffers_frozen_parameters_and_free_deviations():
    network = nn.Sequential(nn.BatchNorm1d(5).requires_grad_(False), nn.Linear(5, 2))
    genome = Genome(Policy(VECTOR, Box(-1, 1, (2,)), PolicySettings(), network=network))
    assert genome.shapes == [(2, 5), (2,)]
