"""PettingZoo's two interfaces, as games."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from tropism.actions import mask_in
from tropism.envs.games.game import GOING, TERMINATED, TRUNCATED, Game, Moves, Turn, lasting
from tropism.envs.masks import METHOD
from tropism.errors import UsageError

_MOST_EMPTY_STEPS = 100_000  # in a row, in which no agent has a move


class _PettingZoo(Game):
    def __init__(self, env: Any) -> None:
        if not (names := list(getattr(env, "possible_agents", ()))):
            raise UsageError("A PettingZoo environment must list its `possible_agents` when it is made.")
        spaces = [[space(name) for name in names] for space in (env.observation_space, env.action_space)]
        super().__init__(env, [str(name) for name in names], *spaces)
        self._names, self._seats = names, {name: seat for seat, name in enumerate(names)}
        self._masks = method if callable(method := getattr(env, METHOD, None)) else None

    def _turn(self, name: Any, obs: Any, reward: Any, ending: int, info: Any, state: np.ndarray | None) -> Turn:
        if name not in self._seats:
            raise UsageError(f"{name!r} is in the game, but is not among its `possible_agents`.")
        seat, mask, info = self._seats[name], None, info or {}
        if ending != TERMINATED and not self.actions[seat].continuous:
            if (mask := mask_in(info, nested=False)) is None:
                mask = mask_in(obs)
            if mask is None and self._masks and not ending:
                found = self._masks()
                mask = found[name] if isinstance(found, Mapping) and name in found else found
        if type(reward) is not float:
            if np.size(reward) != 1 or np.asarray(reward).dtype.kind not in "biuf":
                raise UsageError(f"The reward of {name} must be one number, not {reward!r}.")
            reward = float(np.asarray(reward).item())
        return Turn(seat, obs, mask, reward, ending, info, state)

    def _state(self, is_ending: bool) -> np.ndarray | None:
        if self.gives_state and is_ending:
            with suppress(Exception):  # it may not answer once agents have left
                return self.world_state()
        return self.world_state() if self.gives_state and not is_ending else None

    def world_state(self) -> np.ndarray:
        return _flat(self.env.state())

    def position(self) -> Any:
        return self.env

    @property
    def render_modes(self) -> Sequence[str]:
        return getattr(self.env, "metadata", {}).get("render_modes", ())

    def render(self, mode: str | None) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()


def _flat(state: Any) -> np.ndarray:
    if isinstance(state, Mapping | tuple):
        return np.concatenate([_flat(part) for part in (state.values() if isinstance(state, Mapping) else state)])
    return np.array(state, np.float64).ravel()


def _ending(terminated: Any, truncated: Any) -> int:
    return TERMINATED if terminated else TRUNCATED if truncated else GOING


def _allows_nothing(mask: Any, space: Any) -> bool:
    return mask is not None and isinstance(space, Discrete) and not np.any(mask)


class AECGame(_PettingZoo):
    """One agent moves at a time. One that has left is given its last step of None here."""

    def _begin(self, seed: int) -> list[Turn]:
        self.env.reset(seed=seed)
        return self._next_turns()

    def _advance(self, moves: Moves) -> list[Turn]:
        (action,) = moves.values()
        self.env.step(action)
        self._after_move()
        return self._next_turns()

    def _after_move(self) -> None:
        """For a trial to look at the environment, before any last step clears its rewards."""

    def _next_turns(self) -> list[Turn]:
        env, turns, left = self.env, list[Turn](), set()
        while env.agents and (name := env.agent_selection) is not None:
            # The state comes first, since making it may write another agent's observation over this one's.
            state = self._state(env.terminations[name] or env.truncations[name]) if self.gives_state else None
            obs, reward, terminated, truncated, info = env.last()
            if not (ending := _ending(terminated, truncated)):
                return [*turns, self._turn(name, obs, reward, GOING, info, state)]
            if name in left:
                if all(env.terminations[each] or env.truncations[each] for each in env.agents):
                    break
                raise UsageError(f"{name} stays in `agents` after step(None). Have that step call _was_dead_step.")
            left.add(name)
            turns.append(lasting(self._turn(name, obs, reward, ending, info, state)))
            env.step(None)
        return turns

    def _out_of_turn(self, seat: int, ending: int) -> Turn:
        env, name, obs, state = self.env, self._names[seat], None, self._state(is_ending=True)
        ending = _ending(env.terminations.get(name), env.truncations.get(name)) or ending
        if ending == TRUNCATED and name in env.agents:
            obs = env.observe(name)
        reward = env._cumulative_rewards.get(name, 0.0)
        return self._turn(name, obs, reward, ending, env.infos.get(name), state)


class ParallelGame(_PettingZoo):
    """Agents move together. One with no observation, or with a mask that allows nothing, sits the step out."""

    is_simultaneous = True

    def _begin(self, seed: int) -> list[Turn]:
        self._owed, self._left = defaultdict[Any, float](float), set[Any]()
        result = self.env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise UsageError("reset() must return the observations and the infos, each as a dict by agent.")
        return self._next_turns(result[0], {}, {}, {}, result[1])

    def _advance(self, moves: Moves) -> list[Turn]:
        names, seats = self.env.agents, self._seats
        return self._next_turns(*self.env.step({name: moves[seats[name]] for name in names if seats[name] in moves}))

    def _next_turns(self, *result: Any) -> list[Turn]:
        turns = self._turns_of(*result)
        for _ in range(_MOST_EMPTY_STEPS):
            if not all(turn.ending for turn in turns) or self._left.issuperset(self.env.agents):
                return turns
            turns += self._turns_of(*self.env.step({}))
        raise UsageError(f"No agent has had an observation and a legal action for {_MOST_EMPTY_STEPS:,} steps.")

    def _turns_of(self, obs: Any, rewards: Any, terminations: Any, truncations: Any, infos: Any) -> list[Turn]:
        present, owed, infos, turns = self.env.agents, self._owed, infos or {}, []
        for name, reward in rewards.items():
            owed[name] += reward
        state = self._state(is_ending=self._left.issuperset(present))
        for name in dict.fromkeys([*(self._names[seat] for seat in self.in_play), *present]):
            ending = _ending(terminations.get(name), truncations.get(name)) or (
                GOING if name in present else TERMINATED
            )
            if ending and name not in self._left:
                self._left.add(name)
                turns.append(
                    lasting(self._turn(name, obs.get(name), owed.pop(name, 0.0), ending, infos.get(name), state))
                )
            elif not ending and obs.get(name) is not None and self._may_return(name, terminations):
                turn = self._turn(name, obs[name], owed[name], GOING, infos.get(name), state)
                if not _allows_nothing(turn.mask, self.actions[turn.seat].space):
                    turns.append(turn)
                    del owed[name]
        return turns

    def _may_return(self, name: Any, terminations: Any) -> bool:
        """An agent that has left is back only if the game says again that it has not."""
        if name in self._left and name in terminations:
            self._left.remove(name)
        return name not in self._left

    def _out_of_turn(self, seat: int, ending: int) -> Turn:
        return self._turn(self._names[seat], None, self._owed.pop(self._names[seat], 0.0), ending, None, None)
