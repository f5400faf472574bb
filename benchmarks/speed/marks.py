"""Training seconds to a mark, against Stable-Baselines3. Both run on one thread and are timed in CPU seconds.

Stable-Baselines3 takes some twenty minutes, so its finished runs are kept and only the missing ones are made. A busy
machine inflates even CPU seconds, so its pace is also timed afresh beside Tropism's runs, and `runs` holds the kept
runs to that pace.
"""

from contextlib import suppress
from itertools import product
from typing import Any

from benchmarks.speed.environments import NotInstalled
from benchmarks.speed.options import Options
from benchmarks.speed.players import ENTRANTS, Player
from benchmarks.speed.results import Results

_PACE_SECONDS = 6.0


def measure(results: Results, options: Options) -> None:
    """Stable-Baselines3's pace on each task, and then Tropism's runs."""
    if options.includes("sb3"):
        with suppress(NotInstalled), Player(ENTRANTS["sb3"], threads=1) as player:
            for race in options.races:
                run = player.race(race, 0, _PACE_SECONDS)
                results.save(f"marks/{race}/pace", run["steps"] / run["seconds"])
    if options.includes("tropism"):
        with Player(ENTRANTS["tropism"], threads=1) as player:
            for race, seed in product(options.races, options.seeds):
                results.save(f"marks/{race}/tropism/{seed}", player.race(race, seed))


def measure_zoo(results: Results, options: Options) -> None:
    """Those of Stable-Baselines3's runs that are not kept yet."""
    kept = {} if options.fresh else results.comparable()
    wanted = {f"marks/{race}/sb3/{seed}": (race, seed) for race, seed in product(options.races, options.seeds)}
    if missing := [key for key in wanted if key not in kept]:
        with Player(ENTRANTS["sb3"], threads=1) as player:
            for key in missing:
                results.save(key, player.race(*wanted[key]))


def runs(records: dict[str, Any], race: str, library: str) -> list[dict[str, Any]]:
    """A library's runs, one for each seed. Stable-Baselines3's take no longer than their steps do at its pace."""
    found = [run for key, run in records.items() if key.startswith(f"marks/{race}/{library}/")]
    if library == "sb3" and (pace := records.get(f"marks/{race}/pace")):
        return [run | {"seconds": min(run["seconds"], run["steps"] / pace)} for run in found]
    return found
