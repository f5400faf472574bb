"""A maze with one reward at its far end, which a random walk practically never finds."""

import random
from collections import deque
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

from tropism.envs.batch import EPISODE_METRICS, Step
from tropism.errors import UsageError
from tropism.seeding import mix
from tropism.spaces import ROOT, Obs

Cell = tuple[int, int]

_MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1))  # up, right, down, left
_START = (1, 1)
_NOISE_FEATURES = 8  # the screen, in a vector observation
_NOISE_ROWS = 3  # and in a picture, in cells
_FLOOR, _GOAL, _AGENT = (72, 72, 72), (0, 200, 0), (255, 255, 255)


def _carve(size: int, layout: int) -> set[Cell]:
    """The open cells of a depth-first maze. `random.random` is the one stream that Python promises not to change."""
    draw = random.Random(layout).random
    carved, trail = {_START}, [_START]
    while trail:
        row, column = trail[-1]
        rooms = [(row + 2 * down, column + 2 * right) for down, right in _MOVES]
        fresh = [room for room in rooms if room not in carved and min(room) > 0 and max(room) < size]
        if not fresh:
            trail.pop()
            continue
        room = fresh[int(draw() * len(fresh))]
        carved |= {room, ((row + room[0]) // 2, (column + room[1]) // 2)}
        trail.append(room)
    return carved


def _distances(carved: set[Cell]) -> dict[Cell, int]:
    """Moves from the start to each cell, nearest first."""
    found, queue = {_START: 0}, deque([_START])
    while queue:
        row, column = queue.popleft()
        for down, right in _MOVES:
            if (cell := (row + down, column + right)) in carved and cell not in found:
                found[cell] = found[row, column] + 1
                queue.append(cell)
    return found


class Maze(gym.Env):
    """Walk up, right, down or left. The cell furthest from the start pays 1 and ends the episode; no other pays.

    `size` is the side in cells, walls included, and `layout` numbers the mazes of that size. The agent sees its cell
    as a one-hot vector or, with `pixels`, the maze from above. `noise` adds a screen that is redrawn at every step.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012 (Gymnasium's convention)

    def __init__(
        self, size: int = 13, layout: int = 1, pixels: bool = False, noise: bool = False, render_mode: str | None = None
    ) -> None:
        if type(size) is not int or size < 5 or size % 2 == 0:
            raise UsageError(f"The maze's size must be an odd number of cells, 5 or more, but is {size!r}.")
        if type(layout) is not int or layout < 0:
            raise UsageError(f"The maze's layout must be a whole number from 0, but is {layout!r}.")
        if pixels not in (True, False) or noise not in (True, False):
            raise UsageError(f"The maze's pixels and noise must be true or false, but are {pixels!r} and {noise!r}.")
        self.size, self.pixels, self.noise, self.render_mode = size, pixels, noise, render_mode

        distances = _distances(_carve(size, layout))
        cells = sorted(distances)
        number = {cell: i for i, cell in enumerate(cells)}
        self.cells = np.array(cells)
        self.distances = np.array([distances[cell] for cell in cells])
        self.start, self.goal = number[_START], int(self.distances.argmax())
        self.moves = np.zeros((len(cells), len(_MOVES)), np.int64)  # [cell, action] -> cell
        for (row, column), i in number.items():
            self.moves[i] = [number.get((row + down, column + right), i) for down, right in _MOVES]

        self._backdrop = np.zeros((size + _NOISE_ROWS * noise, size, 3), np.uint8)
        self._backdrop[tuple(self.cells.T)] = _FLOOR
        self._backdrop[cells[self.goal]] = _GOAL
        self.action_space = Discrete(len(_MOVES))
        self.observation_space = (
            Box(0, 255, self._backdrop.shape, np.uint8)
            if pixels
            else Box(0, 1, (len(cells) + _NOISE_FEATURES * noise,), np.float32)
        )

    def views(self, cell: np.ndarray, seed: np.ndarray, elapsed: np.ndarray, pixels: bool) -> np.ndarray:
        """What N agents see. The noise is a function of the episode's seed and step."""
        rows = np.arange(len(cell))
        if pixels:
            views = np.repeat(self._backdrop[None], len(cell), axis=0)
            views[rows, *self.cells[cell].T] = _AGENT
            if self.noise:
                screen = _static(seed, elapsed, _NOISE_ROWS * self.size)
                views[:, self.size :] = screen.reshape(-1, _NOISE_ROWS, self.size, 1)
            return views
        views = np.zeros((len(cell), len(self.cells) + _NOISE_FEATURES * self.noise), np.float32)
        views[rows, cell] = 1
        if self.noise:
            views[:, len(self.cells) :] = _static(seed, elapsed, _NOISE_FEATURES) / 255
        return views

    def batch(self, size: int, limit: int | None) -> "MazeBatch":
        """Many agents in this maze, for the `native` backend."""
        return MazeBatch(self, size, limit)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._walker = self.batch(1, limit=None)
        seed = int(self.np_random.integers(2**31)) if seed is None else seed % 2**63
        return self._walker.reset(np.zeros(1, np.int64), np.array([seed]))[ROOT][0], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        step = self._walker.step(np.array([action]))
        info = {EPISODE_METRICS: self._walker.metrics(0)}
        return step.obs[ROOT][0], float(step.reward[0]), bool(step.terminated[0]), False, info

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        view = self.views(self._walker.cell, self._walker.seed, self._walker.elapsed, pixels=True)[0]
        return view.repeat(16, axis=0).repeat(16, axis=1)


def _static(seed: np.ndarray, elapsed: np.ndarray, count: int) -> np.ndarray:
    """Random bytes, [N, count]."""
    seed, elapsed = seed[:, None].astype(np.uint64), elapsed[:, None].astype(np.uint64)
    return mix(seed, elapsed, np.arange(count, dtype=np.uint64)).astype(np.uint8)


class MazeBatch:
    """Many agents in one maze, stepped as arrays."""

    independent = True

    def __init__(self, maze: Maze, size: int, limit: int | None) -> None:
        self.maze, self.size, self.limit = maze, size, limit or np.inf
        self._episodes = np.zeros((4, size), np.int64)
        self.cell, self.seed, self.elapsed, self.furthest = self._episodes

    def reset(self, env_indices: np.ndarray, seeds: np.ndarray) -> Obs:
        self._episodes[:, env_indices] = 0
        self.cell[env_indices], self.seed[env_indices] = self.maze.start, seeds
        return self._observe(env_indices)

    def step(self, actions: np.ndarray, env_indices: np.ndarray | None = None) -> Step:
        env_indices = np.arange(self.size) if env_indices is None else env_indices
        self.cell[env_indices] = cell = self.maze.moves[self.cell[env_indices], actions]
        self.elapsed[env_indices] += 1
        self.furthest[env_indices] = np.maximum(self.furthest[env_indices], self.maze.distances[cell])
        terminated = cell == self.maze.goal
        truncated = (self.elapsed[env_indices] >= self.limit) & ~terminated
        metrics = {int(row): self.metrics(env_indices[row]) for row in np.flatnonzero(terminated | truncated)}
        return Step(self._observe(env_indices), terminated.astype(np.float64), terminated, truncated, metrics)

    def metrics(self, env_index: int) -> dict[str, float]:
        return {"furthest": float(self.furthest[env_index])}

    def _observe(self, env_indices: np.ndarray) -> Obs:
        cell, seed, elapsed = self.cell[env_indices], self.seed[env_indices], self.elapsed[env_indices]
        return {ROOT: self.maze.views(cell, seed, elapsed, self.maze.pixels)}

    def state(self) -> dict[str, Any]:
        return {"episodes": self._episodes}

    def restore(self, state: dict[str, Any]) -> bool:
        self._episodes[:] = state["episodes"]
        return True

    def close(self) -> None:
        pass
