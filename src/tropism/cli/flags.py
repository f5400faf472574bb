"""Settings as flags. They are only gathered into a dict here, and checked where keywords and files are."""

import argparse
import re
import shutil
import textwrap
from typing import Any, Literal, get_args, get_origin

from tropism.errors import UsageError
from tropism.learners import LEARNERS, find_learner


def accept_settings(parser: argparse.ArgumentParser) -> None:
    """Let a command take `--SETTING VALUE` for anything that is not one of its own options."""
    parser.set_defaults(settings={})


def parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    if parser.get_default("settings") != {}:
        return parser.parse_args(words)
    own: list[str] = []
    groups: list[list[str]] = []
    current = own
    for word in words:
        flag, equals, value = word.partition("=")
        if flag in parser._option_string_actions:
            current = own
            own.append(word)
        elif word.startswith("--"):
            groups.append([flag, value] if equals else [flag])
            current = own if equals else groups[-1]
        else:
            if current is not own and len(current) > 1 and not _continues(current, word):
                current = own
            current.append(word)
    if {"-h", "--help"} & set(own) and (algo := next((word for word in own if word in LEARNERS), None)):
        parser.epilog, parser.formatter_class = settings_help(algo), argparse.RawDescriptionHelpFormatter
    args = parser.parse_args(own)
    args.settings = _gather(groups)
    return args


def _continues(group: list[str], word: str) -> bool:
    """Whether a word is one more value of a flag, as in `--hidden 64 64`, and not a positional argument."""
    return "=" in word if group[0] in _ENV_ARG else bool(re.fullmatch(r"[-+\d.,()\[\]]+", word))


_ENV_ARG = ("--env-arg", "--env_arg", "--env-args", "--env_args")


def _gather(groups: list[list[str]]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for flag, *values in groups:
        name = flag.removeprefix("--").replace("-", "_")
        if flag in _ENV_ARG:
            settings.setdefault("env_args", {}).update(map(env_arg, values or [""]))
        elif values:
            settings[name] = " ".join(values)
        elif name == "hidden":
            settings[name] = ()
        else:
            settings[name.removeprefix("no_")] = not name.startswith("no_")
    return settings


def env_arg(text: str) -> tuple[str, Any]:
    """Read `key=value`. The value is a number, a truth value, None, a list, a tuple or a dict if it looks like one."""
    from tropism.runs import yaml_file

    key, equals, value = text.partition("=")
    if not key or not equals:
        raise UsageError(f"--env-arg takes key=value, not {text!r}.")
    structured = value.startswith(("[", "{", "'", '"'))
    return key, yaml_file.Document(value, f"--env-arg {key}").value if structured else yaml_file.scalar(value)


def settings_help(algo: str) -> str:
    from tropism.runs.validation import describe

    model, lines = find_learner(algo).Settings, [f"settings of {algo}, with their defaults before presets:"]
    width = max(shutil.get_terminal_size().columns - 2, 40)
    for name, field in reversed(model.model_fields.items()):
        flag = "env-arg KEY=VALUE" if name == "env_args" else f"{name.replace('_', '-')} {shown(field.default)}"
        words = choices(field.annotation)
        text = describe(model, name) + (f" One of {', '.join(words)}." if words else "")
        lines[1:1] = [f"  --{flag}", textwrap.fill(text, width, initial_indent=" " * 8, subsequent_indent=" " * 8)]
    return "\n".join(lines).replace("%", "%%")


def shown(value: Any) -> str:
    """A value as a flag takes it."""
    if isinstance(value, tuple):
        return ",".join(map(str, value)) or "()"
    return str(value).lower() if isinstance(value, bool) else str(value)


def choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return [str(word) for word in get_args(annotation)]
    return [word for part in get_args(annotation) for word in choices(part)]


def count(text: str) -> int:
    """An argparse type: a whole number of at least 1."""
    return _whole(text, 1)


def natural(text: str) -> int:
    """An argparse type: a whole number of at least 0."""
    return _whole(text, 0)


def _whole(text: str, least: int) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"it should be a whole number of at least {least}, not {text!r}")
    return int(text)
