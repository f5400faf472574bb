"""What random play shows of a game: whether its agents compete, whether it hides anything, and whether it is sound."""

import math
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import combinations
from operator import eq
from typing import Any, NamedTuple

import numpy as np

from tropism.envs.games.game import TERMINATED, Game, Moves, Turn
from tropism.envs.games.petting_zoo import AECGame
from tropism.envs.games.seats import RANDOM, Roster
from tropism.errors import UsageError
from tropism.workers.failures import blame

_EPISODES, _STEPS, _LONGEST = 500, 2000, 500  # of random play: in all, and the steps of one episode
_MOST_STEPS = 10_000  # while no agent has been paid
_STANDARD_ERRORS = 3.0
_FEWEST_SAMPLES = 5
_DEPTH, _BRANCHES = 24, 4  # moves of an episode, and actions at each, that are tried for being seen by the others
_LARGEST_STATE = 4096  # numbers. A larger one is a picture


class View(NamedTuple):
    """What is kept of an observation."""

    checksum: int
    is_binary: bool


class _Move(NamedTuple):
    history: int  # a hash of the moves before it
    seat: int
    move: View


class Played(NamedTuple):
    turns: list[list[Turn]]  # of the reset, and then of each step, with a `View` for each observation
    moves: list[Moves]
    returns: list[float]


class GameSurvey(NamedTuple):
    kind: str  # for `game_kind`
    turns: float  # of one agent in an episode, on average
    situations: int  # different observations that were acted on
    terminates: bool  # whether every episode ended by the game's own rules
    is_won_or_lost: bool  # whether all rewards came at the end, for a win, a draw or a loss
    is_binary: bool  # whether every number in the observations was 0 or 1
    confuses_seats: bool  # whether agents that share a policy see the same, and may need different actions


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Surrounds play outside a batch, so that an error names the game."""
    try:
        yield
    except Exception as error:
        raise blame(error, name) from error


def survey_game(game: Game, roster: Roster) -> GameSurvey:
    episodes, steps, is_paid = list[Played](), 0, False
    while len(episodes) < _EPISODES and steps < (_STEPS if is_paid else _MOST_STEPS):
        episodes.append(played := _play(game, len(episodes)))
        steps, is_paid = steps + len(played.moves), is_paid or any(played.returns)
    kind = None if roster.fixed else game.kind  # the learners may be one side of it
    if kind is None and not _compete(episodes, roster.learners, unless_known=not game.is_simultaneous):
        kind = "cooperative"
    views = [turn.obs for each in episodes for turns in each.turns for turn in turns if not turn.ending]
    if kind is None:
        kind = "perfect_information" if _hides_nothing(game, episodes) else "hidden_information"
    # In a single situation their preferences tell all, except in a team, which may have to split up its work.
    can_share = len(set(views)) == 1 and not (kind == "cooperative" and roster.is_joint)
    return GameSurvey(
        kind=kind,
        turns=len(views) / len(episodes) / len(game.agents),
        situations=len(set(views)),
        terminates=all(turn.ending == TERMINATED for each in episodes for turn in each.turns[-1]),
        is_won_or_lost=len({total for each in episodes for total in each.returns}) <= 3
        and not any(turn.reward for each in episodes for turns in each.turns[:-1] for turn in turns),
        is_binary=all(view.is_binary for view in views),
        confuses_seats=_confuses_seats(episodes, roster.teams)
        or (not can_share and _see_alike(episodes, roster.teams)),
    )


def _play(game: Game, seed: int, longest: int = _LONGEST) -> Played:
    acts = [RANDOM.begin(game, seat, seed) for seat in range(len(game.agents))]
    turns = game.reset(seed)
    played = Played([_viewed(turns)], [], game.returns)
    while len(played.moves) < longest and (moves := {t.seat: acts[t.seat](t) for t in turns if not t.ending}):
        played.moves.append(moves)
        played.turns.append(_viewed(turns := game.step(moves)))
    return played


def _viewed(turns: list[Turn]) -> list[Turn]:
    return [turn._replace(obs=None if turn.ending else _view(turn.obs), mask=None, info={}) for turn in turns]


def _view(obs: Any) -> View:
    if isinstance(obs, Mapping | tuple):
        parts = [_view(part) for part in (obs.values() if isinstance(obs, Mapping) else obs)]
        return View(zlib.crc32(repr(parts).encode()), all(part.is_binary for part in parts))
    if (array := np.asarray(obs)).dtype.kind not in "biuf":
        return View(zlib.crc32(repr(obs).encode()), True)
    return View(zlib.crc32(array.tobytes()), bool(((array == 0) | (array == 1)).all()))


def _compete(episodes: list[Played], learners: list[int], unless_known: bool) -> bool:
    """Whether one agent's gain is another's loss, over whole episodes or from one turn's reward to the next."""
    totals = np.array([each.returns for each in episodes])[:, learners]
    if not np.ptp(totals, axis=0).any():
        return unless_known and not (totals.any() and not np.ptp(totals))
    if totals.sum(1).var() < (0.1 if len(totals) > 2 * _FEWEST_SAMPLES else 1e-6) * totals.var(0).sum():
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


