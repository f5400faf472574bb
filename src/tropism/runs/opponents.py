"""From the setting `opponents` to players, and a task with them seated."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tropism.envs.games.seats import RANDOM, Opponents, Player, ScriptedPlayer
from tropism.envs.task import Task
from tropism.errors import UsageError
from tropism.experience.matches import PolicyPlayer
from tropism.policy import Policy
from tropism.policy.files import load_policies
from tropism.runs.layout import POLICY
from tropism.settings import NOT_SAVED, Settings


def make_task(source: Any, settings: Settings) -> Task:
    return Task(source, settings, as_players(settings.opponents))


def as_players(given: Any) -> Opponents:
    if isinstance(given, Mapping):
        return {agent: _player(each, agent) for agent, each in given.items()}
    return None if given is None else _player(given, None)


def _player(given: Any, agent: str | None) -> Player:
    """One policy that is named for an `agent` plays it, whichever it was trained for."""
    if given == "random":
        return RANDOM
    if given == NOT_SAVED:
        raise UsageError("The run was given an opponent as an object, which is not saved. Give opponents= again.")
    if isinstance(given, str):
        if not (file := Path(given) / POLICY if Path(given).is_dir() else Path(given)).is_file():
            raise UsageError(f"opponents names {given}, which is not 'random', a run's folder or a policy file.")
        policies = load_policies(file)
    elif isinstance(given, Policy):
        policies = [given]
    else:
        return ScriptedPlayer(given)
    return PolicyPlayer({agent: policies[0]} if agent and len(policies) == 1 else policies)
