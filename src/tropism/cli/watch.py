"""`tropism watch`."""

import argparse
from pathlib import Path

from tropism.cli import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, metavar="DIR", help="a run's folder, or a policy file such as a snapshot")
    parser.add_argument("--video", type=Path, metavar="FILE", help="write an .mp4 or a .gif, which needs no screen")
    parser.add_argument("--episodes", type=flags.count, default=1, metavar="N", help="episodes to play (1)")
    parser.add_argument("--seed", type=flags.natural, default=0, metavar="S", help="chooses the episodes (0)")
    parser.add_argument("--best", action="store_true", help="take the best evaluated policy, not the latest")
    flags.add_greedy(parser)


def main(args: argparse.Namespace) -> None:
    from tropism.policy import check_fit
    from tropism.runs import api, saved, watch
    from tropism.threads import limited

    policy, task = api.load(args.path, best=args.best), saved.open_task(args.path)
    check_fit(policy, task)
    with limited(1):
        if args.video:
            count = watch.record(policy, task, args.video, args.episodes, args.seed, greedy=args.greedy)
            print(f"Wrote {count} frames to {args.video}.")
        else:
            watch.check_screen(task)
            watch.show(policy, task, args.episodes, args.seed, greedy=args.greedy)
