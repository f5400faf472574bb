"""Settings as flags. They are only gathered into a dict here, and checked where keywords and files are.

A setting's type, from its learner's model, says which of the words after its flag are its value.
"""

import argparse
import re
import shutil
import textwrap
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from types import UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from tropism.errors import UsageError
from tropism.learners.registry import LEARNERS, find_learner

_ENV_ARG = ("env_arg", "env_args")
_NONE = ("none", "null")
_TRUTH = ("true", "false", "yes", "no", "on", "off", "t", "f", "y", "n", "1", "0")  # as pydantic reads them
_NUMBERS = re.compile(r"([-+\d.,()\[\]\s]|(?<=[\d.])[eE_])*")  # 64, 1e3, "64,64", or a piece of "(64, 64)"
_SEQUENCES = (tuple, list, set, frozenset, Sequence)


class Parser(argparse.ArgumentParser):
    """A command's parser. It remembers its own arguments, to tell them from settings."""

    def __init__(self, prog: str | None = None, **options: Any) -> None:
        self.options: dict[str, argparse.Action] = {}
        self.positionals: list[str] = []
        super().__init__(prog, allow_abbrev=False, **options)

    def add_argument(self, *args: Any, **kwargs: Any) -> argparse.Action:
        action = super().add_argument(*args, **kwargs)
        self.options |= dict.fromkeys(action.option_strings, action)
        self.positionals += [] if action.option_strings else [action.dest]
        return action


def accept_settings(parser: argparse.ArgumentParser) -> None:
    """Let a command take `--SETTING VALUE` for anything that is not one of its own options."""
    parser.set_defaults(settings={})


class _Split(NamedTuple):
    own: list[str]  # the words for argparse
    flags: list[tuple[str, list[str]]]  # each setting's name and words
    algos: list[str]
    whole: bool  # whether every positional argument is there


def parse(parser: Parser, words: list[str]) -> argparse.Namespace:
    if parser.get_default("settings") != {}:
        return parser.parse_args(words)
    split = _split(parser, words, unknown={str})
    usual, lone = parser.get_default("usual_algo"), split.algos[0] if len(split.algos) == 1 else ""
    wants_help = bool({"-h", "--help"} & set(split.own))
    if usual and not (split.whole or wants_help) and lone.lower() not in ("", *LEARNERS, usual):  # the environment
        with_usual = _split(parser, [usual, *words], unknown={str})
        as_switches = _split(parser, words, unknown={bool})
        split = (
            with_usual
            if with_usual.whole and (not as_switches.whole or as_switches.algos[0].lower() not in LEARNERS)
            else split
        )
    if not split.whole:  # a misspelt switch may have taken ALGO or ENV, and should be refused by its own name
        split = _split(parser, words, unknown={bool})
    if usual and not (split.algos or wants_help):
        parser.error("name an environment, such as CartPole-v1. It is needed with --config too")
    learners = [algo for algo in split.algos if algo.lower() in LEARNERS or ":" in algo]
    if learners and wants_help and not re.search(r"-v\d+$", learners[0]):  # which would be an environment's id
        parser.epilog, parser.formatter_class = settings_help(learners[0]), argparse.RawDescriptionHelpFormatter
    args = parser.parse_args(split.own)
    args.settings = {}
    for name, values in split.flags:
        _set(args.settings, name, _kinds_of(name, split.algos), values)
    return args


def _split(parser: Parser, words: list[str], unknown: set[Any]) -> _Split:
    """Part the settings from the command's own arguments. `unknown`: what a flag that no learner has may hold."""
    own, flags = list[str](), list[tuple[str, list[str]]]()
    rest, awaited, algos = list(words), list(parser.positionals), _listed_algos(words)
    while rest:
        word, taken = rest.pop(0), list[str]()
        flag, equals, attached = word.partition("=")
        ahead = list(takewhile(lambda later: not later.startswith("--") and later not in parser.options, rest))
        if flag in parser.options:
            nargs = 0 if equals else parser.options[flag].nargs
            taken = [] if nargs == 0 else ahead if nargs == "+" else ahead[:1]
            own += [word, *taken]
        elif word.startswith("--"):
            name = flag.removeprefix("--").replace("-", "_")
            # Before ALGO, the word after a switch may be the very learner that the switch belongs to.
            kinds = _kinds_of(name, ahead[:1] if "algo" in awaited else algos)
            kinds = kinds or ({bool} if name.startswith("no_") else unknown)
            taken = [] if equals else _values(name, kinds, ahead, bool(awaited))
            flags.append((name, [attached] if equals else taken))
        else:
            own.append(word)
            if awaited and awaited.pop(0) == "algo":
                algos = [word]
        del rest[: len(taken)]
    return _Split(own, flags, algos, whole=not awaited)


