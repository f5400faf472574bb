"""Trains one case to its horizon, in a folder that a later call goes on from, and keeps every episode's outcome."""

import json
from pathlib import Path
from typing import Any

import tropism as tp
from benchmarks.games.cases import Case

_EPISODES = "episodes.jsonl"


def episodes(folder: Path) -> list[dict[str, float]]:
    """Each training episode's `return` and metrics, with the `steps` that the run had taken by then."""
    return [json.loads(line) for line in (folder / _EPISODES).read_text().splitlines()]


def train(case: Case, folder: Path, **machine: Any) -> tp.Run:
    if (folder / _EPISODES).exists():
        run = tp.Run.resume(folder, **machine)
        earlier = [episode for episode in episodes(folder) if episode["steps"] <= run.steps]
    else:
        run, earlier = tp.Run("ppo", case.env, seed=0, out=folder, eval_every=0, **machine, **case.settings), []
    step = run._agent.step
    with run, (folder / _EPISODES).open("w", buffering=1) as file:
        file.writelines(json.dumps(episode) + "\n" for episode in earlier)

        def recording_step(*arguments: Any) -> Any:  # a report has only the means of the latest episodes
            iteration, seconds = step(*arguments)
            for total, _, metrics in iteration.episodes:
                print(json.dumps({"steps": run.steps + iteration.steps, "return": total, **metrics}), file=file)
            return iteration, seconds

        run._agent.step = recording_step
        return run.finish()
