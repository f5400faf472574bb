"""A batch of worlds. A world is one copy of a game: it is what is reset, replayed and given to a worker.

A team has a column for each of its seats in each world, numbered world by world. Like a `Batch`, this resets nothing
by itself.
"""

import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Discrete

from tropism.actions import Actions
from tropism.envs.backends.sync import blank_obs
from tropism.envs.batch import episode_metrics, flatten_exactly
from tropism.envs.games.game import TRUNCATED, Game, Moves, Turn
from tropism.envs.games.seats import Match, Roster
from tropism.envs.journal import LONGEST_EPISODE
from tropism.errors import RunError, UsageError, in_env
from tropism.rollout import Episode
from tropism.spaces import MASK, WORLD, Obs, Observations
from tropism.workers.failures import blame
from tropism.workers.process import Worker

_ARRAYS = (np.ndarray, np.generic)


class Seen(NamedTuple):
    """N turns of one team. A column is here twice only if its agent left and came back, and then in that order."""

    columns: np.ndarray
    obs: Obs  # with any mask, and the world's state if it is wanted
    rewards: np.ndarray
    endings: np.ndarray


class News(NamedTuple):
    seen: list[Seen]  # by team
    over: dict[int, Episode]  # by world. Its return is the mean of the learners'


class WorldSpec(NamedTuple):
    make: Callable[[], Game]
    name: str
    roster: Roster
    observations: list[Observations]  # by team
    state_size: int  # 0 if the world's state is not wanted


class Worlds:
    """The worlds that `numbers` name, stepped in turn."""

    def __init__(self, spec: WorldSpec, numbers: range) -> None:
        self._spec, self._matches = spec, {number: Match(spec.make()) for number in numbers}
        games = [match.game for match in self._matches.values()]
        for game in games:
            game.gives_state = spec.state_size > 0
        self._actions = [games[0].actions[team[0]] for team in spec.roster.teams]
        self._places = {seat: (k, at) for k, team in enumerate(spec.roster.teams) for at, seat in enumerate(team)}
        self._seeds, self._turns, self._moves = dict[int, int](), dict[int, list[Turn]](), dict[int, list[Moves]]()

    def reset(self, seeds: dict[int, int]) -> News:
        return self._news(seeds, self._reset)

    def step(self, moves: dict[int, Moves]) -> News:
        """A move is a row of what `Actions.decode` gives."""
        return self._news(moves, self._step)

    def _reset(self, number: int, seed: int) -> list[Turn]:
        self._seeds[number], self._moves[number] = seed, []
        return self._matches[number].reset(seed, self._spec.roster.fixed)

    def _step(self, number: int, moves: Moves) -> list[Turn]:
        match, record = self._matches[number], self._moves[number]
        if len(record) <= LONGEST_EPISODE:
            record.append(moves)
        return match.step({seat: _member(match.game.actions[seat], move) for seat, move in moves.items()})

    def _news(self, requests: dict[int, Any], call: Callable[[int, Any], list[Turn]]) -> News:
        spec, over = self._spec, {}
        tables = [
            _Table(observations, actions, 2 * len(requests) * len(team), spec.state_size)
            for observations, actions, team in zip(spec.observations, self._actions, spec.roster.teams)
        ]
        for number, request in requests.items():
            game, is_over = self._matches[number].game, True
            try:
                self._turns[number] = turns = call(number, request)
                for turn in turns:
                    team, at = self._places[turn.seat]
                    tables[team].add(number * len(spec.roster.teams[team]) + at, turn)
                    is_over &= turn.ending > 0
            except Exception as error:
                moment = f"step {game.steps} of its episode" if game.steps else "reset"
                raise in_env(blame(error, f"{spec.name}, environment {number}, at {moment}"), number) from error
            if is_over:
                returns = {f"return_{game.agents[seat]}": game.returns[seat] for seat in self._places}
                reported = episode_metrics(turns[-1].info) if turns and turns[-1].info else {}
                over[number] = Episode(sum(returns.values()) / len(returns), game.steps, reported | returns)
        return News([table.seen(spec.name) for table in tables], over)

    def state(self) -> dict[int, Any]:
        """Each world's seed and moves, from which its episode can be played again."""
        saved = {}
        for number, record in self._moves.items():
            moves = {seat: np.array([each[seat] for each in record if seat in each]) for seat in self._places}
            saved[number] = {
                "seed": self._seeds[number],
                "steps": len(record),
                "moves": moves,
                "hash": self._hash(number),
            }
        return saved

    def restore(self, saved: dict[int, Any]) -> bool:
        """False if an episode does not repeat."""
        for number, world in saved.items():
            moves = {seat: iter(own) for seat, own in world["moves"].items()}
            try:
                turns = self._reset(number, world["seed"])
                for _ in range(world["steps"]):
                    turns = self._step(number, {turn.seat: next(moves[turn.seat]) for turn in turns if not turn.ending})
            except Exception:  # the game has gone another way, on which these moves make no sense
                return False
            self._turns[number] = turns
        return all(self._hash(number) == world["hash"] for number, world in saved.items())

    def _hash(self, number: int) -> int:
        game = self._matches[number].game
        total = zlib.crc32(np.array([game.steps, *game.returns]).tobytes())
        for turn in (turn for turn in self._turns[number] if not turn.ending):
            for leaf in self._spec.observations[self._places[turn.seat][0]].flatten(turn.obs).values():
                total = zlib.crc32(leaf.tobytes(), total + turn.seat)
        return total

    def close(self) -> None:
        while self._matches:
            with suppress(Exception):  # a game that has failed often fails again here, and hides the cause
                self._matches.popitem()[1].game.close()


