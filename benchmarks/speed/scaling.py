"""How Tropism's time grows with ten times the work, and whether its memory grows in a long run."""

from benchmarks.speed.options import Options
from benchmarks.speed.players import ENTRANTS, Player
from benchmarks.speed.results import Results

TENFOLD = {  # the workload, then for the small and the large run: its iterations and the changes to it
    "steps": ("wide", (20, {}), (200, {})),
    "environments": ("wide", (10, {"num_envs": 64}), (10, {"num_envs": 640})),
    "population": ("es", (1, {"population": 500}), (1, {"population": 5000})),
}
LONG_RUNS = ("narrow", "small-sac", "es")
_PARTS = 10


def measure_time(results: Results, options: Options) -> None:
    with Player(ENTRANTS["tropism"]) as player:
        for name, (workload, *runs) in TENFOLD.items():
            times: dict[str, list[float]] = {"small": [], "large": []}
            for _ in range(min(options.rounds, 3)):
                for seconds, (iterations, changes) in zip(times.values(), runs):
                    player.begin(workload, **changes)
                    seconds.append(player.advance(iterations=iterations)["seconds"])
            results.save(f"tenfold/{name}", times)


def measure_memory(results: Results, options: Options) -> None:
    for workload in LONG_RUNS:
        with Player(ENTRANTS["tropism"]) as player:
            player.begin(workload)
            parts = [player.advance(options.seconds) for _ in range(_PARTS)]
        record = {"steps": sum(part["steps"] for part in parts), "megabytes": [part["megabytes"] for part in parts]}
        results.save(f"memory/{workload}", record)
