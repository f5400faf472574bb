"""What the command line chooses for every section."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.speed.workloads import RACES


@dataclass(frozen=True)
class Options:
    rounds: int = 5
    seconds: float = 1.5  # the least that one entrant's turn in a round lasts
    only: Sequence[str] = ()  # entrants; none stands for all
    races: Sequence[str] = tuple(RACES)
    seeds: Sequence[int] = (0, 1, 2, 3, 4)
    fresh: bool = False
    baseline: Path | None = None  # another source tree of Tropism, to time beside this one

    def includes(self, entrant: str) -> bool:
        return not self.only or entrant in self.only
