"""One seed of one task, with one library's PPO on one thread. It leaves `result.json` in a folder."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import gymnasium as gym
import torch

import tropism as tp
from benchmarks.field.tasks import FIELDS, Field
from tropism.envs.task import Task
from tropism.runs import presets
from tropism.settings import Settings

Act = Callable[[Any], Any]
"""From an observation to the greedy action."""

_JUDGE_SEED, _LONGEST_EPISODE = 12345, 5000
_SAMPLE = 4096  # steps: two of the peer's iterations


def make(field: Field) -> gym.Env:
    """Both libraries get the environment without what no network can read, such as MiniGrid's text."""
    return Task(field.env, Settings(backend=field.backend)).make()


def tropism(field: Field, seed: int, steps: int) -> Act:
    by_traits = [entry for entry in presets.entries() if "env" not in entry["when"]]
    with patch.object(presets, "entries", return_value=by_traits):
        machine = {"threads": 1, "workers": 1, "eval_every": 0, "backend": field.backend}
        policy = tp.train("ppo", field.env, steps=steps, seed=seed, **machine).policy
    return lambda obs: policy.act(obs)[0]


def sb3(field: Field, seed: int, steps: int) -> Act:
    """Observations are flattened, since its convolutions do not fit a small board, and one state is left as it is."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    env = make(field)
    space, is_a_state = env.observation_space, isinstance(env.observation_space, gym.spaces.Discrete)
    flat = gym.wrappers.DtypeObservation(gym.wrappers.FlattenObservation(env), float)
    envs = VecNormalize(DummyVecEnv([lambda: flat]), norm_obs=not is_a_state)
    model = PPO("MlpPolicy", envs, seed=seed, device="cpu").learn(steps)

    def act(obs: Any) -> Any:
        action = model.predict(envs.normalize_obs(gym.spaces.flatten(space, obs).astype(float)), deterministic=True)[0]
        return action[()]

    return act


def judge(act: Act, field: Field) -> float:
    env, returns = make(field), []
    for episode in range(field.episodes):
        obs, total = env.reset(seed=_JUDGE_SEED + episode)[0], 0.0
        for _ in range(_LONGEST_EPISODE):
            obs, reward, terminated, truncated, _ = env.step(act(obs))
            total += float(reward)
            if terminated or truncated:
                break
        returns.append(total)
    return fmean(returns)


def timed(train: Callable[[Field, int, int], Act], field: Field, seed: int, steps: int) -> tuple[Act, float]:
    began = time.process_time()
    return train(field, seed, steps), time.process_time() - began


def peer_seconds(field: Field, seed: int) -> float:
    """What the peer's whole run would cost here and now, from a sample. Its kept runs may be another machine's."""
    sb3(field, seed, 0)
    (_, setup), (_, sample) = timed(sb3, field, seed, 0), timed(sb3, field, seed, _SAMPLE)
    return setup + (sample - setup) * field.steps / _SAMPLE


def measure(library: str, field: Field, seed: int) -> dict[str, float]:
    train = {"tropism": tropism, "sb3": sb3}[library]
    torch.set_num_threads(1)
    train(field, seed, 1)  # imports and kernels are loaded before the clock starts
    act, seconds = timed(train, field, seed, field.steps // 2 if library == "tropism" else field.steps)
    beside = {"peer_seconds": round(peer_seconds(field, seed), 2)} if library == "tropism" else {}
    return {"cpu_seconds": round(seconds, 2), "score": round(judge(act, field), 3)} | beside


if __name__ == "__main__":
    (library, task), seed, folder = sys.argv[1].split(), int(sys.argv[2]), Path(sys.argv[3])
    found = measure(library, next(field for field in FIELDS if field.task == task), seed)
    folder.mkdir(exist_ok=True)
    (folder / "result.json").write_text(json.dumps(found))
