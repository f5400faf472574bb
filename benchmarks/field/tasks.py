"""The tasks, in two halves that were fixed before any was run. Defaults are tuned on the first half."""

from typing import NamedTuple

SEEDS = 3
LIBRARIES = ("tropism", "sb3")


class Field(NamedTuple):
    package: str
    env: str
    steps: int  # the peer's. Tropism gets half
    episodes: int = 100  # that judge the final policy
    backend: str = "auto"

    @property
    def task(self) -> str:
        return self.env.rpartition(":")[2]


HALVES = {
    "tuned": [
        Field("toy text", "FrozenLake-v1", 200_000, 1000),
        Field("Box2D", "BipedalWalker-v3", 300_000, 20),
        Field("MuJoCo", "Hopper-v5", 200_000, 20),
        Field("MiniGrid", "minigrid:MiniGrid-DoorKey-5x5-v0", 50_000),
        Field("MinAtar", "benchmarks.minatar_games:MinAtar/Breakout-v1", 200_000),
        Field("POPGym", "popgym:popgym-HigherLowerEasy-v0", 100_000),
        Field("Gymnasium-Robotics", "gymnasium_robotics:FetchReachDense-v4", 50_000),
        Field("EnvPool", "CartpoleSwingup-v1", 200_000, 10, "envpool"),
    ],
    "untuned": [
        Field("toy text", "Blackjack-v1", 100_000, 5000),
        Field("Box2D", "LunarLanderContinuous-v3", 200_000, 50),
        Field("MuJoCo", "InvertedDoublePendulum-v5", 100_000, 20),
        Field("MiniGrid", "minigrid:MiniGrid-LavaGapS5-v0", 50_000),
        Field("MinAtar", "benchmarks.minatar_games:MinAtar/SpaceInvaders-v1", 200_000),
        Field("POPGym", "popgym:popgym-PositionOnlyCartPoleEasy-v0", 100_000),
        Field("Gymnasium-Robotics", "gymnasium_robotics:PointMaze_UMazeDense-v3", 100_000, 50),
        Field("EnvPool", "ReacherEasy-v1", 200_000, 20, "envpool"),
    ],
}
FIELDS = [field for half in HALVES.values() for field in half]
