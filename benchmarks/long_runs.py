"""For benchmarks of many long runs: a file of results that is filled in run by run, and tables made from it."""

import argparse
import json
import re
import shutil
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from benchmarks.speed import environments

Results = dict[str, dict[str, dict]]
"""By a case's name, and then by its seed."""


def options(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", default=[""], help="only the cases whose names hold one of these")
    parser.add_argument("--seed", type=int, help="only this one of each case's seeds")
    parser.add_argument("--runs", type=Path, default=environments.HOME / "runs", help="where unfinished runs are kept")
    parser.add_argument("--page-only", action="store_true", help="train nothing")
    return parser.parse_args()


class Ledger:
    """The results.json of a package whose `train` module takes a name, a seed and a folder, and leaves result.json."""

    def __init__(self, package: str, chosen: argparse.Namespace) -> None:
        self.package, self.chosen = package, chosen
        self.path = environments.ROOT / package.replace(".", "/") / "results.json"

    def read(self) -> Results:
        return json.loads(self.path.read_text()) if self.path.exists() else {}

    def fill(self, name: str, seeds: int, packages: str | None) -> None:
        """Make those of a case's runs that were asked for and are lacking. `packages` names their environment."""
        if not self.chosen.page_only and any(word in name for word in self.chosen.words):
            for seed in range(seeds):
                if self.chosen.seed in (None, seed):
                    self._run(name, seed, packages)

    def _run(self, name: str, seed: int, packages: str | None) -> None:
        runs = self.chosen.runs.resolve()
        runs.mkdir(parents=True, exist_ok=True)
        folder = runs / re.sub(r"\W", "_", f"{name} {seed}")
        with suppress(Timeout), FileLock(f"{folder}.lock", timeout=0):  # else another copy is at work on it
            if str(seed) in self.read().get(name, {}):
                return
            command = [environments.python(packages), "-m", f"{self.package}.train", name, str(seed), folder]
            subprocess.run(command, cwd=environments.ROOT, env=environments.variables(threads=1), check=True)
            found = json.loads((folder / "result.json").read_text())
            with FileLock(runs / "results.lock"):
                results = self.read()
                results.setdefault(name, {})[str(seed)] = found
                write_results(self.path, results)
            print(f"{name}, seed {seed}: {found['score']:g}", flush=True)
            shutil.rmtree(folder)


def write_results(path: Path, results: Mapping[str, dict]) -> None:
    """A case to a line, so that a new result is a small change."""
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in results.items()]
    path.write_text("{\n" + ",\n".join(sorted(lines)) + "\n}\n")


def write_tables(section: str, tables: Mapping[str, str]) -> None:
    """Put each table between its pair of markers in docs/benchmarks.md."""
    page = environments.ROOT / "docs" / "benchmarks.md"
    text = page.read_text()
    for name, table in tables.items():
        start, end = f"<!-- {section}:{name} -->", f"<!-- /{section} -->"
        text = re.sub(f"{start}.*?{end}", f"{start}\n\n{table}\n\n{end}", text, flags=re.DOTALL)
    page.write_text(text)
