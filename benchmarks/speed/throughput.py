"""Steps a second on the same work, in the steady state. The entrants take turns on the same cores."""

import time
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from benchmarks.speed.environments import NotInstalled, cores, python
from benchmarks.speed.options import Options
from benchmarks.speed.players import ENTRANTS, Entrant, Failed, Player
from benchmarks.speed.results import Results

_LONG = 30.0  # seconds; an entrant that has been timed for this long sits out any rounds after the third
BACKEND_SIZES = (8, 16, 64)


@dataclass
class _Contestant:
    player: Player
    start_seconds: float
    turns: list[dict[str, float]] = field(default_factory=list)

    def total(self, name: str) -> float:
        return sum(turn[name] for turn in self.turns)

    def record(self) -> dict[str, Any]:
        return {
            "rates": [turn["steps"] / turn["seconds"] for turn in self.turns],
            "per_cpu_second": self.total("steps") / self.total("cpu_seconds"),
            "threads": self.player.threads,
            "start_seconds": self.start_seconds,
            "peak_megabytes": self.turns[-1]["peak_megabytes"],
        }


def measure(workload: str, results: Results, options: Options) -> None:
    entrants = {name: e for name, e in ENTRANTS.items() if workload in e.workloads and options.includes(name)}
    # A user's compiled task is held to the baseline's built-in one, since the baseline may have no `compiled_env`.
    twins = {name: name.removesuffix("-compiled") for name, e in entrants.items() if e.ours and options.baseline}
    entrants |= {f"baseline/{twin}": replace(ENTRANTS[twin], tree=options.baseline) for twin in twins.values()}
    with ExitStack() as stack:
        contestants = {}
        for name, entrant in entrants.items():
            try:
                contestants[name] = _enter(entrant, workload, options, stack)
            except (NotInstalled, Failed) as error:
                if entrant.ours:
                    raise
                print(error)
                results.save(f"{workload}/{name}", "would not install" if type(error) is NotInstalled else "failed")
        for number in range(options.rounds):
            for contestant in contestants.values():
                if number < 3 or contestant.total("seconds") < _LONG:
                    contestant.turns.append(contestant.player.advance(options.seconds))
    records = {name: contestant.record() for name, contestant in contestants.items()}
    for name in filter(ENTRANTS.__contains__, records):
        results.save(f"{workload}/{name}", records[name])
    for name, twin in twins.items():
        rates = [records[name]["rates"], records[f"baseline/{twin}"]["rates"]]
        results.save(f"baseline/{workload}, {entrants[name].title}", rates)


def _enter(entrant: Entrant, workload: str, options: Options, stack: ExitStack) -> _Contestant:
    """A peer tries each thread count and goes on with its best. Tropism chooses for itself, as it does for a user."""
    python(entrant.environment)  # installing is no part of start-up
    if entrant.ours or entrant.script == "rltools":
        with Player(entrant) as player:  # nor is compiling what is then kept on disk
            player.begin(workload)
    counts = [entrant.threads] if entrant.ours or entrant.threads else _thread_counts()
    candidates = []
    for threads in counts:
        began = time.perf_counter()
        player = stack.enter_context(Player(entrant, threads, pin=True))
        player.begin(workload)
        candidates.append(_Contestant(player, time.perf_counter() - began))
    if len(candidates) == 1:
        return candidates[0]
    for candidate in candidates:
        candidate.turns.append(candidate.player.advance(options.seconds))
    *slower, best = sorted(candidates, key=lambda candidate: candidate.record()["rates"])
    for candidate in slower:
        candidate.player.close()
    return _Contestant(best.player, best.start_seconds)


def _thread_counts() -> list[int]:
    most = len(cores())
    return sorted({most, *(2**power for power in range(most.bit_length()))})


def measure_backends(results: Results, options: Options) -> None:
    with Player(ENTRANTS["tropism"]) as sync, Player(ENTRANTS["tropism"]) as process:
        players = {"sync": sync, "process": process}
        for size in BACKEND_SIZES:
            rates: dict[str, list[float]] = {backend: [] for backend in players}
            for backend, player in players.items():
                player.begin("stepping", num_envs=size, backend=backend)
            for _ in range(options.rounds):
                for backend, player in players.items():
                    turn = player.advance(options.seconds / 2)
                    rates[backend].append(turn["steps"] / turn["seconds"])
            results.save(f"backends/{size}", rates)
