"""Who sits where: players that do not learn, the teams that do, and a game as it looks from one seat."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Discrete

from tropism.envs.games.game import TERMINATED, TRUNCATED, Game, Moves, Turn
from tropism.errors import UsageError
from tropism.seeding import stream
from tropism.spaces import MASK

_MOST_DEALS = 1000  # in a row, in which a seat gets no turn


class Player:
    """One that does not learn. This one draws evenly from the legal actions."""

    def plays(self, game: Game, seat: int) -> bool:
        return True

    def begin(self, game: Game, seat: int, seed: int) -> Callable[[Turn], Any]:
        """What chooses its actions for one episode."""
        actions, rng = game.actions[seat], stream(seed, "player", seat)

        def act(turn: Turn) -> Any:
            legal = np.ones(actions.logits, bool) if turn.mask is None else actions.mask(turn.mask)
            scores, edges = np.where(legal, rng.random(actions.logits), -1), actions.edges
            chosen = [scores[edges[g] : edges[g + 1]].argmax() for g in range(actions.choices)]
            return actions.decode_one(np.array([[*chosen, *rng.uniform(-1, 1, actions.dimensions)]]))

        return act


RANDOM = Player()


class ScriptedPlayer(Player):
    """A user's function. Of the observation, the mask and the game, it gets as many as it needs arguments."""

    def __init__(self, function: Callable[..., Any]) -> None:
        parameters = inspect.signature(function).parameters.values()
        needed = [each for each in parameters if each.default is each.empty and each.kind < each.VAR_POSITIONAL]
        self._function, self._needs = function, len(needed) if needed or not parameters else 1
        if self._needs > 3:
            raise UsageError("An opponent's function takes up to three arguments: the observation, mask and game.")

    def begin(self, game: Game, seat: int, seed: int) -> Callable[[Turn], Any]:
        space = game.actions[seat].space

        def act(turn: Turn) -> Any:
            given = [turn.obs, turn.mask, game.position()] if self._needs == 3 else [turn.obs, turn.mask]
            action = self._function(*given[: self._needs])
            if isinstance(space, Discrete) and not (
                space.contains(action) and (turn.mask is None or turn.mask[action - space.start])
            ):
                raise UsageError(f"The function that plays {game.agents[seat]} chose {action!r}, which is not legal.")
            return action

        return act


class _BySeat(Player):
    def __init__(self, players: Mapping[int, Player]) -> None:
        self._players = players

    def begin(self, game: Game, seat: int, seed: int) -> Callable[[Turn], Any]:
        return self._players[seat].begin(game, seat, seed)


Opponents = Player | Mapping[str, Player] | None
"""One for every seat but the learner's, which takes each in turn; or one for each of some agents."""


class Match:
    """A game in which some seats play themselves. It gives the turns of the others, and so with none it plays on."""

    def __init__(self, game: Game) -> None:
        self.game = game

    def reset(self, seed: int, players: Mapping[int, Player]) -> list[Turn]:
        self._acts = {seat: player.begin(self.game, seat, seed) for seat, player in players.items()}
        self._chosen: Moves = {}
        self._yet_to_leave = set(range(len(self.game.agents))) - players.keys()
        return self._passed_on(self.game.reset(seed))

    def step(self, moves: Moves) -> list[Turn]:
        return self._passed_on(self.game.step(moves | self._chosen))

    def _passed_on(self, turns: list[Turn]) -> list[Turn]:
        acts, passed = self._acts, list[Turn]()
        while acts:
            passed += [turn for turn in turns if turn.seat not in acts]
            is_waiting = not all(turn.ending for turn in passed)
            self._yet_to_leave -= {turn.seat for turn in passed if turn.ending}
            if passed and not (is_waiting or self._yet_to_leave or self.game.in_play.keys() - acts.keys()):
                return passed
            self._chosen = {turn.seat: acts[turn.seat](turn) for turn in turns if turn.seat in acts and not turn.ending}
            if is_waiting or not self._chosen:
                return passed
            turns = self.game.step(self._chosen)
        return turns


