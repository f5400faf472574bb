"""Evolution as it is usually first written: load a member into a PyTorch module, play its episode, take the next.

A generation takes minutes, so an iteration here is one mirrored pair, and the cheap update at the end is left out.
"""

from collections.abc import Iterator
from itertools import count

import gymnasium as gym
import torch
from torch import nn

from benchmarks.speed.networks import mlp
from benchmarks.speed.workloads import ES


@torch.inference_mode()
def es(work: ES) -> Iterator[int]:
    torch.manual_seed(0)
    env, network = gym.make(work.env), mlp(work.sizes, nn.ReLU, layer_norm=True)
    mean = nn.utils.parameters_to_vector(network.parameters())
    for seed in count():
        noise, steps = work.sigma * torch.randn_like(mean), 0
        for member in mean + noise, mean - noise:
            nn.utils.vector_to_parameters(member, network.parameters())
            (obs, _), terminated, truncated = env.reset(seed=seed), False, False
            while not (terminated or truncated):
                action = network(torch.from_numpy(obs)).softmax(0).multinomial(1).item()
                obs, _, terminated, truncated, _ = env.step(action)
                steps += 1
        yield steps
