"""`tropism report`."""

import argparse
from pathlib import Path

from tropism.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", type=Path, nargs="+", metavar="DIR", help="a run's folder, or one with runs under it")
    parser.add_argument("--out", type=Path, metavar="FILE.html", help="the page (report.html, in DIR if there is one)")
    parser.add_argument("--no-clips", dest="clips", action="store_false", help="make no environment, and show no clip")


def main(args: argparse.Namespace) -> None:
    paths = [path.expanduser() for path in args.paths]
    out = (args.out or (Path() if paths[1:] else paths[0]) / "report.html").expanduser()
    if args.out and (out.suffix.lower() not in (".html", ".htm") or not out.parent.is_dir()):
        raise UsageError(f"Cannot write {out}: give a name that ends in .html, in a folder that exists.")

    from tropism.experiments.report import write_report
    from tropism.experiments.results import gather

    write_report(gather(paths), out, clips=args.clips)
    print(f"Wrote {out}.")
