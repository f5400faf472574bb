"""Tianshou, collecting and updating as its trainers do, without their logging."""

from collections.abc import Iterator
from functools import partial

import gymnasium as gym
import torch
from tianshou import algorithm as algorithms
from tianshou.algorithm.modelfree.reinforce import DiscreteActorPolicy
from tianshou.algorithm.modelfree.sac import AutoAlpha, SACPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.utils.net.common import Net
from tianshou.utils.net.continuous import ContinuousActorProbabilistic, ContinuousCritic
from tianshou.utils.net.discrete import DiscreteActor, DiscreteCritic
from tianshou.utils.torch_utils import policy_within_training_step
from torch import nn

from benchmarks.speed.workloads import PPO, SAC


def ppo(work: PPO) -> Iterator[int]:
    torch.manual_seed(0)
    envs = DummyVectorEnv([partial(gym.make, work.env)] * work.num_envs)
    body = partial(Net, state_shape=4, hidden_sizes=work.hidden, activation=nn.Tanh)
    actor = DiscreteActor(preprocess_net=body(), action_shape=2, softmax_output=False)
    algorithm = algorithms.PPO(
        policy=DiscreteActorPolicy(actor=actor, action_space=envs.action_space[0]),
        critic=DiscreteCritic(preprocess_net=body()),
        optim=AdamOptimizerFactory(lr=work.lr),
        max_grad_norm=work.max_grad_norm,
        ent_coef=0.0,
        max_batchsize=work.minibatch_size,
    )
    collector = Collector(algorithm, envs, VectorReplayBuffer(work.rollout_size, work.num_envs))
    collector.reset()
    with policy_within_training_step(algorithm.policy):
        while True:
            steps = collector.collect(n_step=work.rollout_size).n_collected_steps
            algorithm.update(collector.buffer, work.minibatch_size, work.epochs)
            collector.reset_buffer(keep_statistics=True)
            yield steps


def sac(work: SAC) -> Iterator[int]:
    torch.manual_seed(0)
    envs, adam = DummyVectorEnv([partial(gym.make, work.env)]), AdamOptimizerFactory(lr=work.lr)
    body = partial(Net, state_shape=3, hidden_sizes=work.hidden)
    actor = ContinuousActorProbabilistic(preprocess_net=body(), action_shape=1, unbounded=True, conditioned_sigma=True)
    algorithm = algorithms.SAC(
        policy=SACPolicy(actor=actor, action_space=envs.action_space[0]),
        policy_optim=adam,
        critic=ContinuousCritic(preprocess_net=body(action_shape=1, concat=True)),
        critic_optim=adam,
        critic2=ContinuousCritic(preprocess_net=body(action_shape=1, concat=True)),
        critic2_optim=adam,
        alpha=AutoAlpha(target_entropy=-1.0, log_alpha=0.0, optim=adam),
    )
    collector = Collector(algorithm, envs, VectorReplayBuffer(work.replay_size, 1))
    collector.reset()
    collector.collect(n_step=work.warmup_steps, random=True)
    with policy_within_training_step(algorithm.policy):
        while True:
            steps = collector.collect(n_step=work.rollout_steps).n_collected_steps
            for _ in range(steps):
                algorithm.update(collector.buffer, work.minibatch_size)
            yield steps
