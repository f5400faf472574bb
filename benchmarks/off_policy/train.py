"""One seed of one case, on one thread, in a folder that a later call goes on from. It leaves `result.json` there."""

import json
import sys
import time
from pathlib import Path

import numpy as np

import tropism as tp
from benchmarks.off_policy.cases import CASES, Case

_POINTS = 20  # of a curve
_JUDGE_SEED = 12345


def train(case: Case, seed: int, folder: Path) -> dict:
    began, before = time.process_time(), 0
    if (folder / "config.yaml").exists():
        run = tp.Run.resume(folder)
        before = run.steps
        run.finish()
    else:
        machine = {"threads": 1, "workers": 1, "eval_every": 0, "checkpoint_every": 50_000}
        run = tp.train(case.algo, case.env, steps=case.steps, seed=seed, out=folder, **machine, **case.settings)
    spent = (time.process_time() - began) * run.steps / max(run.steps - before, 1)  # at the pace since any resume
    result = tp.evaluate(run.policy, folder, episodes=case.episodes, seed=_JUDGE_SEED)
    logged = np.array([row.get(case.score or "return", np.nan) for row in run.history], float)
    return {
        "score": round(result.metrics.get(case.score, 0.0) if case.score else result.mean_return, 2),
        "cpu_minutes": round(spent / 60, 2),
        "curve": [round(float(np.nanmean(part)), 2) for part in np.array_split(logged, _POINTS)],
    }


if __name__ == "__main__":
    name, seed, folder = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
    found = train(next(case for case in CASES if case.name == name), seed, folder)
    (folder / "result.json").write_text(json.dumps(found))
