"""Do networks in the styles of research code learn on the defaults? Prints a row of docs/benchmarks.md for each.

    python -m benchmarks.learning.own_networks [WORD ...]     # only the cases whose names hold one of the words

Each seed's final policy is judged over 100 greedy episodes. The rate is a share of the nearest built-in network's, with
the two taking turns on one thread.
"""

import sys
import time
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical
from torch.nn import functional

import tropism as tp

HERE = "benchmarks.learning.own_networks"


class Softmaxed(nn.Module):
    def __init__(self, observation_space, action_space, width=64):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(observation_space.shape[0], width),
            nn.LayerNorm(width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.LayerNorm(width),
            nn.ReLU(),
            nn.Linear(width, action_space.n),
        )

    def forward(self, x):
        return functional.softmax(self.layers(x), dim=-1)


class ConvolutionalActorCritic(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 16, 3, 2, 1), nn.Conv2d(16, 16, 3, 2, 1)
        self.dense, self.actor, self.critic = (
            nn.Linear(16 * 5 * 5, 128),
            nn.Linear(128, action_space.n),
            nn.Linear(128, 1),
        )

    def forward(self, pixels):
        x = functional.elu(self.second(functional.elu(self.first(pixels))))
        x = functional.relu(self.dense(x.view(x.size(0), -1)))
        logits = self.actor(x)
        return self.critic(x), Categorical(functional.softmax(logits, dim=1)), functional.log_softmax(logits, dim=1)


class RecurrentActor(nn.Module):
    kind = nn.GRU

    def __init__(self, observation_space, action_space, units=64):
        super().__init__()
        self.linear, self.rnn = nn.Linear(observation_space.shape[0], units), self.kind(units, units, batch_first=True)
        self.mean, self.log_std = nn.Linear(units, action_space.shape[0]), nn.Linear(units, action_space.shape[0])

    def forward(self, obs, hidden):
        driven = torch.tanh(self.linear(obs))
        activity, hidden = self.rnn(driven, hidden)
        x = activity.reshape(-1, activity.size(-1))
        return self.mean(x), torch.clamp(self.log_std(x), min=-20, max=2), hidden, activity, driven


class VanillaActor(RecurrentActor):
    kind = nn.RNN


class TwinCritic(nn.Module):
    def __init__(self, observation_space, action_space, width=64):
        super().__init__()
        inputs = observation_space.shape[0] + action_space.shape[0]
        self.q1, self.q2 = (
            nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1))
            for _ in range(2)
        )

    def forward(self, obs, action):
        both = torch.cat([obs, action], 1)
        return self.q1(both), self.q2(both)


class Catch(gym.Env):
    """A ball falls down ten rows, and a paddle must be under it: 1 if it is, and -1 if not. Chance scores -0.8."""

    observation_space, action_space = gym.spaces.Box(0, 255, (1, 20, 20), np.uint8), gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, self.ball, self.paddle = 0, int(self.np_random.integers(10)), 5
        return self._picture(), {}

    def step(self, action):
        self.row, self.paddle = self.row + 1, min(max(self.paddle + int(action) - 1, 0), 9)
        has_landed = self.row == 9
        return self._picture(), has_landed * (1.0 if self.ball == self.paddle else -1.0), has_landed, False, {}

    def _picture(self):
        cells = np.zeros((1, 10, 10), np.uint8)
        cells[0, self.row, self.ball] = cells[0, 9, self.paddle] = 255
        return cells.repeat(2, 1).repeat(2, 2)


@dataclass
class Case:
    name: str
    algo: str
    env: Any
    mark: float
    modules: dict[str, str]
    nearest: dict | None  # the settings of the built-in network that is most like it
    settings: dict = field(default_factory=dict)

    def start(self, seed, own=True):
        network = {keyword: f"{HERE}:{name}" for keyword, name in self.modules.items()} if own else self.nearest
        return tp.Run(self.algo, self.env, seed=seed, threads=1, workers=1, eval_every=0, **network, **self.settings)


NORMED = {"hidden": (64, 64), "activation": "relu", "layer_norm": True}
BLIND, TWINS = "tropism/PendulumNoVel-v0", {"critic": "TwinCritic"}
PLAIN_SAC = {"hidden": (64,), "critic_hidden": (64, 64), "value_bins": 1, "critic_batch_norm": False, "actor_every": 1}
CASES = [
    Case("ES, softmax, Acrobot", "es", "Acrobot-v1", -100, {"network": "Softmaxed"}, NORMED),
    Case("PPO, softmax, Acrobot", "ppo", "Acrobot-v1", -100, {"network": "Softmaxed"}, NORMED),
    Case(
        "PPO and ICM, convolutions, Catch",
        "ppo",
        Catch,
        0.9,
        {"network": "ConvolutionalActorCritic"},
        None,
        {"curiosity": "icm"},
    ),
    Case(
        "SAC, GRU, PendulumNoVel",
        "sac",
        BLIND,
        -200,
        {"network": "RecurrentActor"} | TWINS,
        PLAIN_SAC | {"core": "gru"},
    ),
    Case(
        "SAC, RNN, PendulumNoVel", "sac", BLIND, -200, {"network": "VanillaActor"} | TWINS, PLAIN_SAC | {"core": "rnn"}
    ),
]


def share_of_the_rate(case, turns=9, seconds=0.2):
    def rate(run):
        steps, began = run.steps, time.process_time()
        while time.process_time() - began < seconds and not run.finished:
            next(run)
        return (run.steps - steps) / (time.process_time() - began)

    with case.start(0) as own, case.start(0, own=False) as built_in:
        for run in own, built_in:
            while run.steps < 3_000:  # past any warm-up, and the first recordings
                next(run)
        pairs = [(rate(own), rate(built_in)) for _ in range(turns)]
    return median(first / second for first, second in pairs if first and second)


def row(case, seeds=range(3)):
    runs = [case.start(seed).finish() for seed in seeds]
    scores = [tp.evaluate(run.policy, case.env, seed=12345).mean_return for run in runs]
    by_seed = ", ".join(f"{score:.{2 * (abs(case.mark) < 10)}f}" for score in scores)
    rate = f"{share_of_the_rate(case):.2f}" if case.nearest else ""
    return f"| {case.name} | {runs[0].steps:,} | {case.mark} | {by_seed} | {rate} |"


if __name__ == "__main__":
    for case in CASES:
        if len(sys.argv) == 1 or any(word in case.name for word in sys.argv[1:]):
            print(row(case), flush=True)