def _confuses_seats(episodes: list[Played], teams: list[list[int]]) -> bool:
    """A chi-squared test of two agents' advantages, for the observations and actions that both have had."""
    earned: dict[int, dict[tuple, list[float]]] = defaultdict(lambda: defaultdict(list))
    for each in episodes:
        to_come = list(each.returns)
        for turns, moves in zip(each.turns, each.moves):
            for turn in turns:
                to_come[turn.seat] -= turn.reward
                if not turn.ending:
                    move = moves[turn.seat]
                    side = _view(np.asarray(move) > 0) if np.asarray(move).dtype.kind == "f" else _view(move)
                    earned[turn.seat][turn.obs, side].append(to_come[turn.seat])
    for one, other in (pair for team in teams for pair in combinations(team, 2)):
        by_view = defaultdict(list)
        for key, returns in earned[one].items():
            if min(len(returns), len(theirs := earned[other].get(key, []))) >= _FEWEST_SAMPLES:
                by_view[key[0]].append((returns, theirs))
        cells = sum(map(len, by_view.values()))
        if sum(map(_disagreement, by_view.values())) > cells + 2 * _STANDARD_ERRORS * math.sqrt(2 * cells) + 10:
            return True
    return False


def _disagreement(actions: list[tuple[list[float], list[float]]]) -> float:
    """Chi-squared for two agents' returns after each action, beyond any gap that all the actions share."""
    means, counts, variances = (np.array([[f(a), f(b)] for a, b in actions]).T for f in (np.mean, len, np.var))
    gaps = means[0] - means[1]
    unexplained = gaps - gaps[:, None]  # each row takes one action's gap for what the seat is worth
    unexplained[np.abs(unexplained) <= 1e-4 * np.abs(means).max() + 1e-9] = 0
    between, within = unexplained**2 / (1 / counts).sum(0), (counts * variances).sum(0)
    return float(((counts.sum(0) - 1) * between / (between + within + 1e-30)).sum(1).min())


def _see_alike(episodes: list[Played], teams: list[list[int]]) -> bool:
    """Whether two agents of a team always see the same as each other, so that one policy could not tell them apart."""
    pairs, compared = {pair for team in teams for pair in combinations(team, 2)}, set()
    for each in episodes:
        views = defaultdict(list)
        for turn in (turn for turns in each.turns for turn in turns if not turn.ending):
            views[turn.seat].append(turn.obs)
        pairs = {(one, other) for one, other in pairs if all(map(eq, views[one], views[other]))}
        compared |= {(one, other) for one, other in pairs if views[one] and views[other]}
    return bool(pairs & compared)


def _follow_from_moves(episodes: list[Played]) -> bool:
    """Whether, after the same moves, the next to move sees the same, and after another's different move does not."""
    effects, causes = dict[int, tuple](), dict[tuple, View]()
    for each in episodes:
        history, last = 0, None
        for turns, moves in zip(each.turns, each.moves):
            seat, view = seen = turns[-1][:2]
            if effects.setdefault(history, seen) != seen:
                return False
            if last and last.seat != seat and causes.setdefault((last.history, seat, view), last.move) != last.move:
                return False
            last = _Move(history, seat, _view(moves[seat]))
            history = hash(last)
    return True


def _hides_nothing(game: Game, episodes: list[Played]) -> bool:
    """True only if agents move in turn, chance plays no part, and what one does shows in what the next one sees."""
    if game.is_simultaneous or not _follow_from_moves(episodes):
        return False
    for seed in range(3):
        played, again = _play(game, seed, _DEPTH), [_viewed(game.reset(seed + 1))]
        with suppress(Exception):  # by now the moves may be illegal
            again += [_viewed(game.step(moves)) for moves in played.moves]
        if [[turn[:2] for turn in turns] for turns in again] != [[t[:2] for t in turns] for turns in played.turns]:
            return False
        for depth, (seat,) in enumerate(played.moves):
            act, causes = RANDOM.begin(game, seat, depth), dict[View, View]()
            for _ in range(_BRANCHES):
                turns = game.reset(seed)
                for moves in played.moves[:depth]:
                    turns = game.step(moves)
                turns, go_on = game.step({seat: (action := act(turns[-1]))}), RANDOM.begin(game, seat, 0)
                while turns and not turns[-1].ending and turns[-1].seat == seat and game.steps < depth + _DEPTH:
                    turns = game.step({seat: go_on(turns[-1])})
                seen = [turn.obs for turn in _viewed(turns) if not turn.ending and turn.seat != seat]
                if seen and causes.setdefault(seen[0], _view(action)) != _view(action):
                    return False
    return True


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
    for seed in range(20):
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
