"""The Zoo's tasks, on which `auto`'s rules may be tuned with other seeds, and eight that were fixed before any ran."""

import time
from typing import Any, NamedTuple

import gymnasium as gym


class Zoo(NamedTuple):
    env: str
    best: float  # of all the algorithms in the Zoo's benchmark.md
    by: str
    zoo_steps: int
    seeds: int

    @property
    def steps(self) -> int:
        return self.zoo_steps // 3


ZOO = [
    Zoo("CartPole-v1", 500, "DQN", 50_000, 3),
    Zoo("Acrobot-v1", -69, "QR-DQN", 100_000, 3),
    Zoo("MountainCar-v0", -101, "DQN", 120_000, 3),
    Zoo("MountainCarContinuous-v0", 96.7, "ARS", 500_000, 3),
    Zoo("Pendulum-v1", -151, "TQC", 20_000, 3),
    Zoo("LunarLander-v3", 242, "PPO", 1_000_000, 3),
    Zoo("LunarLanderContinuous-v3", 278, "TQC", 500_000, 3),
    Zoo("BipedalWalker-v3", 330, "TQC", 500_000, 1),
    Zoo("Swimmer-v5", 366, "TRPO", 1_000_000, 1),
    Zoo("HalfCheetah-v5", 12_090, "TQC", 1_000_000, 1),
    Zoo("Hopper-v5", 3_754, "TQC", 1_000_000, 1),
    Zoo("Walker2d-v5", 4_933, "TRPO", 1_000_000, 1),
    Zoo("Ant-v5", 5_813, "TD3", 1_000_000, 1),
    Zoo("Humanoid-v5", 7_239, "TQC", 2_000_000, 1),
]


class Unseen(NamedTuple):
    kind: str
    env: str
    steps: int
    by_hand: tuple[str, ...]  # each a learner and its settings, as in "ppo core=gru"
    seeds: int = 3


class Slow(gym.Wrapper):
    def step(self, action: Any) -> Any:
        time.sleep(0.01)
        return self.env.step(action)


gym.register("SlowReacher-v0", lambda: Slow(gym.make("Reacher-v5")))
UNSEEN = [
    Unseen("memory", "popgym:popgym-RepeatPreviousEasy-v0", 200_000, ("ppo core=gru", "dqn core=gru")),
    Unseen("memory", "popgym:popgym-PositionOnlyPendulumEasy-v0", 50_000, ("ppo core=gru", "sac core=gru")),
    Unseen("sparse reward", "minigrid:MiniGrid-DoorKey-6x6-v0", 150_000, ("ppo", "ppo curiosity=e3b", "dqn")),
    Unseen("a table", "FrozenLake8x8-v1", 300_000, ("ppo", "dqn")),
    Unseen("masks", "Taxi-v4", 100_000, ("ppo", "dqn")),
    Unseen("goals", "gymnasium_robotics:PointMaze_UMaze-v3", 30_000, ("ppo", "sac")),
    Unseen("a slow simulator", f"{__name__}:SlowReacher-v0", 10_000, ("ppo", "sac"), seeds=1),
    Unseen("continuous control", "Pusher-v5", 40_000, ("ppo", "sac"), seeds=1),
]