class Roster(NamedTuple):
    """Who learns in a game."""

    agents: list[str]
    teams: list[list[int]]  # the seats that share each policy
    fixed: dict[int, Player]  # the opponents that were named by agent
    rival: Player | None  # or the one that takes every other seat

    @classmethod
    def of(cls, game: Game, opponents: Opponents, share_policy: bool) -> "Roster":
        named, rival = (opponents, None) if isinstance(opponents, Mapping) else ({}, opponents)
        fixed = {game.seat_of(agent): player for agent, player in named.items()}
        if unfit := [seat for seat, player in fixed.items() if not player.plays(game, seat)]:
            raise UsageError(f"The opponent for {game.agents[unfit[0]]} has no policy for that agent's spaces.")
        if len(fixed) == len(game.agents):  # as another run's `policies` are. Each gives up its seat in turn
            fixed, rival = {}, _BySeat(fixed)
        seats = [seat for seat in range(len(game.agents)) if seat not in fixed]
        if rival:
            lacking = {seat for seat in seats if not rival.plays(game, seat)}
            if not (seats := [seat for seat in seats if lacking <= {seat}]):
                names = ", ".join(game.agents[seat] for seat in sorted(lacking))
                raise UsageError(f"The opponent has no policy for {names}, and must play every seat but one.")
        teams: list[list[int]] = []
        spaces = [(observations, actions.space) for observations, actions in zip(game.observation_spaces, game.actions)]
        for seat in seats:
            team = next((team for team in teams if share_policy and spaces[team[0]] == spaces[seat]), None)
            teams.append([seat]) if team is None else team.append(seat)
        return cls(game.agents, teams, fixed, rival)

    @property
    def learners(self) -> list[int]:
        return sorted(seat for team in self.teams for seat in team)

    @property
    def is_joint(self) -> bool:
        """Whether several agents learn in one episode."""
        return self.rival is None and len(self.learners) > 1

    def names(self, team: int) -> list[str]:
        return [self.agents[seat] for seat in self.teams[team]]


@dataclass(frozen=True)
class Seating:
    """How a game becomes an environment of one agent."""

    opponents: Opponents = None
    team: int = 0  # whose seats that agent takes in turn
    partners: Player = RANDOM  # in the seats of the other agents that learn
    together: bool = False  # it takes all of its team's seats at once

    def env(self, game: Game, share_policy: bool, render_mode: str | None) -> "SeatEnv":
        roster = Roster.of(game, self.opponents, share_policy)
        kind = TeamEnv if self.together and roster.is_joint else SeatEnv
        return kind(game, roster, roster.teams[self.team], roster.rival or self.partners, render_mode)


class SeatEnv(gym.Env):
    """A game from one seat, which the episode's seed chooses. The others move inside `reset` and `step`."""

    def __init__(self, game: Game, roster: Roster, seats: list[int], others: Player, render_mode: str | None) -> None:
        self.game, self.roster, self._seats, self._others, self._match = game, roster, seats, others, Match(game)
        self.observation_space, self.action_space = game.observation_spaces[seats[0]], game.actions[seats[0]].space
        self.metadata = getattr(game.env, "metadata", {"render_fps": 1}) | {"render_modes": list(game.render_modes)}
        self.render_mode = render_mode

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        for _ in range(_MOST_DEALS):
            seed = int(self.np_random.integers(2**31)) if seed is None else seed
            own = self._own_seats(seed)
            others = {seat: self._others for seat in range(len(self.game.agents)) if seat not in own}
            self._turns = self._match.reset(seed, others | self.roster.fixed)
            if self._turns:
                return self._shown(self._turns[0])
            seed = None
        names = " or ".join(self.game.agents[seat] for seat in self._seats)
        raise UsageError(f"{names} had no turn in {_MOST_DEALS:,} episodes.")

    def _own_seats(self, seed: int) -> list[int]:
        return [self._seats[seed % len(self._seats)]]

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        turn = self._match.step({self._turns[0].seat: action})[0]
        obs, info = self._shown(turn)
        return obs, turn.reward, turn.ending == TERMINATED, turn.ending == TRUNCATED, info

    def _shown(self, turn: Turn) -> tuple[Any, dict[str, Any]]:
        if self.render_mode == "human" and not getattr(self.game.env, "render_mode", None):
            self.render()
        info = {**turn.info, "agent": self.game.agents[turn.seat]}
        return turn.obs, info if turn.mask is None else info | {MASK: turn.mask}

    def render(self) -> Any:
        return self.game.render(self.render_mode)

    def close(self) -> None:
        self.game.close()


class TeamEnv(SeatEnv):
    """For evolution, which needs only an episode's return: every turn of a team, and its members' mean reward."""

    def _own_seats(self, seed: int) -> list[int]:
        self._paid, self._moves = 0.0, Moves()
        return self._seats

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        turn = self._turns.pop(0)
        self._moves[turn.seat] = action
        if not self._turns:
            self._turns, self._moves = [each for each in self._match.step(self._moves) if not each.ending], {}
        before, self._paid = self._paid, sum(self.game.returns[seat] for seat in self._seats) / len(self._seats)
        obs, info = self._shown(self._turns[0] if self._turns else turn)
        return obs, self._paid - before, not self._turns, False, info
