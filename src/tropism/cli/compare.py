"""The commands that deal with many runs: `compare`, `tune` and `report`."""

import argparse
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tropism.cli import flags
from tropism.errors import RunError
from tropism.learners.registry import LEARNERS
from tropism.storage import destination

if TYPE_CHECKING:
    from tropism.experiments.compare import Comparison


def compare_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "tropism compare ENV --algos ALGO [ALGO ...] [--seeds N] [--out DIR] [--SETTING VALUE ...]"
    parser.add_argument("env", metavar="ENV", help="a Gymnasium id, or module:Id for one that a module registers")
    parser.add_argument("--algos", nargs="+", required=True, metavar="ALGO", help="or YAML files that each name one")
    _add_shared_arguments(parser, seeds="runs of each algorithm")


def _add_shared_arguments(parser: argparse.ArgumentParser, seeds: str) -> None:
    parser.epilog = (
        "Any setting is a flag. --workers is the number of runs at once, and --backend ray spreads them over a "
        "cluster. The same command again goes on from what the folder holds."
    )
    parser.add_argument("--seeds", type=flags.count, default=5, metavar="N", help=f"{seeds} (5)")
    parser.add_argument("--episodes", type=flags.count, default=100, metavar="N", help="to score each run on (100)")
    parser.add_argument("--out", type=Path, metavar="DIR", help="the experiment's folder (default: one under runs/)")
    parser.add_argument("--config", type=Path, metavar="FILE.yaml", help="settings; flags win over them")
    parser.add_argument("--no-clips", dest="clips", action="store_false", help="leave the clips off the page")
    flags.accept_settings(parser)


def run_compare(args: argparse.Namespace) -> None:
    from tropism.experiments.compare import compare

    out = _folder(args, "compare")
    with _resumable():
        comparison = compare(args.env, args.algos, out, args.settings, **_shared_options(args))
    show(comparison)
    _conclude(comparison, out)


def tune_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "tropism tune ALGO ENV [--trials N] [--out DIR] [--space FILE.yaml] [--SETTING VALUE ...]"
    parser.add_argument("algo", metavar="ALGO", help=f"{', '.join(LEARNERS)}, or module:Class for your own")
    parser.add_argument("env", metavar="ENV", help="a Gymnasium id, or module:Id for one that a module registers")
    parser.add_argument("--trials", type=flags.count, default=30, metavar="N", help="in all, earlier ones too (30)")
    parser.add_argument("--space", type=Path, metavar="FILE.yaml", help="what to search, in place of the usual")
    _add_shared_arguments(parser, seeds="fresh seeds to check the winner on")


def run_tune(args: argparse.Namespace) -> None:
    from tropism.experiments.tune import WINNER, describe, tune

    out = _folder(args, f"tune-{args.algo.rpartition(':')[2].lower()}")
    options = _shared_options(args) | {"trials": args.trials, "space": args.space and args.space.expanduser()}
    with _resumable():
        tuning = tune(args.algo, args.env, out, args.settings, **options)
    show(tuning.recheck)
    print(f"{tuning.winner} has {describe(tuning.params)}.")
    print(f"To use it: {shlex.join(['tropism', 'train', args.algo, args.env, '--config', str(out / WINNER)])}")
    _conclude(tuning.recheck, out)


def report_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", type=Path, nargs="+", metavar="DIR", help="a run's folder, or one with runs under it")
    parser.add_argument("--out", type=Path, metavar="FILE.html", help="the page (report.html, in DIR if there is one)")
    parser.add_argument("--no-clips", dest="clips", action="store_false", help="make no environment, and show no clip")


def run_report(args: argparse.Namespace) -> None:
    paths = [path.expanduser() for path in args.paths]
    folder = Path() if paths[1:] else paths[0]
    out = destination(args.out, ".html", ".htm") if args.out else folder / "report.html"

    from tropism.experiments.report import write_report
    from tropism.experiments.results import gather

    write_report(gather(paths), out, clips=args.clips)
    print(f"Wrote {out}.")


def _shared_options(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in ("seeds", "episodes", "config", "clips")}


def _folder(args: argparse.Namespace, kind: str) -> Path:
    """The default is the same each time, so that the same command goes on where it stopped."""
    name = re.sub(r"[^\w.-]+", "-", f"{kind}-{args.env.rpartition(':')[2]}")
    return (args.out or Path("runs", name)).expanduser()


@contextmanager
def _resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        print("The same command goes on from here.")
        raise


def show(comparison: "Comparison") -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    console = Console(markup=False, highlight=False, emoji=False)
    for header, rows, note in comparison.standings.tables():
        columns = [Column(name, justify="right" if name else "left", overflow="fold") for name in header]
        table = Table(*columns, box=box.SIMPLE_HEAD)
        for row in rows:
            table.add_row(*row)
        console.print(table, note)
    print()


def _conclude(comparison: "Comparison", out: Path) -> None:
    from tropism.experiments.compare import PAGE

    if comparison.groups:
        print(f"Wrote {out / PAGE}, and CSV files beside it.")
    if failed := [f"{name} seed {seed}" for name, seed in comparison.failures]:
        raise RunError(f"These runs failed, and are left out: {', '.join(failed)}. The same command tries them again.")
