"""What random play shows of a game: whether its agents compete, whether it hides anything, and whether it is sound."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from tropism.envs.games.game import TERMINATED, Game, Moves, Turn
from tropism.envs.games.petting_zoo import AECGame
from tropism.envs.games.seats import RANDOM
from tropism.envs.narrowing import narrowed
from tropism.errors import UsageError
from tropism.spaces import Observations
from tropism.workers.failures import blame

_EPISODES, _STEPS, _LONGEST = 200, 2000, 500  # of random play: in all, and the steps of one episode
_MOST_STEPS = 10_000  # while no agent's return has varied
_STANDARD_ERRORS = 3.0
_DEPTH, _BRANCHES = 24, 4  # moves of an episode, and actions at each, that are tried for being seen by the others
_LARGEST_STATE = 4096  # numbers. A larger one is a picture


class Played(NamedTuple):
    turns: list[list[Turn]]  # of the reset, and then of each step
    moves: list[Moves]
    returns: list[float]


class GameSurvey(NamedTuple):
    kind: str  # for `game_kind`
    turns: float  # of one agent in an episode, on average
    terminates: bool  # whether every episode ended by the game's own rules
    is_scaled: bool  # whether every number in an observation was 0 or 1


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Surrounds play outside a batch, so that an error names the game."""
    try:
        yield
    except Exception as error:
        raise blame(error, name) from error


def survey_game(game: Game, learners: list[int]) -> GameSurvey:
    episodes, steps, is_scaled = list[Played](), 0, True
    returns = np.zeros((0, len(learners)))
    while len(episodes) < _EPISODES and steps < (_STEPS if returns.any() else _MOST_STEPS):
        played = _play(game, len(episodes))
        is_scaled &= all(np.isin(_numbers(game, turn), (0, 1)).all() for turn in game.in_play.values())
        is_scaled &= all(np.isin(_numbers(game, turns[0]), (0, 1)).all() for turns in played.turns[-2:] if turns)
        episodes.append(played._replace(turns=[[t._replace(obs=None) for t in turns] for turns in played.turns]))
        steps, returns = steps + len(played.moves) + 1, np.vstack([returns, np.take(played.returns, learners)])
    kind = game.kind
    if kind is None and not _compete(episodes, learners, unless_known=not game.is_simultaneous):
        kind = "cooperative"
    kind = kind or ("perfect_information" if _hides_nothing(game) else "hidden_information")
    turns = sum(len(moves) for each in episodes for moves in each.moves) / len(episodes) / len(game.agents)
    terminates = all(turn.ending == TERMINATED for each in episodes for turn in each.turns[-1])
    return GameSurvey(kind, turns, terminates, bool(is_scaled))


def _play(game: Game, seed: int, longest: int = _LONGEST) -> Played:
    acts = [RANDOM.begin(game, seat, seed) for seat in range(len(game.agents))]
    played = Played([game.reset(seed)], [], game.returns)
    while len(played.moves) < longest and (due := [turn for turn in played.turns[-1] if not turn.ending]):
        played.moves.append({turn.seat: acts[turn.seat](turn) for turn in due})
        played.turns.append(game.step(played.moves[-1]))
    return played


def _numbers(game: Game, turn: Turn) -> np.ndarray:
    leaves = Observations(narrowed(game.observation_spaces[turn.seat], (), 0)).flatten_plain(turn.obs)
    return np.concatenate([[], *(leaf.ravel() for leaf in leaves.values())])


def _compete(episodes: list[Played], learners: list[int], unless_known: bool) -> bool:
    """Whether one agent's gain is another's loss, over whole episodes or from one turn's reward to the next."""
    totals = np.array([each.returns for each in episodes])[:, learners]
    if not np.ptp(totals, axis=0).any():
        return unless_known and not (totals.any() and not np.ptp(totals))
    if totals.sum(1).var() < 0.1 * totals.var(0).sum():
        return True
    changes = []
    for each in episodes:
        rewards = defaultdict(list)
        for turn in (turn for turns in each.turns for turn in turns):
            rewards[turn.seat].append(turn.reward)
        if len({len(rewards[seat]) for seat in learners}) == 1:
            changes.append(np.diff([rewards[seat] for seat in learners]).T)
    return any(_are_opposed(samples) for samples in (totals, np.vstack([totals[:0], *changes])))


