"""The commands that take a trained policy: `eval`, `watch`, `export` and `analyze`."""

import argparse
import json
import sys
from contextlib import closing, redirect_stdout
from pathlib import Path
from statistics import pstdev
from typing import Any

from tropism.cli import flags
from tropism.errors import UsageError
from tropism.muscles.tasks.verdict import errors_in, verdict
from tropism.runs.console import Forgiving
from tropism.storage import destination


def _add_policy(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, metavar="DIR", help="a run's folder, or a policy file such as a snapshot")
    parser.add_argument("--best", action="store_true", help="take the best evaluated policy, not the latest")
    parser.add_argument("--agent", metavar="NAME", help="in a game, take this agent's policy")


def _open_policies(args: argparse.Namespace) -> list[Any]:
    from tropism.runs import named_modules, saved

    return named_modules.open_policies(saved.policy_file(args.path, args.best))


def _open_policy(args: argparse.Namespace, policies: list[Any] | None = None) -> Any:
    from tropism.policy.files import policy_for

    return policy_for(args.agent, policies or _open_policies(args))


def _add_greedy(parser: argparse.ArgumentParser) -> None:
    meaning = "or sample actions (greedy, unless curiosity alone trained the policy, or it must mix its play)"
    parser.add_argument("--greedy", action=argparse.BooleanOptionalAction, help=meaning)


def eval_arguments(parser: argparse.ArgumentParser) -> None:
    _add_policy(parser)
    parser.add_argument("--episodes", type=flags.count, default=100, metavar="N", help="episodes to play (100)")
    parser.add_argument("--seed", type=flags.natural, default=0, metavar="S", help="chooses the episodes (0)")
    _add_greedy(parser)
    parser.add_argument("--opponents", action="append", metavar="WHO", help="random or a run's folder, or AGENT=WHO")
    parser.add_argument("--json", action="store_true", help="print mean_return, returns, lengths and metrics as JSON")


def run_eval(args: argparse.Namespace) -> None:
    from tropism.runs import api

    with redirect_stdout(sys.stderr):  # an environment's own printing must not spoil the JSON
        policies = _open_policies(args)
        own = {
            agent: each for each in policies for agent in each.notes.get("agents", ()) if args.agent in (None, agent)
        }
        played = own or _open_policy(args, policies)
        opponents = args.opponents and flags.text_or_dict(args.opponents)
        result = api.evaluate(played, args.path, args.episodes, args.seed, greedy=args.greedy, opponents=opponents)
    returns, lengths = [float(value) for value in result.returns], [int(value) for value in result.lengths]
    if args.json:
        metrics = {name: float(value) for name, value in result.metrics.items()}
        scores = {"mean_return": result.mean_return, "returns": returns, "lengths": lengths, "metrics": metrics}
        print(json.dumps(scores), flush=True)
        return
    print(
        f"Mean return {result.mean_return:.6g} over {len(returns)} episodes (standard deviation {pstdev(returns):.3g}, "
        f"from {min(returns):.6g} to {max(returns):.6g}; mean length {sum(lengths) / len(lengths):.6g}).",
        flush=True,
    )
    if own and "wins" in result.metrics:
        rivals = opponents or policies[0].notes["task"].get("opponents") or "random"
        Forgiving(sys.stdout).write(f"Its opponents: {rivals}. Wins, draws and losses are shares of the episodes.\n")
    for name, value in result.metrics.items():
        Forgiving(sys.stdout).write(f"{name}: {value:.6g}\n")
    if errors := errors_in(result.metrics):
        Forgiving(sys.stdout).write(f"{verdict(*errors)}\n")


def watch_arguments(parser: argparse.ArgumentParser) -> None:
    _add_policy(parser)
    parser.add_argument("--video", type=Path, metavar="FILE", help="write an .mp4 or a .gif, which needs no screen")
    parser.add_argument("--episodes", type=flags.count, default=1, metavar="N", help="episodes to play (1)")
    parser.add_argument("--seed", type=flags.natural, default=0, metavar="S", help="chooses the episodes (0)")
    _add_greedy(parser)


def run_watch(args: argparse.Namespace) -> None:
    from tropism.policy import check_fit
    from tropism.runs import saved, watch
    from tropism.runs.games import among_its_own
    from tropism.threads import limited

    policies = _open_policies(args)
    policy = policies[0] if args.agent is None else _open_policy(args, policies)
    task = among_its_own(saved.open_task(args.path), policy, policies, args.greedy)
    check_fit(policy, task)
    with limited(1):
        if args.video:
            count = watch.record(policy, task, args.video, args.episodes, args.seed, greedy=args.greedy)
            print(f"Wrote {count} frames to {args.video}.")
        else:
            watch.check_screen(task)
            watch.show(policy, task, args.episodes, args.seed, greedy=args.greedy)


def export_arguments(parser: argparse.ArgumentParser) -> None:
    _add_policy(parser)
    parser.add_argument("--onnx", type=Path, metavar="FILE", help="an ONNX file to write, ending in .onnx")
    parser.add_argument("--c", type=Path, metavar="FILE", help="a C99 header to write, ending in .h")


def run_export(args: argparse.Namespace) -> None:
    if not args.onnx and not args.c:
        raise UsageError("Say what to write: --onnx policy.onnx, --c policy.h, or both.")

    from tropism.experiments.c_header import write_header
    from tropism.experiments.onnx_model import write_onnx

    policy = _open_policy(args)
    header, model = args.c and destination(args.c, ".h"), args.onnx and destination(args.onnx, ".onnx")
    if header:
        compiler = write_header(policy, header)
        print(f"Wrote {args.c}, " + (f"checked against the policy with {compiler}." if compiler else "unchecked."))
    if model:
        write_onnx(policy, model)
        print(f"Wrote {args.onnx}.")


def analyze_arguments(parser: argparse.ArgumentParser) -> None:
    _add_policy(parser)
    parser.add_argument("--out", type=Path, metavar="FILE.html", help="the page (DIR/analysis.html)")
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


def run_analyze(args: argparse.Namespace) -> None:
    options = _page_options(args)
    out = args.out and destination(args.out, ".html", ".htm")
    arrays = args.recording and destination(args.recording, ".npz")

    from tropism import analysis, threads
    from tropism.runs import api

    policy, run = _open_policy(args), args.path.expanduser()
    out = out or (run / "analysis.html" if run.is_dir() else run.with_suffix(".html"))
    with closing(api.make_env(run, agent=args.agent)) as env, threads.limited(1):
        recording = analysis.record(policy, env, args.episodes, seed=args.seed, max_steps=args.max_steps)
        analysis.write_page(policy, env, out, recording=recording, **options)
    print(f"Wrote {out}.")
    if arrays:
        recording.save(arrays)
        print(f"Wrote {arrays}.")
