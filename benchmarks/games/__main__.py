"""Train on Mario and Pong, and rewrite their tables and chart in docs/benchmarks.md.

Mario needs Python 3.13: `make mario` sets up .venv-mario/bin/python. A stopped run goes on from its checkpoint.
"""

import argparse
import json
from pathlib import Path

from filelock import FileLock

from benchmarks.games import judge, page, rate
from benchmarks.games.cases import CASES
from benchmarks.games.train import train
from benchmarks.long_runs import write_results
from benchmarks.speed.environments import HOME

RESULTS = Path(__file__).with_name("results.json")
OTHERS = {"random": judge.random_play, "rate": rate.measure}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("names", nargs="*", help=f"any of {', '.join([*CASES, *OTHERS])}. None: only write the page")
parser.add_argument("--runs", type=Path, default=HOME / "games", help="where runs are kept")
parser.add_argument("--device", default="cpu")
parser.add_argument("--threads", type=int)
options = parser.parse_args()
if unknown := set(options.names) - CASES.keys() - OTHERS.keys():
    parser.error(f"there is no case called {', '.join(unknown)}")

options.runs.mkdir(parents=True, exist_ok=True)
for name in options.names:
    if name in OTHERS:
        found = OTHERS[name]()
    else:
        folder = options.runs / name
        run = train(CASES[name], folder, device=options.device, threads=options.threads)
        found = judge.judge(CASES[name], run, folder) | {"device": options.device}
    print(name, {key: value for key, value in found.items() if key != "curve"}, flush=True)
    with FileLock(options.runs / "results.lock"):
        write_results(RESULTS, json.loads(RESULTS.read_text()) | {name: found})
page.write(json.loads(RESULTS.read_text()))
