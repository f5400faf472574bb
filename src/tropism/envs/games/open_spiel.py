"""OpenSpiel's games. Chance moves by the episode's seed."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete

from tropism.envs.games.game import GOING, TERMINATED, TRUNCATED, Game, Moves, Turn
from tropism.errors import UsageError

_NO_ACTION = -1
_INCHES, _TEXT_SIZE = 4.8, 10  # of a picture's side, and points


class OpenSpielGame(Game):
    """An observation is OpenSpiel's tensor and then a one-hot seat, since many tensors do not say whose they are.

    The tensor is the information state where something is hidden and the game has one, and otherwise the observation.
    """

    def __init__(self, game: Any) -> None:
        about, count = game.get_type(), game.num_players()
        if about.dynamics.name == "MEAN_FIELD":
            raise UsageError(f"{game} is a mean-field game, which has no separate agents to train.")
        self._hides = about.information.name == "IMPERFECT_INFORMATION"
        if about.provides_information_state_tensor and (self._hides or not about.provides_observation_tensor):
            self._tensor, size = "information_state_tensor", game.information_state_tensor_size()
        elif about.provides_observation_tensor:
            self._tensor, size = "observation_tensor", game.observation_tensor_size()
        else:
            raise UsageError(f"{game} has no observation tensor and no information-state tensor for a network to read.")
        observations, actions = Box(-np.inf, np.inf, (size + count,)), Discrete(game.num_distinct_actions())
        super().__init__(game, [f"player_{k}" for k in range(count)], [observations] * count, [actions] * count)
        self._codes, self._choices = np.eye(count).tolist(), int(actions.n)
        self.is_simultaneous = about.dynamics.name == "SIMULTANEOUS"
        if about.utility.name == "IDENTICAL":
            self.kind = "cooperative"
        elif about.utility.name != "GENERAL_SUM":
            self.kind = "hidden_information" if self._hides or self.is_simultaneous else "perfect_information"

    def _begin(self, seed: int) -> list[Turn]:
        self._state, self._chance = self.env.new_initial_state(), random.Random(seed)
        return self._next_turns()

    def _advance(self, moves: Moves) -> list[Turn]:
        if self._state.is_simultaneous_node():
            self._state.apply_actions([int(moves.get(seat, _NO_ACTION)) for seat in range(len(self.agents))])
        else:
            self._state.apply_action(int(*moves.values()))
        return self._next_turns()

    def _next_turns(self) -> list[Turn]:
        state = self._state
        while state.is_chance_node():
            state.apply_action(self._chance.choices(*zip(*state.chance_outcomes()))[0])
        totals = state.returns()
        if state.is_terminal():
            return [Turn(k, None, None, total - self.returns[k], TERMINATED, {}) for k, total in enumerate(totals)]
        world, turns = self.world_state() if self.gives_state else None, []
        for seat in range(len(self.agents)) if state.is_simultaneous_node() else [state.current_player()]:
            if legal := state.legal_actions(seat):
                mask = np.zeros(self._choices, bool)
                mask[legal] = True
                turns.append(Turn(seat, self._observe(seat), mask, totals[seat] - self.returns[seat], GOING, {}, world))
        return turns

    def _observe(self, seat: int) -> np.ndarray:
        return np.array(getattr(self._state, self._tensor)(seat) + self._codes[seat], np.float32)

    def _out_of_turn(self, seat: int, ending: int) -> Turn:
        reward = self._state.returns()[seat] - self.returns[seat]
        return Turn(
            seat, self._observe(seat), None, reward, TRUNCATED, {}, self.world_state() if self.gives_state else None
        )

    def world_state(self) -> np.ndarray:
        """What all the players know between them."""
        if not self._hides:
            raise NotImplementedError
        tensor = getattr(self._state, self._tensor)
        return np.array([tensor(seat) for seat in range(len(self.agents))]).ravel()

    def position(self) -> Any:
        return self._state.clone()

    @property
    def render_modes(self) -> Sequence[str]:
        return "human", "rgb_array"

    def render(self, mode: str | None) -> Any:
        """OpenSpiel draws its states as text."""
        if mode != "rgb_array":
            return print(f"{self._state}\n")
        from matplotlib.backends.backend_agg import FigureCanvasAgg
        from matplotlib.figure import Figure

        canvas = FigureCanvasAgg(Figure((_INCHES, _INCHES), dpi=100))
        text: Any = {"family": "monospace", "size": _TEXT_SIZE, "va": "top", "parse_math": False}
        canvas.figure.text(0.03, 0.97, str(self._state), **text)
        canvas.draw()
        return np.array(canvas.buffer_rgba())[..., :3]

    def close(self) -> None:
        """It holds nothing."""
