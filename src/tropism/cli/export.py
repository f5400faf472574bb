"""`tropism export`."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, metavar="DIR", help="a run's folder, or a policy file")
    parser.add_argument("--onnx", type=Path, required=True, metavar="FILE", help="the file to write, ending in .onnx")
    parser.add_argument("--best", action="store_true", help="take the best evaluated policy, not the latest")


def main(args: argparse.Namespace) -> None:
    from tropism.experiments.export import export
    from tropism.runs import api

    export(api.load(args.path, best=args.best), args.onnx)
    print(f"Wrote {args.onnx}.")