def _member(actions: Actions, move: Any) -> Any:
    """A game may keep its action, or change it."""
    return move if type(actions.space) is Discrete else actions.member(move) if actions.nested else np.array(move)


class _Table:
    """Turns, written as arrays one by one, since a game may reuse its own."""

    def __init__(self, observations: Observations, actions: Actions, room: int, state_size: int) -> None:
        self._observations, self._actions, self._obs = observations, actions, blank_obs(observations, actions, room)
        self._leaves = [(self._obs[path], observations.routes[path]) for path in observations.plain]
        if state_size:
            self._obs[WORLD] = np.empty((room, state_size))
        self._rows: list[tuple[int, float, int]] = []

    def add(self, column: int, turn: Turn) -> None:
        row, obs, mask = len(self._rows), self._obs, turn.mask
        self._rows.append((column, turn.reward, turn.ending))
        if self._observations.sets or not self._copied(row, turn.obs):
            for path, value in flatten_exactly(self._observations, turn.obs).items():
                obs[path][row] = value
        if mask is not None:
            if turn.ending == TRUNCATED:
                mask = self._actions.last_mask(mask)
            elif type(self._actions.space) is not Discrete or getattr(mask, "shape", None) != obs[MASK].shape[1:]:
                mask = self._actions.mask(mask)
            obs[MASK][row] = mask
        if turn.state is not None:
            if turn.state.shape != obs[WORLD].shape[1:] and not turn.ending:
                raise UsageError(f"state() has {turn.state.size} numbers, but had {obs[WORLD].shape[1]} before.")
            obs[WORLD][row] = turn.state if turn.state.shape == obs[WORLD].shape[1:] else 0

    def _copied(self, row: int, obs: Any) -> bool:
        """The usual case, in which every leaf is an array that is just as its space says."""
        for array, route in self._leaves:
            value = obs
            for key in route:
                value = value.get(key) if type(value) is dict else None
            if not (isinstance(value, _ARRAYS) and value.dtype == array.dtype and value.shape == array.shape[1:]):
                return False
            array[row] = value
        return True

    def seen(self, name: str) -> Seen:
        columns, rewards, endings = np.array(self._rows).reshape(-1, 3).T
        obs = {path: leaf[: len(columns)] for path, leaf in self._obs.items()}
        if MASK in obs and not obs[MASK].any(1).all():
            raise UsageError(f"{name} gave an action mask that leaves no legal action to the agent whose turn it is.")
        if WORLD in obs and not np.isfinite(obs[WORLD]).all():
            raise RunError(f"{name} gave NaN or infinity in its state(). Nothing was learned from it.")
        return Seen(columns.astype(np.int64), obs, rewards, endings.astype(np.int8))


class WorkerWorlds:
    """The same, with a share of the worlds in each of some processes."""

    def __init__(self, spec: WorldSpec, size: int, workers: int, timeout: float) -> None:
        workers = min(workers, size)
        self._shares = [range(*ends) for ends in pairwise(size * k // workers for k in range(workers + 1))]
        self._workers: list[Worker] = []
        try:
            for k, share in enumerate(self._shares):
                self._workers.append(Worker(partial(Worlds, spec, share), f"Worker {k}", timeout))
            for worker in self._workers:
                worker.started()
        except BaseException:
            self.close()
            raise

    def reset(self, seeds: dict[int, int]) -> News:
        return _joined(self._ask("reset", seeds))

    def step(self, moves: dict[int, Moves]) -> News:
        return _joined(self._ask("step", moves))

    def state(self) -> dict[int, Any]:
        return {number: world for share in self._ask("state") for number, world in share.items()}

    def restore(self, saved: dict[int, Any]) -> bool:
        return all(self._ask("restore", saved))

    def _ask(self, method: str, *by_world: dict[int, Any]) -> list[Any]:
        try:
            for worker, share in zip(self._workers, self._shares):
                worker.send(method, *({k: each[k] for k in share if k in each} for each in by_world))
            return [worker.receive() for worker in self._workers]
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        for worker in self._workers:
            worker.dismiss()
        for worker in self._workers:
            worker.close()


def _joined(shares: Sequence[News]) -> News:
    seen = []
    for parts in zip(*(news.seen for news in shares)):
        columns, obs, rewards, endings = zip(*parts)
        leaves = {path: np.concatenate([each[path] for each in obs]) for path in obs[0]}
        seen.append(Seen(np.concatenate(columns), leaves, np.concatenate(rewards), np.concatenate(endings)))
    return News(seen, {number: episode for news in shares for number, episode in news.over.items()})
