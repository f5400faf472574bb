"""What a step of sac costs on its defaults, as a ratio to a step of the `sac` workload. It needs an idle machine."""

import time
from collections.abc import Iterator
from statistics import median
from typing import Any

import tropism as tp
from benchmarks.speed.libraries import tropism
from benchmarks.speed.workloads import SAC

TASKS: dict[str, dict[str, Any]] = {
    "HalfCheetah-v5": {},
    "Ant-v5": {},
    "Humanoid-v5": {},
    "DogStand-v1": {"backend": "envpool"},
}
_WARM_UP, _ROUNDS = 11, 7  # iterations. The first must cover the 500 random steps, which have no updates


def defaults(env: str) -> Iterator[int]:
    """The steps that each iteration takes, as a workload gives them."""
    run = tp.Run("sac", env, eval_every=0, warmup_steps=500, **TASKS[env])
    for _ in run:
        yield run.settings.rollout_steps * run.settings.num_envs


def main() -> None:
    runs = {"the workload": tropism.sac(SAC())} | {env: defaults(env) for env in TASKS}
    costs: dict[str, list[float]] = {name: [] for name in runs}
    for turn in range(_WARM_UP + _ROUNDS):
        for name, run in runs.items():
            began, steps = time.perf_counter(), next(run)
            if turn >= _WARM_UP:
                costs[name].append((time.perf_counter() - began) / steps)
    for name, cost in costs.items():
        print(f"{name:16}{1e3 * median(cost):6.1f} ms{median(cost) / median(costs['the workload']):6.2f}")


if __name__ == "__main__":
    main()
