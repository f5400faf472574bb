"""Do the gradient learners reach their marks with the presets? Prints a row of docs/benchmarks.md for each case.

    python -m benchmarks.learning.marks [WORD ...]     # only the cases whose names hold one of the words

Each seed's final policy is judged over 100 greedy episodes of Gymnasium's own environment, on seeds that training
never saw. MiniGrid's case needs the `minigrid` package.
"""

import sys
from dataclasses import dataclass, field
from functools import partial
from statistics import median

import gymnasium as gym

import tropism as tp

BLIND_PENDULUM, BLIND_CARTPOLE = "tropism/PendulumNoVel-v0", "tropism/CartPoleNoVel-v0"


@dataclass
class Case:
    algo: str
    env: str
    mark: float
    seeds: int = 5
    settings: dict = field(default_factory=dict)
    episodes: int = 100

    @property
    def name(self):
        return " ".join([self.algo, self.env, *(f"{key}={value}" for key, value in self.settings.items())])


CASES = [
    Case("ppo", "CartPole-v1", 475),
    Case("ppo", "Acrobot-v1", -100),
    Case("ppo", "Pendulum-v1", -200),
    Case("a2c", "CartPole-v1", 475),
    Case("sac", "Pendulum-v1", -200, settings={"steps": 10_000}),
    *(Case("sac", BLIND_PENDULUM, -200, settings={"core": core}) for core in ("gru", "lstm", "rnn")),
    Case("sac", BLIND_PENDULUM, -200, settings={"core": "none", "steps": 40_000}),
    Case("ppo", BLIND_PENDULUM, -250, settings={"core": "lstm"}),
    Case("ppo", BLIND_CARTPOLE, 475, settings={"core": "lstm"}),
    Case("ppo", "FrozenLake-v1", 0.7, settings={"steps": 200_000}, episodes=2000),
    Case("ppo", "minigrid:MiniGrid-DoorKey-5x5-v0", 0.9, settings={"steps": 50_000}),
    Case("ppo", "BipedalWalker-v3", 280, 3, {"steps": 2_000_000}),
    Case("ppo", "LunarLander-v3", 200, 3, {"steps": 1_000_000}),
    Case("ppo", "Hopper-v5", 2400, 3, {"steps": 1_000_000}),
    Case("ppo", "HalfCheetah-v5", 5000, 3, {"steps": 1_000_000}),
]


def judge(policy, case):
    return tp.evaluate(policy, partial(gym.make, case.env), episodes=case.episodes, seed=12345).mean_return


def row(case):
    scores, steps = [], []
    for seed in range(case.seeds):
        run = tp.train(case.algo, case.env, seed=seed, threads=1, workers=1, eval_every=0, **case.settings)
        scores.append(judge(run.policy, case))
        steps.append(run.steps)
    cells = (
        case.name,
        f"{median(steps):,.0f}",
        case.mark,
        ", ".join(f"{score:.{2 * (abs(case.mark) < 10)}f}" for score in scores),
    )
    return "| {} | {} | {} | {} | {} of {} |".format(*cells, sum(score >= case.mark for score in scores), case.seeds)


if __name__ == "__main__":
    for case in CASES:
        if len(sys.argv) == 1 or any(word in case.name for word in sys.argv[1:]):
            print(row(case), flush=True)
