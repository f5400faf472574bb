"""`tropism tune`."""

import argparse
import shlex
from pathlib import Path

from tropism.cli import compare, flags
from tropism.learners.registry import LEARNERS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "tropism tune ALGO ENV [--trials N] [--out DIR] [--space FILE.yaml] [--SETTING VALUE ...]"
    parser.add_argument("algo", metavar="ALGO", help=f"{', '.join(LEARNERS)}, or module:Class for your own")
    parser.add_argument("env", metavar="ENV", help="a Gymnasium id, or module:Id for one that a module registers")
    parser.add_argument("--trials", type=flags.count, default=30, metavar="N", help="in all, earlier ones too (30)")
    parser.add_argument("--space", type=Path, metavar="FILE.yaml", help="what to search, in place of the usual")
    compare.add_shared_arguments(parser, seeds="fresh seeds to check the winner on")


def main(args: argparse.Namespace) -> None:
    from tropism.experiments.tune import WINNER, describe, tune

    out = compare.folder(args, f"tune-{args.algo.rpartition(':')[2].lower()}")
    options = compare.shared_options(args) | {"trials": args.trials, "space": args.space and args.space.expanduser()}
    with compare.resumable():
        tuning = tune(args.algo, args.env, out, args.settings, **options)
    compare.show(tuning.recheck)
    print(f"{tuning.winner} has {describe(tuning.params)}.")
    print(f"To use it: {shlex.join(['tropism', 'train', args.algo, args.env, '--config', str(out / WINNER)])}")
    compare.conclude(tuning.recheck, out)
