"""The commands that train one run: `train` and `resume`."""

import argparse
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from tropism.cli import flags
from tropism.errors import UsageError
from tropism.learners.registry import LEARNERS
from tropism.runs.layout import CHOOSING
from tropism.settings import MODULES

if TYPE_CHECKING:
    from tropism.runs.run import Run
_CHANGEABLE = {
    "checkpoint_every": "N",
    "device": "NAME",
    "threads": "N",
    "workers": "N",
    "worker_timeout": "SECONDS",
    "ray_address": "ADDRESS",
    "max_items": "N",
}


def train_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "tropism train [ALGO] ENV [--steps N | --minutes M] [--seed S] [--out DIR] [--SETTING VALUE ...]"
    parser.epilog = "Every setting is a flag. `tropism train ALGO --help` lists those of an algorithm."
    parser.add_argument(
        "algo", metavar="ALGO", help=f"auto (if left out), {', '.join(LEARNERS)}, or module:Class for your own"
    )
    parser.add_argument(
        "env", metavar="ENV", help="a Gymnasium id, or module:Id for one that a module registers; or a game's id"
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="the run's folder (default: a new one under runs/)")
    parser.add_argument("--config", type=Path, metavar="FILE.yaml", help="settings; flags win over them")
    parser.add_argument("--display", action="store_true", help="watch the policy in a window at each evaluation")
    parser.add_argument("--overwrite", action="store_true", help="replace a run that --out holds, unless it is live")
    flags.accept_settings(parser)
    parser.set_defaults(usual_algo="auto")


def run_train(args: argparse.Namespace) -> None:
    from tropism.runs.run import Run

    for name in args.settings.keys() & {*Run.__init__.__annotations__} - {*MODULES}:
        raise UsageError(f"--{name.replace('_', '-')} is not a setting. `tropism train --help` shows what it takes.")
    with nullcontext(args.out) if args.out else _fresh_folder(args.algo, args.env) as out:
        options = {"out": out, "config": args.config, "display": args.display, "progress": True}
        options["overwrite"] = args.overwrite
        try:
            run = Run(args.algo, args.env, **options, **args.settings)
        except KeyboardInterrupt:
            if (out / CHOOSING).is_dir() and not args.overwrite:
                print(f"Stopped while choosing. `tropism resume {shlex.quote(str(out))}` goes on from there.")
            raise
        _finish(run, out)


@contextmanager
def _fresh_folder(algo: str, env: str) -> Iterator[Path]:
    """A new folder under runs/, claimed at once so that commands started together each get their own."""
    learner, task = algo.rpartition(":")[2].lower(), env.rpartition(":")[2].rpartition("/")[2]
    name = re.sub(r"[^\w.-]+", "-", f"{learner}-{task}")[:100]
    for number in count(1):
        folder = Path("runs", f"{name}-{number}")
        try:
            folder.mkdir(parents=True)
            break
        except OSError as error:
            if not folder.exists():
                raise UsageError(f"Cannot make {folder}: {error.strerror}. Choose a folder with --out.") from error
    try:
        yield folder
    finally:
        with suppress(OSError):  # they go only if they are empty, as when the call was refused
            folder.rmdir()
            folder.parent.rmdir()


def resume_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="the run's folder")
    parser.add_argument("--steps", metavar="N", help="a later horizon, counted from the run's start")
    parser.add_argument("--minutes", metavar="M", default=argparse.SUPPRESS, help="train for this much longer")
    parser.add_argument("--display", action="store_true", help="watch the policy in a window at each evaluation")
    machine = parser.add_argument_group("settings that may change, as when a run moves to another machine")
    for name, metavar in _CHANGEABLE.items():
        machine.add_argument(f"--{name.replace('_', '-')}", metavar=metavar, default=argparse.SUPPRESS)


def run_resume(args: argparse.Namespace) -> None:
    from tropism.runs.run import Run

    changes = {name: value for name, value in vars(args).items() if name in (*_CHANGEABLE, "minutes")}
    run = Run.resume(args.folder, steps=args.steps, display=args.display, progress=True, **changes)
    if run.finished:
        print(f"This run finished at {run.steps:,} steps. To train on, give more --steps or --minutes.")
    else:
        _finish(run, args.folder)


def _finish(run: "Run", folder: Path) -> None:
    """Train to the end, then show the learning curve and the score."""
    from tropism.experience.evaluation import plays_greedily
    from tropism.muscles.tasks import verdict
    from tropism.runs.logs import read_metrics
    from tropism.runs.progress import curve

    began_in = run.out
    try:
        run.finish()
    except KeyboardInterrupt:
        if run.steps:
            typed = shlex.quote(str(folder if run.out == began_in else run.out))
            print(f"Stopped at {run.steps:,} steps. `tropism resume {typed}` goes on from the last checkpoint.")
        raise
    if run.out and run.out != began_in:  # it was renamed meanwhile
        folder = run.out
    rows = read_metrics(run.out or folder)
    if drawing := curve(rows, metric="eval_return" if run.settings.is_competitive else "return"):
        print(f"\n{drawing}\n")
    choosing = ", beside the time that choosing took" if run.why else ""
    print(f"Trained for {run.steps:,} steps in {run.train_seconds:.1f} s{choosing}.")
    if run.eval_return is not None:
        mark = run.settings.stop_at
        outcome = "" if mark is None else f", {'reaching' if run.eval_return >= mark else 'short of'} {mark:g}"
        played = "greedy" if plays_greedily(run._agent.policy) else "sampled"
        outcome = " against random play" * run.settings.is_competitive + outcome
        episodes = run._counters.eval_episodes
        print(f"Mean return {run.eval_return:.6g} over {episodes} {played} episode{'s' * (episodes != 1)}{outcome}.")
    if rows and (succeeded := rows[-1].get("eval_is_success")) is not None:
        print(f"{succeeded:.0%} of them succeeded.")
    if rows and (errors := verdict.errors_in(rows[-1], "eval_")):
        print(verdict.verdict(*errors))
    print(f"Saved in {folder}. Next: tropism eval {shlex.quote(str(folder))}, or watch, report or export.")
