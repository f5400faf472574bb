"""One seed of one task, on one thread, in a folder that a later call goes on from. It leaves `result.json` there."""

import json
import sys
import time
from pathlib import Path
from statistics import fmean

import gymnasium as gym

import tropism as tp
from benchmarks.auto.tasks import UNSEEN, ZOO

_JUDGE_SEED = 12345


def random_score(env: gym.Env, episodes: int) -> float:
    env.action_space.seed(_JUDGE_SEED)
    returns = [0.0] * episodes
    for episode in range(episodes):
        env.reset(seed=_JUDGE_SEED + episode)
        is_over = False
        while not is_over:
            _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
            returns[episode], is_over = returns[episode] + float(reward), terminated or truncated
    return fmean(returns)


def train(name: str, seed: int, folder: Path) -> dict:
    env, algo, *words = name.split()
    task, began = next(task for task in (*ZOO, *UNSEEN) if task.env == env), time.process_time()
    if (folder / "config.yaml").exists():
        run = tp.resume(folder)
    else:
        settings = dict(word.split("=") for word in words) | {"threads": 1, "workers": 1, "eval_every": 0}
        run = tp.train(algo, env, steps=task.steps, seed=seed, out=folder, **settings)
    minutes, episodes = (time.process_time() - began) / 60, 100 if task.seeds > 1 else 20
    return {
        "score": round(tp.evaluate(run.policy, folder, episodes=episodes, seed=_JUDGE_SEED).mean_return, 3),
        "random": round(random_score(tp.make_env(folder), episodes), 3),
        "chose": next((line[6:].partition(":")[0] for line in run.why if line.startswith("Chose ")), algo),
        "cpu_minutes": round(minutes, 2),
    }


if __name__ == "__main__":
    folder = Path(sys.argv[3])
    (folder / "result.json").write_text(json.dumps(train(sys.argv[1], int(sys.argv[2]), folder)))
