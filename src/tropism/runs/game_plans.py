"""Before a run on a game: its settings' defaults, and what is refused."""

import math
from contextlib import closing
from typing import Any

from tropism.actions import Actions
from tropism.envs.games.trial import GameSurvey, blaming, survey_game
from tropism.envs.task import Task
from tropism.errors import UsageError
from tropism.learners.evolution.settings import EvolutionSettings
from tropism.learners.gradient_settings import OnPolicySettings
from tropism.learners.ppo import PPOSettings
from tropism.learners.registry import LEARNERS
from tropism.runs.config import Objects
from tropism.settings import MODULES, GameSettings, Settings
from tropism.spaces import Observations

_FEW_TURNS, _SHORT_GAME = 8, 32  # turns of one agent
_LONG_RUN = 1_000_000  # steps
_ALONE = "Name all the other agents in opponents= to train one alone"


def suited_to_game(settings: Settings, task: Task, has_images: bool) -> dict[str, Any]:
    """The defaults for a game in which several seats learn. They win over those for the task of one agent."""
    assert task.roster
    with closing(task.recipe.game()) as game, blaming(task.name):
        seen, movers = survey_game(game, task.roster), len(task.roster.teams[0]) if game.is_simultaneous else 1
    suited: dict[str, Any] = {"share_policy": False} if seen.confuses_seats else {}
    if not task.roster.is_joint:  # one agent takes the seats in turn
        return suited
    suited["game_kind"] = kind = settings.game_kind or seen.kind
    if "hindsight" in type(settings).model_fields:
        suited["hindsight"] = False
    if not isinstance(settings, OnPolicySettings):
        return suited
    suited |= _credit(kind, seen) | _exploration(kind, seen, settings.steps, Actions(task.action_space).continuous)
    if seen.is_binary:  # standardising would make a square that is seldom taken the loudest
        suited["normalize_obs"] = False
    if has_images or not isinstance(settings, PPOSettings):
        return suited
    worlds = min(max(_power_of_two(math.sqrt(settings.steps) / 16), 4), 128)
    sizes: dict[str, Any] = {"num_envs": worlds, "rollout_steps": 32}
    sizes |= {"minibatch_size": min(_power_of_two(5 * worlds * movers), 512)}
    sizes |= {"epochs": 4, "lr": 2e-3, "hidden": (128, 128), "activation": "relu", "layer_norm": True}
    if kind == "hidden_information" and seen.turns <= _FEW_TURNS:  # luck rules, so fresh deals beat more epochs
        sizes |= {"rollout_steps": 16, "minibatch_size": min(sizes["minibatch_size"], 256), "epochs": 2, "lr": 3e-3}
    if kind == "perfect_information" and settings.steps >= _LONG_RUN:  # a board has many patterns to know
        sizes |= {"hidden": (512, 128), "epochs": 3, "lr": 3e-3}
    return suited | sizes


def _credit(kind: str, seen: GameSurvey) -> dict[str, Any]:
    """Others' actions make returns noisy, so advantages lean on the critic."""
    gamma = 0.99 if seen.terminates else round(1 - 1 / min(max(0.4 * seen.turns, 10), 100), 3)
    if kind == "hidden_information" and seen.terminates and seen.turns <= _SHORT_GAME:
        gamma = 1.0  # a discount would move the equilibrium
    if kind == "perfect_information" and seen.is_won_or_lost and seen.turns <= _SHORT_GAME:
        return {"gamma": 0.95, "gae_lambda": 0.5}  # any discount leaves a win the best, and a blunder shows at once
    return {"gamma": gamma, "gae_lambda": 0.65 if seen.turns <= _SHORT_GAME else 0.9}


def _exploration(kind: str, seen: GameSurvey, steps: int, is_continuous: bool) -> dict[str, Any]:
    """Rivals must go on meeting the positions that their best play avoids, or a stranger could exploit them there."""
    anchor: dict[str, Any] = {}
    if kind == "hidden_information":  # a firm one damps noise. A long run can circle its equilibrium, and average
        anchor = {"anchor_weight": 0.5} if steps < 2 * _LONG_RUN else {"anchor_weight": 0.25, "anchor_average": 0.5}
    if is_continuous or kind == "cooperative":
        return anchor | {"entropy_weight": 0.005 if is_continuous else 0.01}
    if kind == "perfect_information":
        return {"entropy_weight": 0.1, "barrier_weight": 0.05}
    # Both move the equilibrium, so they fall with the steps that there are for each situation.
    weight = round(min(max(5 * math.sqrt(seen.situations / steps), 0.05), 0.15), 3)
    return anchor | {"entropy_weight": weight, "barrier_weight": round(weight / 8, 4)}


def _power_of_two(n: float) -> int:
    return 2 ** round(math.log2(max(n, 1)))


def refuse_unfit(algo: str, settings: Settings, task: Task, objects: Objects) -> None:
    """Whatever a game would leave undone, or do wrongly."""
    roster = task.roster
    if roster is None:
        if given := list(settings.model_dump(include=set(GameSettings.model_fields), exclude_defaults=True)):
            raise UsageError(f"{given[0]} is for games of several agents, and {task.name} has one agent.")
        return
    if len(roster.teams) > 1 and roster.rival:
        raise UsageError(
            f"The agents of {task.name} do not all share a policy, so one cannot take their seats in turn. To share "
            "one, they need equal spaces, and observations that tell apart any who want different things. Name the "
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
        f"device={settings.device!r}": settings.device != "cpu",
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
