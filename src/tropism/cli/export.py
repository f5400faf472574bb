"""`tropism export`."""

import argparse
from pathlib import Path

from tropism.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, metavar="DIR", help="a run's folder, or a policy file")
    parser.add_argument("--onnx", type=Path, metavar="FILE", help="an ONNX file to write, ending in .onnx")
    parser.add_argument("--best", action="store_true", help="take the best evaluated policy, not the latest")
    parser.add_argument("--c", type=Path, metavar="FILE", help="a C99 header to write, ending in .h")


def main(args: argparse.Namespace) -> None:
    if not args.onnx and not args.c:
        raise UsageError("Say what to write: --onnx policy.onnx, --c policy.h, or both.")

    from tropism.experiments.c_header import write_header
    from tropism.experiments.export import destination
    from tropism.experiments.onnx_model import write_onnx
    from tropism.runs import api

    policy = api.load(args.path, best=args.best)
    header, model = args.c and destination(args.c, ".h"), args.onnx and destination(args.onnx, ".onnx")
    if header:
        compiler = write_header(policy, header)
        print(f"Wrote {args.c}, " + (f"checked against the policy with {compiler}." if compiler else "unchecked."))
    if model:
        write_onnx(policy, model)
        print(f"Wrote {args.onnx}.")
