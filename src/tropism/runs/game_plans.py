"""Before a run on a game: its settings' defaults, and what is refused."""

from contextlib import closing
from typing import Any

from tropism.envs.games.trial import GameSurvey, blaming, survey_game
from tropism.envs.task import Task
from tropism.errors import UsageError
from tropism.learners.evolution.settings import EvolutionSettings
from tropism.learners.gradient_settings import OnPolicySettings
from tropism.learners.registry import LEARNERS
from tropism.runs.config import Objects
from tropism.settings import MODULES, GameSettings, Settings
from tropism.spaces import Observations

_ALONE = "Name all the other agents in opponents= to train one alone"


def survey(task: Task) -> GameSurvey:
    assert task.roster
    with closing(task.recipe.game()) as game, blaming(task.name):
        return survey_game(game, task.roster)


def suited_to_game(settings: Settings, seen: GameSurvey, steps: int) -> dict[str, Any]:
    """For a game in which several agents learn."""
    kind = settings.game_kind or seen.kind
    suited: dict[str, Any] = {"game_kind": kind}
    if seen.confuses_seats:
        suited["share_policy"] = False
    if "hindsight" in type(settings).model_fields:
        suited["hindsight"] = False
    if not isinstance(settings, OnPolicySettings):
        return suited
    return suited


def refuse_unfit(algo: str, settings: Settings, task: Task, objects: Objects) -> None:
    """Whatever a game would leave undone, or do wrongly."""
    roster = task.roster
    if roster is None:
        if given := list(settings.model_dump(include=set(GameSettings.model_fields), exclude_defaults=True)):
            raise UsageError(f"{given[0]} is for games of several agents, and {task.name} has one agent.")
        return
    if len(roster.teams) > 1 and roster.rival:
        raise UsageError(
            f"The agents of {task.name} do not all share a policy, so one cannot take their seats in turn. Name the "
            f"opponents by agent, as in opponents={{{roster.agents[-1]!r}: 'random'}}."
        )
    if not roster.is_joint:
        if settings.game_kind:
            raise UsageError("game_kind is for games in which several agents learn, and here only one does.")
        return
    used = {name for name in (*MODULES, "init_from", "demonstrations") if getattr(settings, name, None)}
    used |= set(objects.given())
    unfit = {
        algo: algo == "bc" or algo not in LEARNERS,
        "curiosity": settings.curiosity,
        "demonstrations": "demonstrations" in used,
        "hindsight": getattr(settings, "hindsight", False),
        "backend='ray'": settings.backend == "ray" and not isinstance(settings, EvolutionSettings),
        f"{algo} with a core": isinstance(settings, EvolutionSettings) and settings.core != "none",
    }
    if what := next((name for name, is_unfit in unfit.items() if is_unfit), None):
        raise UsageError(f"{what} does not work where several agents learn at once, as in {task.name}. {_ALONE}.")
    if not isinstance(settings, OnPolicySettings) and (len(roster.teams) > 1 or settings.is_competitive):
        cause = "compete, and its play would go in circles" if settings.is_competitive else "need several policies"
        raise UsageError(f"{algo} cannot train the agents of {task.name} together: they {cause}. {_ALONE}, or use ppo.")
    if len(roster.teams) > 1:
        if any(Observations(task.seated(team=k).whole_observation_space).sets for k in range(len(roster.teams))):
            used.add("A Sequence or a Graph")
        if for_one := sorted(used - {"optimizer", "eval_env"}):
            raise UsageError(
                f"{for_one[0]} needs a game with one policy, and {task.name} has {len(roster.teams)}. {_ALONE}."
            )