def _are_opposed(samples: np.ndarray) -> bool:
    if len(samples) < 4 or (varies := np.ptp(samples, axis=0) > 0).sum() < 2:
        return False
    least = np.corrcoef(samples[:, varies].T).min()
    errors = math.sqrt(_STANDARD_ERRORS**2 + 4 * math.log(varies.sum() / 2))  # the least of many is lower by chance
    return bool(least < -max(math.tanh(errors / math.sqrt(len(samples) - 3)), 0.15))


def _hides_nothing(game: Game) -> bool:
    """True only if agents move in turn, chance plays no part, and what one does shows in what the next one sees."""
    if game.is_simultaneous:
        return False
    for seed in range(3):
        moves = _play(game, seed, _DEPTH).moves
        if _views(game, seed, moves) != _views(game, seed + 1, moves):
            return False
        for depth, taken in enumerate(moves):
            (seat,), results = taken, dict[bytes, bytes]()
            act = RANDOM.begin(game, seat, depth)
            for _ in range(_BRANCHES):
                turns = game.reset(seed)
                for earlier in moves[:depth]:
                    turns = game.step(earlier)
                action = act(turns[-1])
                for turn in (each for each in game.step({seat: action}) if not each.ending and each.seat != seat):
                    view, named = _numbers(game, turn).tobytes(), repr(action).encode()
                    if results.setdefault(view, named) != named:
                        return False
    return True


def _views(game: Game, seed: int, moves: list[Moves]) -> list[Any]:
    """All that the agents see of some moves, until one of them is not the next that could be made."""
    views = [[(turn.seat, _numbers(game, turn).tobytes(), repr(turn.mask)) for turn in game.reset(seed)]]
    with suppress(Exception):
        for each in moves:
            views.append([(turn.seat, _numbers(game, turn).tobytes(), repr(turn.mask)) for turn in game.step(each)])
    return views


def state_size(game: Game) -> int:
    """The numbers in the world's state. 0 if it has none, or none of a fixed and moderate size."""
    game.gives_state = True
    try:
        turns = [
            turn for seed in range(2) for turns in _play(game, seed, 50).turns for turn in turns if not turn.ending
        ]
        (size,) = {np.size(turn.state) for turn in turns if turn.state is not None and np.isfinite(turn.state).all()}
    except Exception:  # any fault but that of `state` comes again in training
        return 0
    finally:
        game.gives_state = False
    return size if size <= _LARGEST_STATE else 0


def refuse_miscounted_rewards(game: Game) -> None:
    """An AEC environment keeps two accounts of its rewards. If they differ, there is no telling which is meant."""
    if not isinstance(game, AECGame):
        return
    totals = np.zeros(len(game.agents))

    def add_rewards() -> None:
        for agent, reward in game.env.rewards.items():
            totals[game.seat_of(agent)] += reward

    vars(game)["_after_move"], steps = add_rewards, 0
    for seed in range(_EPISODES // 10):
        game.reset(seed)
        totals[:], game.limit = 0, _LONGEST
        add_rewards()
        played = _play(game, seed)
        for seat in sorted({turn.seat for turns in played.turns for turn in turns}):
            if not math.isclose(played.returns[seat], totals[seat], rel_tol=1e-4, abs_tol=1e-6 * np.abs(totals).max()):
                raise UsageError(
                    f"In one episode, last() gave {game.agents[seat]} {played.returns[seat]:g} in all, but "
                    f"its `rewards` came to {totals[seat]:g}. In step(), set the mover's _cumulative_rewards to 0, "
                    "give every agent its reward for this move alone, and then call _accumulate_rewards()."
                )
        if (steps := steps + len(played.moves)) > _STEPS:
            break
