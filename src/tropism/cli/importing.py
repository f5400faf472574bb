"""`tropism import`."""

import argparse
import shlex
from pathlib import Path

from tropism.cli import flags
from tropism.errors import UsageError


def import_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL.zip", help="what Stable-Baselines3's `save` wrote")
    parser.add_argument("--env", required=True, metavar="ENV", help="a Gymnasium id, or module:Id")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new folder for the policy")
    parser.add_argument("--vec-normalize", type=Path, metavar="FILE", help="what `VecNormalize.save` wrote")
    parser.add_argument(
        "--no-vec-normalize",
        dest="vec_normalize",
        action="store_const",
        const=False,
        help="observations were not normalised, whatever the model suggests",
    )
    parser.epilog = (
        "It also takes --env-arg KEY=VALUE, --wrappers, --obs-keys, --max-episode-steps and the pixel settings, as "
        "train does. A frame stack is found from the shapes."
    )
    flags.accept_settings(parser)


def run_import(args: argparse.Namespace) -> None:
    from tropism.importing.sb3 import import_sb3

    if "model" in args.settings:
        raise UsageError("The model's file comes first, with no --model before it.")
    policy = import_sb3(args.model, args.env, out=args.out, vec_normalize=args.vec_normalize, **args.settings)
    depth, out = policy.notes["task"]["frame_stack"], shlex.quote(str(args.out))
    print(f"Wrote the policy to {out}" + (f", with a stack of {depth} frames." if depth > 1 else "."))
    print(f"  Score it:  tropism eval {out}")
    print(f"  Train on:  tropism train {policy.notes['algo']} {shlex.quote(args.env)} --init-from {out}")
    if args.settings.keys() & {"env_args", "max_episode_steps"}:
        print("             with the same --env-arg and --max-episode-steps")
