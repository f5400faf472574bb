"""What recurrent SAC learns with muscles, on its defaults and one thread. The final greedy policy is judged.

python benchmarks/learning/muscles.py reach|track|elbow [--seeds 0 1 2] [--core rnn] [--out DIR]
python benchmarks/learning/muscles.py arm|hand      # MyoSuite's models: pip install --no-deps myo-sim==0.2.4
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
SPEEDS, HELD_OUT = (0.5, 0.6, 0.7, 0.8, 0.9, 1.0), ("0.6", "0.9")  # turns a second
CIRCLES = {  # model, marker, the radius in mm, the two axes that it turns in, and where it is put
    "arm": ("myoarm_r", "S_grasp_r", 50, "xy", {"offset": [-0.17, -0.3, 1.2]}),
    "hand": ("myohand_r", "IFtip_r", 20, "xz", {"anchor": "centre", "offset": [0, 0.02, 0]}),
}


def circling(name, folder):
    """A task's arguments, with one turn at each speed in a file as a motion-capture system might write it."""
    import myo_sim

    model, marker, radius, axes, place = CIRCLES[name]
    lines = ["Speed,Time (ms),X (mm),Y (mm),Z (mm)"]
    for speed in SPEEDS:
        for phase in np.linspace(0, 1, 101):
            point = dict(zip(axes, radius * np.array([np.cos(2 * np.pi * phase), np.sin(2 * np.pi * phase)])))
            lines.append(f"{speed:g},{1000 * phase / speed:.2f}," + ",".join(f"{point.get(x, 0):.2f}" for x in "xyz"))
    (file := folder / f"{name}.csv").write_text("\n".join(lines))
    movement = {"kinematics": str(file), "columns": {"condition": "Speed"}, "cycles": 3, "held_out": list(HELD_OUT)}
    return {"xml": myo_sim.load_spec(model), "markers": marker, **movement, **place}


def reach(run):
    recording = _record(run, EPISODES)
    ends = 1000 * recording["error"][:, -1]
    return f"final error {ends.mean():.2f} mm, worst {ends.max():.2f}; {_effort(recording)}"


def track(run, episodes=EPISODES):
    recording = _record(run, episodes)
    held_out = np.isin(recording.conditions, recording.held_out)
    errors, still = (1000 * np.nanmean(recording[name], axis=1) for name in ("error", "still_error"))
    return (
        f"mean error {errors[~held_out].mean():.2f} mm trained, {errors[held_out].mean():.2f} held out "
        f"(holding still {still[held_out].mean():.0f}); {_effort(recording)}"
    )


def _record(run, episodes):
    """At least so many episodes, shared evenly among the conditions."""
    env = tp.make_env(run.out)
    return tp.analysis.record(run.policy, env, -(-episodes // len(env.unwrapped.conditions)))


def _effort(recording):
    hidden = recording.hidden[~np.isnan(recording.hidden)]
    return f"activation {np.nanmean(recording['activation']):.3f}, pinned {np.mean(np.abs(hidden) > 0.95):.1%}"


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
    "reach": ("tropism/Reach-v1", {}, reach),
    "track": ("tropism/Track-v1", {}, track),
    **dict.fromkeys(CIRCLES, ("tropism/Track-v1", {}, lambda run: track(run, 30))),
    "elbow": (ELBOW, {"backend": "envpool"}, lambda run: elbow(run.policy, tp.make_env(run.out))),
    "myosuite": (f"myosuite:{ELBOW}", {}, lambda run: elbow(run.policy, gym.make(f"myosuite:{ELBOW}"))),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--core", default="rnn")
    parser.add_argument("--out", type=Path, default=Path("runs/muscles"))
    parser.add_argument("--all-cores", action="store_true", help="with default threads, workers and evaluations")
    args = parser.parse_args()
    env, settings, judge = TASKS[args.task]
    args.out.mkdir(parents=True, exist_ok=True)
    if args.task in CIRCLES:
        settings = {"env_args": circling(args.task, args.out)}
    settings |= {} if args.all_cores else {"threads": 1, "workers": 1, "eval_every": 0}
    clock, unit = (time.monotonic, "s") if args.all_cores else (time.process_time, "CPU s")
    for seed in args.seeds:
        out, began = args.out / f"{args.task}-{args.core}-{seed}", clock()
        run = tp.train("sac", env, core=args.core, seed=seed, out=out, **settings)
        seconds = clock() - began
        print(f"{args.task} seed {seed}, {run.steps:,} steps, {seconds:.0f} {unit}: {judge(run)}", flush=True)


if __name__ == "__main__":
    main()
