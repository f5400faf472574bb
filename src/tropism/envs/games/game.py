"""One form for every game: it says whose turn it is, and what each has earned since its last.

An agent's step runs from one of its turns to the next, or to its ending, and holds every reward in between.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from tropism.actions import Actions
from tropism.errors import UsageError

GOING, TERMINATED, TRUNCATED = range(3)

Moves = dict[int, Any]
"""An action for each seat whose turn it is."""


class Turn(NamedTuple):
    """An agent is to move, or its episode has ended."""

    seat: int  # its place among the game's agents
    obs: Any
    mask: Any  # None if there is none
    reward: float  # since its last turn. What comes before its first is no action's doing
    ending: int
    info: Mapping[str, Any]
    state: np.ndarray | None = None  # the whole world's, flat, for a critic


class Game(ABC):
    """It is over once `reset` or `step` gives no turn that is `GOING`."""

    kind: str | None = None  # the value for `game_kind`, where the game itself says
    is_simultaneous = False

    def __init__(
        self, env: Any, agents: Sequence[str], observations: Sequence[Space], actions: Sequence[Space]
    ) -> None:
        self.env, self.agents, self.observation_spaces = env, list(agents), list(observations)
        self.actions = [Actions(space) for space in actions]
        self.limit: int | None = None  # on its steps, beside any of its own
        self.gives_state = False
        self.steps, self.returns = 0, [0.0] * len(agents)
        self.in_play: dict[int, Turn] = {}  # the latest turn of each agent that has had one, and has not left
        self._unheard = set[int]()  # the seats that have had no turn and no ending. They may be paid all the same

    def reset(self, seed: int) -> list[Turn]:
        self.steps, self.returns, self.in_play = 0, [0.0] * len(self.agents), {}
        self._unheard = set(range(len(self.agents)))
        return self._settled(self._begin(seed))

    def step(self, moves: Moves) -> list[Turn]:
        self.steps += 1
        return self._settled(self._advance(moves))

    def _settled(self, turns: list[Turn]) -> list[Turn]:
        """Every agent that has had a turn gets exactly one ending, and no other gets any."""
        is_going = GOING in [turn.ending for turn in turns]
        if not is_going or (self.limit and self.steps >= self.limit):
            turns = [turn if turn.ending else lasting(turn._replace(ending=TRUNCATED)) for turn in turns]
            waiting = sorted((self.in_play.keys() | self._unheard) - {turn.seat for turn in turns})
            turns += [lasting(self._out_of_turn(seat, TRUNCATED if is_going else TERMINATED)) for seat in waiting]
        settled = []
        for turn in turns:
            self.returns[turn.seat] += turn.reward
            self._unheard.discard(turn.seat)
            if not turn.ending:
                self.in_play[turn.seat] = turn
                settled.append(turn)
            elif last := self.in_play.pop(turn.seat, None):
                obs, state = (
                    last.obs if turn.obs is None else turn.obs,
                    last.state if turn.state is None else turn.state,
                )
                settled.append(Turn(turn.seat, obs, *turn[2:-1], state))
        return settled

    @abstractmethod
    def _begin(self, seed: int) -> list[Turn]: ...

    @abstractmethod
    def _advance(self, moves: Moves) -> list[Turn]: ...

    @abstractmethod
    def _out_of_turn(self, seat: int, ending: int) -> Turn:
        """The ending of an agent that was waiting for a turn."""

    @abstractmethod
    def world_state(self) -> np.ndarray:
        """What no one agent may see. It raises if the game has no such thing."""

    @abstractmethod
    def position(self) -> Any:
        """What a scripted opponent may study."""

    @property
    @abstractmethod
    def render_modes(self) -> Sequence[str]: ...

    @abstractmethod
    def render(self, mode: str | None) -> Any: ...

    @abstractmethod
    def close(self) -> None: ...

    def seat_of(self, agent: Any) -> int:
        if str(agent) not in self.agents:
            raise UsageError(f"The game has no agent {agent!r}. Its agents are {', '.join(self.agents)}.")
        return self.agents.index(str(agent))


def lasting(turn: Turn) -> Turn:
    """At a time limit the last observation is valued, and the game may write over it before it is read."""
    return turn._replace(obs=deepcopy(turn.obs), mask=deepcopy(turn.mask)) if turn.ending == TRUNCATED else turn
