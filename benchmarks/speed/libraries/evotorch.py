"""EvoTorch: the network vmapped over the population, on Gymnasium's Acrobot. It starts no Ray actors."""

import logging
from collections.abc import Iterator

import torch
from evotorch.algorithms import PGPE
from evotorch.neuroevolution import VecGymNE
from torch import nn

from benchmarks.speed.networks import mlp
from benchmarks.speed.workloads import ES


def es(work: ES) -> Iterator[int]:
    torch.manual_seed(0)
    logging.getLogger("evotorch").setLevel(logging.WARNING)
    network = mlp(work.sizes, nn.ReLU, layer_norm=True)
    problem = VecGymNE(work.env, network, num_actors=None)
    # EvoTorch takes the largest output, and its vmap allows no sampling inside the network. Gumbel noise on the
    # outputs makes the largest a sample from their softmax.
    greedy = problem._policy

    class Sampling:
        set_parameters, reset = greedy.set_parameters, greedy.reset

        def __call__(self, obs: torch.Tensor) -> torch.Tensor:
            logits = greedy(obs)
            return logits - torch.empty_like(logits).exponential_().log()

    problem._policy = Sampling()
    searcher = PGPE(
        problem,
        popsize=work.population,
        center_init=nn.utils.parameters_to_vector(network.parameters()).detach(),
        center_learning_rate=work.lr,
        stdev_init=work.sigma,
        stdev_learning_rate=0.0,
        optimizer="adam",
    )
    problem._get_env(work.population)  # making the environments is start-up
    yield 0
    while True:
        before = problem.interaction_count
        searcher.step()
        yield problem.interaction_count - before
