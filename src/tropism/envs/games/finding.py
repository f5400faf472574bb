"""Telling a game from other environments, and finding one by its id. Neither library is imported for any other."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

import gymnasium as gym

from tropism.envs.games.game import Game
from tropism.envs.games.open_spiel import OpenSpielGame
from tropism.envs.games.petting_zoo import AECGame, ParallelGame
from tropism.errors import UsageError, require, suggest

OPEN_SPIEL = "open_spiel/"
"""What the id of one of its games begins with."""
_PETTING_ZOO = ("atari/", "butterfly/", "classic/", "mpe/", "sisl/")
_ADAPTERS: dict[tuple[str, str], Callable[[Any], Game]] = {
    ("pettingzoo", "AECEnv"): AECGame,
    ("pettingzoo", "ParallelEnv"): ParallelGame,
    ("pyspiel", "Game"): OpenSpielGame,
}


def adapter_for(env: Any) -> Callable[[Any], Game] | None:
    """What makes a `Game` of it, if it is one of PettingZoo's or OpenSpiel's."""
    for (module, name), adapter in _ADAPTERS.items():
        if isinstance(env, getattr(sys.modules.get(module), name, ())):
            return adapter
    return None


def id_of(source: Any) -> str | None:
    """An id itself, or the id of a game that is built into OpenSpiel."""
    if adapter_for(source) is OpenSpielGame and type(source).__module__.startswith("pyspiel"):
        with suppress(Exception):
            return OPEN_SPIEL + str(sys.modules["pyspiel"].load_game(str(source))).removesuffix("()")
    return source if isinstance(source, str) else None


def find_game(source: Any) -> Callable[..., Any] | None:
    """What makes the game that an id names, or that is given as OpenSpiel's object. None for any other source."""
    if adapter_for(source) is OpenSpielGame:
        return partial(_as_it_is, source)
    if adapter_for(source):
        raise UsageError(
            "Training needs several copies of a game, and this is one that is already made. Pass its id, its class, "
            "or a function that makes a new one each time."
        )
    if not isinstance(source, str):
        return None
    if source.startswith(OPEN_SPIEL):
        return partial(_load, source.removeprefix(OPEN_SPIEL))
    module, _, name = source.rpartition(":")
    with suppress(Exception):  # looking it up in Gymnasium says what is wrong
        import_module(module)
    if name in gym.registry:
        return None
    if name.startswith(_PETTING_ZOO):
        require("pettingzoo", "pettingzoo")
    if name.startswith("mpe/"):
        require("mpe2", "pettingzoo")
    return _registered(name) if "pettingzoo" in sys.modules else None


def _registered(name: str) -> Callable[..., Any] | None:
    """The Parallel form, where there are both."""
    pettingzoo = sys.modules["pettingzoo"]
    for interface in ("parallel", "aec"):
        with suppress(Exception):
            return partial(pettingzoo.make, interface, pettingzoo.spec(interface, name))
    if name.startswith(_PETTING_ZOO):
        raise UsageError(f"PettingZoo has no environment {name!r}.{suggest(name, pettingzoo.aec_registry)}")
    return None


def _as_it_is(game: Any) -> Any:
    return game


def _load(name: str, **parameters: Any) -> Any:
    pyspiel = require("pyspiel", "open-spiel")
    if (short := name.partition("(")[0]) not in (known := pyspiel.registered_names()):
        raise UsageError(f"OpenSpiel has no game {short!r}.{suggest(short, known)}")
    try:
        in_id = {key: value for key, value in pyspiel.game_parameters_from_string(name).items() if key != "name"}
        return pyspiel.load_game(short, in_id | parameters)
    except pyspiel.SpielError as error:
        raise UsageError(f"OpenSpiel cannot make {name} with env_args={parameters}: {error}") from error
