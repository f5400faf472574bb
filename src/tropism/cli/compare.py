"""`tropism compare`."""

import argparse
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tropism.cli import flags
from tropism.errors import RunError

if TYPE_CHECKING:
    from tropism.experiments.compare import Contest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "tropism compare ENV --algos ALGO [ALGO ...] [--seeds N] [--out DIR] [--SETTING VALUE ...]"
    parser.add_argument("env", metavar="ENV", help="a Gymnasium id, or module:Id for one that a module registers")
    parser.add_argument("--algos", nargs="+", required=True, metavar="ALGO", help="or YAML files that each name one")
    add_shared_arguments(parser, seeds="runs of each algorithm")


def add_shared_arguments(parser: argparse.ArgumentParser, seeds: str) -> None:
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


def main(args: argparse.Namespace) -> None:
    from tropism.experiments.compare import compare

    out = folder(args, "compare")
    with resumable():
        comparison = compare(args.env, args.algos, out, args.settings, **shared_options(args))
    show(comparison)
    conclude(comparison, out)


def shared_options(args: argparse.Namespace) -> dict[str, Any]:
    chosen = {name: getattr(args, name) for name in ("seeds", "episodes", "config", "clips")}
    return chosen | {"say": partial(print, flush=True)}


def folder(args: argparse.Namespace, kind: str) -> Path:
    """The default is the same each time, so that the same command goes on where it stopped."""
    name = re.sub(r"[^\w.-]+", "-", f"{kind}-{args.env.rpartition(':')[2]}")
    return (args.out or Path("runs", name)).expanduser()


@contextmanager
def resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        print("The same command goes on from here.")
        raise


def show(comparison: "Contest") -> None:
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


def conclude(comparison: "Contest", out: Path) -> None:
    from tropism.experiments.compare import PAGE

    if comparison.groups:
        print(f"Wrote {out / PAGE}, and CSV files beside it.")
    if failed := [f"{name} seed {seed}" for name, seed in comparison.failures]:
        raise RunError(f"These runs failed, and are left out: {', '.join(failed)}. The same command tries them again.")
