"""A stretch of experience from several environments. It needs no PyTorch, so workers fill it too."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tropism.spaces import Obs


class Inputs(NamedTuple):
    """What a network sees, time-major, as arrays or as tensors."""

    obs: dict[str, Any]  # raw leaves [T, B, ...], and the action mask if there is one
    starts: Any  # bool [T, B]: an episode's first step, where the state and the next two fields are ignored
    last_action: Any  # raw, float32 [T, B, size]
    last_reward: Any  # [T, B]

    def map(self, change: Callable[[Any], Any]) -> "Inputs":
        return Inputs({path: change(leaf) for path, leaf in self.obs.items()}, *map(change, self[1:]))

    def select(self, index: Any) -> "Inputs":
        """Index every field alike."""
        obs = {path: leaf[index] for path, leaf in self.obs.items()}
        return Inputs(obs, self.starts[index], self.last_action[index], self.last_reward[index])

    def tensors(self, device: Any) -> "Inputs":
        import torch

        return self.map(lambda each: torch.as_tensor(each, device=device))


class Ends(NamedTuple):
    terminated: np.ndarray  # the task itself ended, and nothing follows
    truncated: np.ndarray  # a time limit cut it short


class Transitions(NamedTuple):
    """Time-major [T, B] transitions, in the order they happened."""

    obs: Obs
    actions: np.ndarray  # raw, [T, B, size]
    next_obs: Obs  # the true final observation where an episode ended
    starts: np.ndarray  # bool: `obs` is an episode's first
    live: np.ndarray  # bool: false for padding and for steps that only reset


class Endings(NamedTuple):
    """The episodes that ended at one step, in the order of their environments."""

    t: int
    final_obs: Obs
    episodes: list[tuple[float, int, dict[str, float]]]  # return, length and metrics. A step that only reset has none


REWARD_RATE = "reward_per_step"
"""The metric that stands in for a return until an episode has ended. In some tasks none ever does."""


class Episode(NamedTuple):
    total_reward: float
    length: int
    metrics: dict[str, float]  # what the task reported at its end


class Episodes(Sequence[Episode]):
    """Some that have no metrics, in two lists. Making an object of each of thousands would keep a GPU waiting."""

    def __init__(self, returns: list[float], lengths: list[int]) -> None:
        self.returns, self.lengths = returns, lengths

    @classmethod
    def of(cls, episodes: Sequence[Episode]) -> "Episodes":
        if isinstance(episodes, Episodes):
            return episodes
        return cls([episode.total_reward for episode in episodes], [episode.length for episode in episodes])

    def __len__(self) -> int:
        return len(self.returns)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [Episode(total, length, {}) for total, length in zip(self.returns[index], self.lengths[index])]
        return Episode(self.returns[index], self.lengths[index], {})


@dataclass
class Rollout:
    """T steps of B environments, time-major, as arrays. Observations and rewards are raw, and actions unclipped."""

    inputs: Inputs  # [T + 1, B]: what the policy saw at each step, and what it will see next
    states: np.ndarray  # [T + 1, B, S]: its recurrent state before each of those
    log_probs: np.ndarray  # [T, B]
    ends: Ends  # [T, B]
    live: np.ndarray  # bool [T, B]: false where a step only reset its environment
    final_obs: Obs = field(default_factory=dict)  # [N, ...]: the true last one of each episode, in row-major order
    episodes: list[Episode] = field(default_factory=list)
    explored: np.ndarray | None = None  # bool [T, B], where it is known: the action was drawn to explore
    lengths: np.ndarray | None = None  # [B], in a game: each column's live steps, after which it is padding
    uploaded: Inputs | None = None  # the inputs on a GPU, once they have been there

    def inputs_on(self, gpu: Any) -> Inputs:
        """They are sent once, in their own dtypes."""
        from tropism.devices import upload

        self.uploaded = self.uploaded or self.inputs.map(lambda each: upload(each, gpu))
        return self.uploaded

    @property
    def obs(self) -> Obs:
        return {path: leaf[:-1] for path, leaf in self.inputs.obs.items()}

    @property
    def starts(self) -> np.ndarray:
        return self.inputs.starts[:-1]

    @property
    def actions(self) -> np.ndarray:
        return self.inputs.last_action[1:]

    @property
    def rewards(self) -> np.ndarray:
        return self.inputs.last_reward[1:]

    @property
    def ended(self) -> np.ndarray:
        return self.inputs.starts[1:]

    @property
    def steps(self) -> int:
        return int(np.count_nonzero(self.live))

    @property
    def counted(self) -> Any:
        """An index of [T, B] that picks the live steps."""
        return self.live

    @classmethod
    def blank(cls, first: Inputs, state: np.ndarray, steps: int) -> "Rollout":
        """Room for `steps` steps that follow from the inputs [B] and the state [B, S]."""

        def extended(row: np.ndarray) -> np.ndarray:
            array = np.empty((steps + 1, *row.shape), row.dtype)
            array[0] = row
            return array

        shape = steps, len(state)
        ends = Ends(np.empty(shape, bool), np.empty(shape, bool))
        return cls(first.map(extended), extended(state), np.empty(shape, np.float32), ends, np.ones(shape, bool))

    def map(self, change: Callable[[Any], Any]) -> "Rollout":
        """With each array that the stepping loop fills changed alike, and no episodes."""
        inputs, states, log_probs = self.inputs.map(change), change(self.states), change(self.log_probs)
        return Rollout(inputs, states, log_probs, Ends(*map(change, self.ends)), change(self.live))

    def columns(self, environments: slice) -> "Rollout":
        return self.map(lambda array: array[:, environments])

    def copy_from(self, other: "Rollout", rows: slice = slice(None)) -> None:
        for ours, theirs in zip(self._arrays(), other._arrays()):
            ours[rows] = theirs[rows]

    def _arrays(self) -> list[np.ndarray]:
        obs = [leaf for _, leaf in sorted(self.inputs.obs.items())]
        return [*obs, *self.inputs[1:], self.states, self.log_probs, *self.ends, self.live]

    def seen(self, t: int) -> tuple[Obs, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """All that a policy is given at one step."""
        return *self.inputs.select(t), self.states[t]

    def note(self, endings: list[Endings]) -> None:
        """Take the episodes that ended while it was filled."""
        self.episodes += [Episode(*episode) for ended in endings for episode in ended.episodes]
        for path, leaf in self.inputs.obs.items():
            self.final_obs[path] = np.concatenate([leaf[0, :0], *(ended.final_obs[path] for ended in endings)])

    @property
    def last_rows(self) -> np.ndarray:
        """For each column, the row of `inputs` that the next rollout begins with."""
        return np.full(self.live.shape[1], len(self.live)) if self.lengths is None else self.lengths

    def live_obs(self) -> Obs:
        """The observations that were acted on, with any leading shape."""
        return self.obs if self.live.all() else {path: leaf[self.live] for path, leaf in self.obs.items()}

    def reward_rate(self) -> dict[str, float]:
        return {REWARD_RATE: float(self.rewards[self.counted].mean())} if self.steps and not self.episodes else {}

    def reward_metrics(self, bonuses: np.ndarray) -> dict[str, float]:
        """What a step earned on average, from curiosity and from the environment."""
        steps = max(self.steps, 1)
        return {"intrinsic_reward": float(bonuses.sum() / steps), "extrinsic_reward": float(self.rewards.sum() / steps)}

    def final_inputs(self) -> Inputs:
        """What the policy would have seen after each episode's last step, had it gone on: [N], like `final_obs`."""
        ended = self.ended
        return Inputs(self.final_obs, ~ended[ended], self.actions[ended], self.rewards[ended])

    def transitions(self) -> Transitions:
        next_obs = {path: leaf[1:].copy() for path, leaf in self.inputs.obs.items()}
        for path, leaf in next_obs.items():
            leaf[self.ended] = self.final_obs[path]
        return Transitions(self.obs, self.actions, next_obs, self.starts, self.live)


@dataclass(eq=False)
class GpuRollout(Rollout):
    """The same as tensors on a GPU. Every step is live, and `final_obs` is [T, B, ...], whether or not one ended.

    Its `episodes` are `Episodes`.
    """

    most_truncated: int = 0  # of one column's steps

    @property
    def steps(self) -> int:
        return self.live.shape[0] * self.live.shape[1]

    @property
    def counted(self) -> Any:
        return ...

    def on_host(self, columns: slice = slice(None)) -> Rollout:
        rollout, ended = self.map(lambda each: each[:, columns].numpy(force=True)), self.ended[:, columns]
        rollout.final_obs = {path: leaf[:, columns][ended].numpy(force=True) for path, leaf in self.final_obs.items()}
        if columns == slice(None):
            rollout.episodes, rollout.uploaded = self.episodes[:], self.inputs.map(lambda each: each.clone())
        return rollout
