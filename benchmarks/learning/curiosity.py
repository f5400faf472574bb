"""What curiosity learns: the maze table, and Mario 1-1 with and without the game's reward.

python benchmarks/learning/curiosity.py maze [--noise] [--seeds 5]
python benchmarks/learning/curiosity.py mario random|icm|reward --out DIR    # under Python 3.13; again to resume
python benchmarks/learning/curiosity.py plot DIR... --out FILE.svg
"""

import argparse
import json
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil

import tropism as tp
from tropism.envs.batch import EPISODE_METRICS
from tropism.runs.config import resolve

MAZE = "tropism/Maze-v0"
LEVEL = "SuperMarioBros-1-1-v0"
MARIO = {"icm": {"curiosity": "icm", "extrinsic_weight": 0, "max_episode_steps": 500}, "reward": {}}
WINDOW, MARK = 100, 700  # episodes, and their mean furthest x
EPISODES = "episodes.jsonl"


def maze(args):
    """Train with the defaults, and let the final greedy policy play 100 episodes of Gymnasium's own environment."""
    for method in args.methods:
        for seed in range(args.seeds):
            began, curiosity = time.process_time(), None if method == "none" else method
            settings = {"curiosity": curiosity, "env_args": {"noise": args.noise}, "threads": 1, "eval_every": 0}
            run = tp.Run("ppo", MAZE, steps=800_000, seed=seed, **settings)
            found = [report.steps for report in run if report.metrics["return"] >= 0.5]
            seconds = time.process_time() - began
            reached = sum(_reaches(run.policy, gym.make(MAZE, noise=args.noise), episode) for episode in range(100))
            half = f"{found[0]:,}" if found else "never"
            print(
                f"{method} seed {seed}: {reached}/100 greedy; half in training at {half}; {seconds:.0f} CPU s",
                flush=True,
            )


def _reaches(policy, env, seed):
    (obs, _), state, terminated, truncated = env.reset(seed=seed), None, False, False
    while not (terminated or truncated):
        action, state = policy.act(obs, state)
        obs, _, terminated, truncated, _ = env.step(action)
    return terminated


def mario(args):
    episodes = _random_player(args.out) if args.player == "random" else _train(**vars(args))
    print(_summary(episodes))


def _random_player(out):
    env = resolve("ppo", LEVEL, MARIO["icm"] | {"backend": "sync"})[1].make()
    env.action_space.seed(0)
    episodes, steps = [], 0
    for seed in range(WINDOW):
        env.reset(seed=seed)
        ended = False
        while not ended:
            _, _, terminated, truncated, info = env.step(env.action_space.sample())
            steps, ended = steps + 1, terminated or truncated
        episodes.append({"steps": steps, **info[EPISODE_METRICS]})
    out.mkdir(parents=True, exist_ok=True)
    _write(out, episodes)
    return episodes


def _train(player, out, workers, at_least, **_):
    """Train until the mark is met: a mean distance without the reward, and the flag with it."""
    if (out / EPISODES).exists():
        run = tp.Run.resume(out)
        episodes = [episode for episode in _read(out) if episode["steps"] <= run.steps]
    else:
        run, episodes = tp.Run("ppo", LEVEL, seed=0, out=out, workers=workers, threads=workers, **MARIO[player]), []
    step = run._agent.step

    def recording_step(*arguments):  # reports average over too few episodes, so take each from the learner
        iteration, seconds = step(*arguments)
        episodes.extend({"steps": run.steps + iteration.steps, **episode.metrics} for episode in iteration.episodes)
        return iteration, seconds

    run._agent.step = recording_step
    first, (began, _), peak = run.steps, _usage(), 0
    with run:
        for report in run:
            _write(out, episodes)
            seconds, memory = _usage()
            peak = max(peak, memory)
            speed = (report.steps - first) / (seconds - began)
            print(
                f"{report.steps:,} steps, {speed:.0f} a CPU second, {peak / 1e9:.2f} GB; {_summary(episodes)}",
                flush=True,
            )
            far = len(episodes) >= WINDOW and _distances(episodes)[-1] >= MARK
            met = far if player == "icm" else any(episode["flags"] for episode in episodes)
            if met and report.steps >= at_least:
                break
    return episodes


def _usage():
    """CPU seconds and resident bytes, workers included."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(sum(p.cpu_times()[:2]) for p in processes), sum(p.memory_info().rss for p in processes)


def _distances(episodes):
    """The mean furthest x of the last WINDOW episodes, after each episode."""
    furthest = [episode["furthest_x"] for episode in episodes]
    return [np.mean(furthest[max(0, n - WINDOW) : n]) for n in range(1, len(furthest) + 1)]


def _summary(episodes):
    if not episodes:
        return "no episodes"
    best, flags = max(episode["furthest_x"] for episode in episodes), sum(episode["flags"] for episode in episodes)
    return (
        f"{len(episodes)} episodes, mean furthest x {_distances(episodes)[-1]:.0f}, best {best:.0f}, {flags:.0f} flags"
    )


def _write(out, episodes):
    (out / EPISODES).write_text("".join(json.dumps(episode) + "\n" for episode in episodes))


def _read(out):
    return [json.loads(line) for line in (out / EPISODES).read_text().splitlines()]


def plot(args):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for folder in args.folders:
        episodes = _read(folder)
        if (folder / "config.yaml").exists():
            axes.plot([episode["steps"] / 1000 for episode in episodes], _distances(episodes), label=folder.name)
        else:
            axes.axhline(_distances(episodes)[-1], color="grey", linestyle="--", label=folder.name)
    axes.set(xlabel="thousand agent steps", ylabel=f"furthest x, mean of {WINDOW} episodes", xlim=0, ylim=0)
    axes.legend(frameon=False)
    figure.savefig(args.out)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    table, game, curves = (commands.add_parser(command.__name__) for command in (maze, mario, plot))
    table.set_defaults(command=maze)
    table.add_argument("--noise", action="store_true")
    table.add_argument("--seeds", type=int, default=5)
    table.add_argument("--methods", nargs="+", default=["e3b", "icm", "rnd", "none"])
    game.set_defaults(command=mario)
    game.add_argument("player", choices=["random", *MARIO])
    game.add_argument("--out", type=Path, required=True)
    game.add_argument("--workers", type=int, help="processes and threads; results depend on the threads")
    game.add_argument("--at-least", type=int, default=0, help="steps to train for even if the mark is met sooner")
    curves.set_defaults(command=plot)
    curves.add_argument("folders", type=Path, nargs="+")
    curves.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    args.command(args)


if __name__ == "__main__":
    main()
