"""What recurrent SAC learns with muscles, on its presets and one thread. The final greedy policy is judged.

python benchmarks/learning/muscles.py reach|track|elbow [--seeds 3] [--core rnn] [--out DIR]
python benchmarks/learning/muscles.py myosuite      # the elbow in MyoSuite itself: pip install myosuite
"""

import argparse
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

import tropism as tp

ELBOW = "myoElbowPose1D6MRandom-v0"
EPISODES = 100


def reach(policy):
    recording, errors, still = _errors(policy, "tropism/Reach-v0")
    ends = errors[:, -1]
    return (
        f"final error {ends.mean():.2f} cm, worst of {len(ends)} episodes to {len(set(recording.conditions))} targets "
        f"{ends.max():.2f} cm; holding still {still[:, -1].mean():.1f} cm"
    )


def track(policy):
    recording, errors, still = _errors(policy, "tropism/Track-v0")
    conditions = np.array(recording.conditions)
    groups = {"trained": ~np.isin(conditions, recording.held_out)}
    groups |= {f"held-out {name}": conditions == name for name in recording.held_out}
    return "; ".join(
        f"{name} {errors[rows].mean():.2f} cm (holding still {still[rows].mean():.1f})" for name, rows in groups.items()
    )


def _errors(policy, env_id):
    """At least 100 episodes, shared evenly among the conditions. Holding still keeps the hand where it started."""
    env = gym.make(env_id)
    recording = tp.analysis.record(policy, env, -(-EPISODES // len(env.unwrapped.conditions)))
    starts = [
        env.reset(seed=int(seed), options={"condition": name})[1]["position"]
        for seed, name in zip(recording.seeds, recording.conditions)
    ]
    still = np.linalg.norm(recording["target"] - np.array(starts)[:, None], axis=-1).mean(axis=-1)
    return recording, 100 * recording["error"], 100 * still


def elbow(policy, env):
    """Solved is the task's own flag on an episode's last step."""
    solved, openings = 0, set()
    for episode in range(EPISODES):
        (obs, info), state, over = env.reset(seed=None if episode else 0), None, False
        openings.add(obs.tobytes())
        while not over:
            action, state = policy.act(obs, state)
            obs, _, terminated, truncated, info = env.step(action)
            over = terminated or truncated
        solved += bool(info["solved"])
    return f"{solved}/{EPISODES} episodes end solved; {len(openings)} different starts and targets"


TASKS = {
    "reach": ("tropism/Reach-v0", {}, lambda run: reach(run.policy)),
    "track": ("tropism/Track-v0", {}, lambda run: track(run.policy)),
    "elbow": (ELBOW, {"backend": "envpool", "workers": 1}, lambda run: elbow(run.policy, tp.make_env(run.out))),
    "myosuite": (f"myosuite:{ELBOW}", {}, lambda run: elbow(run.policy, gym.make(f"myosuite:{ELBOW}"))),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--core", default="rnn")
    parser.add_argument("--out", type=Path, default=Path("runs/muscles"))
    args = parser.parse_args()
    env, settings, judge = TASKS[args.task]
    for seed in range(args.seeds):
        out, began = args.out / f"{args.task}-{args.core}-{seed}", time.process_time()
        run = tp.train("sac", env, core=args.core, seed=seed, out=out, threads=1, eval_every=0, **settings)
        seconds = time.process_time() - began
        print(f"{args.task} seed {seed}, {run.steps:,} steps, {seconds:.0f} CPU s: {judge(run)}", flush=True)


if __name__ == "__main__":
    main()
