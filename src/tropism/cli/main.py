"""The entry point. Each command is a function that declares its arguments, and one that runs it.

A command that calls `flags.accept_settings` also takes `--SETTING VALUE`, as `args.settings`. Whatever needs PyTorch is
imported only as a command runs, so that `--help` is quick.
"""

import argparse
import os
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from tropism.cli import check, compare, flags, importing, policy, train
from tropism.errors import TropismError, UsageError, suggest
from tropism.runs.console import Forgiving
from tropism.runs.layout import BEST, CHECKPOINT, METRICS, POLICY
from tropism.version import __version__


class Command(NamedTuple):
    summary: str
    add_arguments: Callable[[argparse.ArgumentParser], None]
    run: Callable[[argparse.Namespace], int | None]


COMMANDS = {
    "train": Command("train a policy", train.train_arguments, train.run_train),
    "resume": Command("go on with a run from its last checkpoint", train.resume_arguments, train.run_resume),
    "eval": Command("score a trained policy", policy.eval_arguments, policy.run_eval),
    "watch": Command("see a policy act, in a window or as a video", policy.watch_arguments, policy.run_watch),
    "check": Command(
        "find what is wrong with an environment before training on it", check.check_arguments, check.run_check
    ),
    "report": Command("put runs' curves and settings on one HTML page", compare.report_arguments, compare.run_report),
    "export": Command("write a policy as ONNX or as a C header", policy.export_arguments, policy.run_export),
    "analyze": Command("open a policy up to show how it works", policy.analyze_arguments, policy.run_analyze),
    "import": Command("carry a Stable-Baselines3 model over", importing.import_arguments, importing.run_import),
    "compare": Command("train several algorithms over several seeds", compare.compare_arguments, compare.run_compare),
    "tune": Command("search for good settings", compare.tune_arguments, compare.run_tune),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and give the exit status: 0 done, 1 failed, 2 a wrong call, 130 interrupted."""
    words = list(sys.argv[1:] if argv is None else argv)
    out: Any = Forgiving(sys.stdout)
    errors: Any = Forgiving(sys.stderr)
    if words[:1] == ["eval"]:  # what it prints is its result, so a failure to print is a failure
        out = sys.stdout
    with redirect_stdout(out), redirect_stderr(errors):
        status = _status(words)
        Forgiving(out).flush()
    return status


def _status(words: list[str]) -> int:
    debug = "--debug" in words
    try:
        with _import_path(words), warnings.catch_warnings():
            if not debug:
                warn_once = cache(lambda text: print(f"warning: {text}", file=sys.stderr))
                warnings.showwarning = lambda message, *_, **__: warn_once(str(message))
            return _dispatch([word for word in words if word != "--debug"]) or 0
    except SystemExit as stop:  # argparse has printed the help, or what was wrong
        if isinstance(stop.code, int | None):
            return stop.code or 0
        raise
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as in `tropism eval ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        print(traceback.format_exc() if debug else _explain(error), file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1


def _dispatch(words: list[str]) -> int | None:
    if not words or words[0].startswith("-"):
        parser = argparse.ArgumentParser(
            "tropism",
            usage="tropism COMMAND ...",
            description="Reinforcement learning by gradient, evolution or curiosity.",
            epilog="commands:\n" + "".join(f"  {name:9}{command.summary}\n" for name, command in COMMANDS.items()),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        parser.add_argument("--version", action="version", version=f"tropism {__version__}")
        parser.add_argument("--debug", action="store_true", help="with any command: show full tracebacks")
        parser.parse_args(words)
        parser.print_help()
        return 2
    name, *rest = words
    if name not in COMMANDS:
        raise UsageError(f"There is no command {name!r}: choose from {', '.join(COMMANDS)}.{suggest(name, COMMANDS)}")
    summary, add_arguments, run = COMMANDS[name]
    parser = flags.Parser(f"tropism {name}", description=f"{summary[0].upper()}{summary[1:]}.")
    add_arguments(parser)
    return run(flags.parse(parser, rest))


@contextmanager
def _import_path(words: list[str]) -> Iterator[None]:
    """Let `module:Id` find a module in the current folder, after all others, unless that folder holds a run."""
    here, before = Path.cwd().resolve(), list(sys.path)
    named = [Path(word).resolve() for word in words if os.path.exists(word)]  # noqa: PTH110 (never raises)
    unsafe = any((here / name).exists() for name in (POLICY, BEST, CHECKPOINT, METRICS)) or any(
        here.is_relative_to(path) or (path.suffix == ".safetensors" and path.parent == here) for path in named
    )
    sys.path[:] = [entry for entry in before if Path(entry).resolve() != here] if unsafe else [*before, str(here)]
    try:
        yield
    finally:
        sys.path[:] = before


def _explain(error: Exception) -> str:
    """The message, after the part of the traceback that runs through the user's own code, if any does."""
    message = f"error: {error}"
    if not isinstance(error, TropismError):
        message = f"error: {type(error).__name__}: {error}\nRun it again with --debug for the full traceback."
    cause: BaseException = error
    while cause.__cause__:
        cause = cause.__cause__
    ours = (str(Path(__file__).parents[1]), "<frozen", "<string>")
    libraries = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    frames = [frame for frame in traceback.extract_tb(cause.__traceback__) if not frame.filename.startswith(ours)]
    # An installed environment is the user's too. It is known by the methods that Gymnasium asks of it.
    if all(frame.filename.startswith(libraries) and frame.name not in ("step", "reset") for frame in frames):
        return message
    return "".join(["Traceback (most recent call last):\n", *traceback.format_list(frames), message])
