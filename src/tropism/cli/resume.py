"""`tropism resume`."""

import argparse
from pathlib import Path

from tropism.cli.train import finish

_MACHINE = {
    "checkpoint_every": "N",
    "device": "NAME",
    "threads": "N",
    "workers": "N",
    "worker_timeout": "SECONDS",
    "ray_address": "ADDRESS",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="the run's folder")
    parser.add_argument("--steps", metavar="N", help="a later horizon, counted from the run's start")
    parser.add_argument("--display", action="store_true", help="watch the policy in a window at each evaluation")
    machine = parser.add_argument_group("settings that may change, as when a run moves to another machine")
    for name, metavar in _MACHINE.items():
        machine.add_argument(f"--{name.replace('_', '-')}", metavar=metavar, default=argparse.SUPPRESS)


def main(args: argparse.Namespace) -> None:
    from tropism.runs.run import Run

    changes = {name: value for name, value in vars(args).items() if name in _MACHINE}
    run = Run.resume(args.folder, steps=args.steps, display=args.display, progress=True, **changes)
    if run.finished:
        print(f"This run finished at {run.steps:,} steps. To train on, give a later horizon with --steps.")
    else:
        finish(run, args.folder)