def _listed_algos(words: list[str]) -> list[str]:
    """What follows `--algos`, wherever that stands."""
    pieces = [piece for word in words for piece in word.split("=", 1)]
    after = pieces[pieces.index("--algos") + 1 :] if "--algos" in pieces else []
    return list(takewhile(lambda word: not word.startswith("-"), after))


def _kinds_of(name: str, algos: list[str]) -> set[Any]:
    """What a flag's setting may hold, by the first learner that has it. Empty if none has."""
    from tropism.settings import Settings

    if name in _ENV_ARG:
        return {dict}
    if name in Settings.model_fields:
        return _kinds(Settings.model_fields[name].annotation)
    for algo in [*algos, *LEARNERS]:
        with suppress(UsageError):  # a file of settings, or a mistake that the command will explain
            if field := find_learner(algo).Settings.model_fields.get(name):
                return _kinds(field.annotation)
    return set()


def _kinds(annotation: Any) -> set[Any]:
    """The types and literal words in an annotation, with `list` for any sequence: `{list, int}` for sizes."""
    origin, parts = get_origin(annotation) or annotation, get_args(annotation)
    if origin is Annotated:
        return _kinds(parts[0])
    if origin is Literal:
        return set(parts)
    if origin in (Union, UnionType, *_SEQUENCES):
        return set().union(*map(_kinds, parts), [list] if origin in _SEQUENCES else [])
    return {origin}


def _values(name: str, kinds: set[Any], ahead: list[str], awaiting: bool) -> list[str]:
    """Those of the words up to the next flag that are a flag's value. `awaiting`: ALGO or ENV is still to come."""
    if dict in kinds:
        return [*ahead[:1], *takewhile(lambda word: "=" in word, ahead[1:])]
    if not awaiting and {list, str} <= kinds:
        return ahead
    if awaiting and ahead and ahead[0].lower() not in (*_NONE, *kinds):
        if list in kinds and str not in kinds:
            return list(takewhile(_NUMBERS.fullmatch, ahead))
        if bool in kinds and not kinds & {int, float, str}:
            return ahead[:1] if ahead[0].lower() in _TRUTH else []
    return [*ahead[:1], *takewhile(_NUMBERS.fullmatch, ahead[1:])]


def _set(settings: dict[str, Any], name: str, kinds: set[Any], values: list[str]) -> None:
    text = " ".join(values)
    if dict in kinds and str in kinds and values:
        found, before = text_or_dict(values), settings.get(name)
        settings[name] = before | found if isinstance(before, dict) and isinstance(found, dict) else found
    elif dict in kinds:
        settings.setdefault("env_args" if name in _ENV_ARG else name, {}).update(map(env_arg, values or [""]))
    elif list in kinds and text.lower() not in _NONE:
        settings[name] = tuple(_spelt_out(item, kinds) for item in text.strip("()[] ").replace(",", " ").split())
    elif values:
        settings[name] = _spelt_out(text, kinds)
    else:
        negated = name.startswith("no_") and not kinds
        settings[name.removeprefix("no_") if negated else name] = not negated


def text_or_dict(words: list[str]) -> Any:
    """Plain text, or a dict that is typed as `key=value ...` or as `{key: value}`."""
    from tropism.runs import yaml_file

    if (text := " ".join(words)).startswith("{"):
        return yaml_file.Document(text, text).value
    return dict(map(env_arg, words)) if "=" in text else text


def _spelt_out(text: str, kinds: set[Any]) -> str:
    """Write "1e3" as "1000" where a whole number is wanted, since pydantic reads only the second."""
    with suppress(ValueError):
        if int in kinds and "e" in text.lower() and float(text).is_integer():
            return str(int(float(text)))
    return text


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
    from tropism.settings import CuriositySettings, Settings

    model, lines = find_learner(algo).Settings, [f"settings of {algo}, with their defaults before presets:"]
    width = max(shutil.get_terminal_size().columns - 2, 40)
    fields = model.model_fields
    curious = "curiosity" in getattr(find_learner(algo), "uses", ())
    for name in sorted(fields, key=lambda name: name in Settings.model_fields):  # the learner's own come first
        if name in CuriositySettings.model_fields and not curious:
            continue
        field = fields[name]
        default = "VALUE" if field.is_required() else shown(field.get_default(call_default_factory=True))
        flag = "env-arg KEY=VALUE" if name == "env_args" else f"{name.replace('_', '-')} {default}"
        words = choices(field.annotation)
        text = describe(model, name) + (f" One of {', '.join(words)}." if words else "")
        lines += [f"  --{flag}", textwrap.fill(text, width, initial_indent=" " * 8, subsequent_indent=" " * 8)]
    return "\n".join(lines)


def shown(value: Any) -> str:
    """A value as a flag takes it."""
    if isinstance(value, tuple | list):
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
