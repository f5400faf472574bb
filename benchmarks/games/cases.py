"""What is trained. Each case is PPO on its preset, with seed 0."""

from dataclasses import dataclass, field
from typing import Any

LEVEL, PONG = "SuperMarioBros-1-1-v0", "ALE/Pong-v5"
UNSEEN = "SuperMarioBros-2-1-v0"
CAP = 500  # steps in an episode of curiosity alone, or of random play


@dataclass(frozen=True)
class Case:
    env: str
    followed: str  # the metric of an episode that its curve shows
    settings: dict[str, Any] = field(default_factory=dict)


def _curious(bonus: str) -> Case:
    return Case(LEVEL, "furthest_x", {"curiosity": bonus, "extrinsic_weight": 0, "max_episode_steps": CAP})


CASES = {
    "reward": Case(LEVEL, "furthest_x"),
    "icm": _curious("icm"),
    "e3b": _curious("e3b"),
    "pong": Case(PONG, "return"),
}
