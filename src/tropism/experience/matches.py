"""Policies as players of a game, and scoring them in whole matches, with seats taking turns."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch

from tropism.envs.games.game import Game, Turn
from tropism.envs.games.seats import Match, Player, Roster
from tropism.envs.games.trial import blaming
from tropism.errors import RunError, UsageError
from tropism.experience.episodes import STEP_LIMIT
from tropism.experience.evaluation import Evaluation, plays_greedily
from tropism.policy import Policy, acting
from tropism.policy.files import AGENTS, OTHER_AGENTS
from tropism.policy.fit import Spaces, check_fit
from tropism.randomness import callers_own
from tropism.seeding import derive, episode_seeds


class PolicyPlayer(Player):
    """Plays each seat with the policy that was trained for it. A seat that is new to all gets the first to fit."""

    def __init__(self, policies: Sequence[Policy] | Mapping[str, Policy], greedy: bool | None = None) -> None:
        """In a mapping, each plays its agent, whichever it was trained for."""
        self._named = {str(name): each for name, each in policies.items()} if isinstance(policies, Mapping) else {}
        self._others, self._greedy = [] if isinstance(policies, Mapping) else list(policies), greedy
        self._found: dict[str, Policy | None] = {}

    def policy_for(self, game: Game, seat: int) -> Policy | None:
        if (name := game.agents[seat]) not in self._found:
            own = [each for each in self._others if name in each.notes.get(AGENTS, ())]
            free = [each for each in self._others if name not in each.notes.get(OTHER_AGENTS, ())]
            spaces = Spaces(game.observation_spaces[seat], game.actions[seat].space)
            candidates = [self._named[name]] if name in self._named else own + free
            self._found[name] = next((each for each in candidates if _fits(each, spaces)), None)
        return self._found[name]

    def plays(self, game: Game, seat: int) -> bool:
        return self.policy_for(game, seat) is not None

    def begin(self, game: Game, seat: int, seed: int) -> Callable[[Turn], Any]:
        policy, state = self.policy_for(game, seat), None
        assert policy
        greedy = plays_greedily(policy, self._greedy)
        generator = None if greedy else torch.Generator().manual_seed(derive(seed, "player", seat))

        def act(turn: Turn) -> Any:
            nonlocal state
            mask = True if turn.mask is None else turn.mask
            action, state = acting.act(policy, turn.obs, state, greedy, mask, turn.reward, generator)
            return action

        return act


def _fits(policy: Policy, spaces: Spaces) -> bool:
    try:
        check_fit(policy, spaces)
    except UsageError:
        return False
    return True


@dataclass(frozen=True)
class GameEvaluation(Evaluation):
    """`returns` are the policy's, as a mean over any seats that it has at once. `lengths` count the game's steps."""

    returns_by_agent: dict[str, list[float]]
    """Each agent's return in the episodes in which the policy played it."""
    wins: int
    """Episodes in which its return was above that of every opponent. With no rival, these three are 0."""
    draws: int
    losses: int


class Lineup(NamedTuple):
    players: dict[int, Player]  # of every seat
    own: list[int]  # the seats that are scored
    are_rivals: bool = True  # the others, who may instead be partners


def lineups(game: Game, own: Player, roster: Roster, partners: Player | None = None) -> list[Lineup]:
    """With a rival, one for each seat that `own` can play. Otherwise one, with `partners` in those that it cannot."""
    seats = [seat for seat in roster.learners if own.plays(game, seat)]
    if not seats:
        raise UsageError(
            f"The policy is not one for {' or '.join(game.agents[seat] for seat in roster.learners)}: it has other "
            "spaces, or was trained for another agent. To seat it all the same, pass it as {agent: policy}."
        )
    everyone = range(len(game.agents))
    if roster.rival:
        return [Lineup(dict.fromkeys(everyone, roster.rival) | roster.fixed | {seat: own}, [seat]) for seat in seats]
    others = {seat: partners for seat in roster.learners if partners and partners.plays(game, seat)}
    players = others | roster.fixed | dict.fromkeys(seats, own)
    if empty := [game.agents[seat] for seat in everyone if seat not in players]:
        raise UsageError(f"Nobody plays {', '.join(empty)}. Pass run.policies, or name them in opponents=.")
    return [Lineup(players, seats)]


def play_matches(
    game: Game,
    name: str,
    tables: Sequence[Lineup],
    episodes: int,
    seed: int,
    budget: float = math.inf,
    after_episode: Callable[[int], None] = lambda ended: None,
    max_steps: int = STEP_LIMIT,
) -> GameEvaluation:
    """The lineups take turns, and each round has one seed, so that the luck of the deal cancels between seats.

    Whole rounds are left out to keep near a `budget` of steps.
    """
    returns, lengths, margins = list[float](), list[int](), list[float]()
    by_agent = {game.agents[seat]: list[float]() for table in tables for seat in table.own}
    seeds, own_limit = episode_seeds(derive(seed, "evaluation"), np.arange(episodes), 0).tolist(), game.limit
    for number in range(episodes):
        if number and not number % len(tables) and sum(lengths) * (1 + len(tables) / number) > budget:
            break
        (players, own, are_rivals), game.limit = tables[number % len(tables)], own_limit or max_steps
        try:
            with callers_own(), blaming(name):
                Match(game).reset(seeds[number // len(tables)], players)
        finally:
            game.limit = own_limit
        if not np.isfinite(game.returns).all():
            raise RunError(f"{name} gave NaN or infinity in a reward. `tropism check` looks for such faults.")
        if not own_limit and game.steps >= max_steps:
            warnings.warn(f"An evaluation episode was cut at {max_steps} steps. Set max_episode_steps.", stacklevel=1)
        for seat in own:
            by_agent[game.agents[seat]].append(game.returns[seat])
        returns.append(fmean(game.returns[seat] for seat in own))
        lengths.append(game.steps)
        if theirs := [game.returns[seat] for seat in players if are_rivals and seat not in own]:
            margins.append(0.0 if math.isclose(returns[-1], max(theirs)) else returns[-1] - max(theirs))
        after_episode(number + 1)
    counts = {key: int((np.sign(margins) == sign).sum()) for key, sign in (("wins", 1), ("draws", 0), ("losses", -1))}
    metrics = {key: count / len(margins) for key, count in counts.items() if margins}
    metrics |= {f"return_{agent}": fmean(own) for agent, own in by_agent.items() if own}
    return GameEvaluation(returns, lengths, metrics, by_agent, **counts)
