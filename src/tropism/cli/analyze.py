"""`tropism analyze`."""

import argparse
from contextlib import closing
from pathlib import Path
from typing import Any

from tropism.cli import flags
from tropism.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, metavar="DIR", help="a run's folder, or a policy file")
    parser.add_argument("--out", type=Path, metavar="FILE.html", help="the page (DIR/analysis.html)")
    parser.add_argument("--best", action="store_true", help="take the best evaluated policy, not the latest")
    parser.add_argument("--episodes", type=flags.count, metavar="N", help="in each condition (1; with none, 8 in all)")
    parser.add_argument("--seed", type=flags.natural, default=0, metavar="S", help="chooses the episodes (0)")
    parser.add_argument("--max-steps", type=flags.count, default=1000, metavar="N", help="cut episodes here (1000)")
    parser.add_argument("--rates", nargs="+", metavar="FILE", help="recorded firing rates to compare the units with")
    parser.add_argument("--emg", nargs="+", metavar="FILE", help="recorded EMG envelopes to compare the muscles with")
    parser.add_argument("--rate", type=float, nargs="+", metavar="HZ", help="their sampling rate, if they do not say")
    pairs: dict[str, Any] = {"nargs": "+", "action": "extend", "type": _pair, "metavar": "KEY=VALUE"}
    parser.add_argument("--reading", **pairs, help="how their files are laid out")
    parser.add_argument("--emg-reading", **pairs, help="for the EMG, in place of --rate and --reading")
    parser.add_argument(
        "--window", type=float, nargs="+", metavar="SECONDS", help="START [STOP] of what is analysed (after the start)"
    )
    parser.add_argument("--align", choices=("time", "phase"), help="plot activity by this (phase, if there is one)")
    parser.add_argument("--recording", type=Path, metavar="FILE.npz", help="also save the recorded arrays")


def _pair(text: str) -> tuple[str, Any]:
    if "=" not in text[1:]:
        raise argparse.ArgumentTypeError(f"it takes key=value, not {text!r}")
    return flags.env_arg(text)


def _page_options(args: argparse.Namespace) -> dict[str, Any]:
    if args.emg_reading and not args.emg:
        raise UsageError("--emg-reading describes the files given as --emg, and there are none.")
    if (args.rate or args.reading) and not args.rates and (args.emg_reading or not args.emg):
        raise UsageError("--rate and --reading describe the files given as --rates, and there are none.")
    if args.window and len(args.window) > 2:
        raise UsageError(f"--window takes a start and perhaps a stop, not {len(args.window)} numbers.")
    options = {name: getattr(args, name) for name in ("rates", "rate", "emg", "align")}
    options |= {name: dict(pairs) for name in ("reading", "emg_reading") if (pairs := getattr(args, name))}
    return options | {"window": args.window and (*args.window, None)[:2]}


def main(args: argparse.Namespace) -> None:
    options = _page_options(args)
    for file, suffixes in ((args.out, (".html", ".htm")), (args.recording, (".npz",))):
        if file and (file.suffix.lower() not in suffixes or not file.parent.is_dir()):
            raise UsageError(f"Cannot write {file}: give a name that ends in {suffixes[0]}, in a folder that exists.")

    from tropism import analysis, threads
    from tropism.runs import api

    policy, run = api.load(args.path, best=args.best), args.path.expanduser()
    out = args.out or (run / "analysis.html" if run.is_dir() else run.with_suffix(".html"))
    with closing(api.make_env(run)) as env, threads.limited(1):
        recording = analysis.record(policy, env, args.episodes, seed=args.seed, max_steps=args.max_steps)
        analysis.write_page(policy, env, out, recording=recording, **options)
    print(f"Wrote {out}.")
    if args.recording:
        recording.save(args.recording)
        print(f"Wrote {args.recording}.")
