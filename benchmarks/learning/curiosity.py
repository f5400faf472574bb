"""What each bonus finds, and plain PPO. Prints the rows of a table in docs/benchmarks.md.

    python -m benchmarks.learning.curiosity maze|noisy-maze|rooms [BONUS ...]

A seed is solved if its final greedy policy arrives in at least 90 of 100 episodes of Gymnasium's own environment.
`rooms` needs the `minigrid` package.
"""

import argparse
import time
from dataclasses import dataclass, field
from functools import partial
from statistics import median
from typing import Any

import gymnasium as gym

import tropism as tp

BONUSES = ("e3b", "icm", "rnd", "none")
_EPISODES, _SOLVED, _JUDGE_SEED = 100, 90, 12345


@dataclass(frozen=True)
class Task:
    """Its only reward is for arriving."""

    env: str
    steps: int
    seeds: int
    env_args: dict[str, Any] = field(default_factory=dict)


TASKS = {
    "maze": Task("tropism/Maze-v0", 800_000, 5),
    "noisy-maze": Task("tropism/Maze-v0", 800_000, 5, {"noise": True}),
    "rooms": Task("minigrid:MiniGrid-MultiRoom-N4-S5-v1", 200_000, 3),
}


def row(task: Task, bonus: str) -> str:
    arrivals, halfway, seconds = [], [], []
    for seed in range(task.seeds):
        began, machine = time.process_time(), {"threads": 1, "workers": 1, "eval_every": 0}
        run = tp.Run("ppo", task.env, steps=task.steps, seed=seed, env_args=task.env_args, curiosity=bonus, **machine)
        found = [report.steps for report in run if report.metrics["return"] >= 0.5]
        seconds.append(time.process_time() - began)
        halfway.append(f"{found[0] / 1000:.0f}" if found else "never")
        played = tp.evaluate(run.policy, partial(gym.make, task.env, **task.env_args), _EPISODES, _JUDGE_SEED)
        arrivals.append(sum(total > 0 for total in played.returns))
    solved = f"{sum(count >= _SOLVED for count in arrivals)} of {task.seeds}"
    return f"| `{bonus}` | {solved} | {', '.join(map(str, arrivals))} | {', '.join(halfway)} | {median(seconds):.0f} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("bonuses", nargs="*", default=BONUSES)
    options = parser.parse_args()
    for bonus in options.bonuses:
        print(row(TASKS[options.task], bonus), flush=True)
