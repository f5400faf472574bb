import gymnasium as gym
import pytest
import torch

from tropism.policy import Policy
from tropism.settings.policy import PolicySettings


@pytest.fixture
def policy_for():
    """Untrained policies whose actions depend visibly on their activity."""

    def make(env, core="rnn", **settings):
        torch.manual_seed(0)
        settings = PolicySettings(core=core, core_size=8, hidden=(12,), core_skip=False, **settings)
        policy = Policy(env.observation_space, env.action_space, settings)
        torch.nn.init.normal_(policy.mlp[-1].weight, std=0.3)
        return policy

    return make


@pytest.fixture
def reach():
    pytest.importorskip("mujoco")
    return gym.make("tropism/Reach-v0", targets=4, duration=0.4)
