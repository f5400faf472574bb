"""The loop that fills a rollout: act, step, check, record, reset. It needs no PyTorch, so workers run it too."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tropism.actions import Actions
from tropism.envs.batch import Batch
from tropism.seeding import episode_seeds
from tropism.spaces import Obs

Act = Callable[[int], tuple[np.ndarray, np.ndarray, np.ndarray]]
"""From a step's number to its raw actions [B, size], their log-probabilities [B] and the next state [B, S]."""
Check = Callable[[Obs, np.ndarray | None, np.ndarray, np.ndarray], None]
"""Raises if the observations or rewards of some slots are unfit. It is also given every slot's episode length."""

WORTH_HANDING_OVER = 8
"""The fewest steps in a rollout for which workers act. For fewer, sending the weights costs more than round trips."""


class Ongoing(NamedTuple):
    """The episodes under way, one in each of B slots."""

    key: int  # of every episode's seed
    begun: np.ndarray  # [B]: how many episodes each slot has begun
    returns: np.ndarray  # [B]
    lengths: np.ndarray  # [B]

    def part(self, slots: slice) -> "Ongoing":
        """A view of some slots."""
        return Ongoing(self.key, self.begun[slots], self.returns[slots], self.lengths[slots])


class Tape(NamedTuple):
    """A rollout's arrays, as `experience.rollout.Rollout` describes them. The loop reads row 0 and writes the rest."""

    obs: Obs  # [T + 1, B]
    starts: np.ndarray
    last_action: np.ndarray
    last_reward: np.ndarray
    states: np.ndarray
    log_probs: np.ndarray  # [T, B]
    terminated: np.ndarray
    truncated: np.ndarray
    live: np.ndarray

    def map(self, change: Callable[[Any], Any]) -> "Tape":
        return Tape({path: change(leaf) for path, leaf in self.obs.items()}, *map(change, self[1:]))

    def columns(self, slots: slice) -> "Tape":
        return self.map(lambda array: array[:, slots])

    def extended(self, steps: int) -> "Tape":
        """A new tape with room for `steps` steps, and this one's row 0."""
        tape = self.map(lambda like: np.empty((steps + 1, *like.shape[1:]), like.dtype))
        tape = tape._replace(
            **{name: getattr(tape, name)[:-1] for name in ("log_probs", "terminated", "truncated", "live")}
        )
        tape.copy_from(self, slice(1))
        return tape

    def copy_from(self, other: "Tape", rows: slice = slice(None)) -> None:
        for path, leaf in self.obs.items():
            leaf[rows] = other.obs[path][rows]
        for ours, theirs in zip(self[1:], other[1:]):
            ours[rows] = theirs[rows]  # type: ignore[index]

    def seen(self, t: int) -> tuple[Obs, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """All that a policy is given at one step."""
        obs = {path: leaf[t] for path, leaf in self.obs.items()}
        return obs, self.starts[t], self.last_action[t], self.last_reward[t], self.states[t]


class Endings(NamedTuple):
    """The episodes that ended at one step, in the order of their slots."""

    t: int
    final_obs: Obs
    episodes: list[tuple[float, int, dict[str, float]]]  # return, length and metrics. A step that only reset has none


@dataclass
class Stepper:
    batch: Batch
    actions: Actions
    ongoing: Ongoing
    check: Check
    first: int = 0  # the number of slot 0, where the batch is one share of a larger one
    around: AbstractContextManager = field(default_factory=nullcontext)  # entered for each call of the environments

    def reset(self, slots: np.ndarray) -> Obs:
        key, begun, returns, lengths = self.ongoing
        with self.around:
            obs = self.batch.reset(slots, episode_seeds(key, self.first + slots, begun[slots]))
        begun[slots] += 1
        returns[slots], lengths[slots] = 0.0, 0
        self.check(obs, None, slots, lengths)
        return obs

    def fill(self, tape: Tape, act: Act, endings: list[Endings]) -> Iterator[None]:
        """Fill `tape` and add to `endings`. It yields after each call of the environments, so that it can be paused."""
        slots, (_, _, returns, lengths) = np.arange(self.batch.size), self.ongoing
        for t in range(len(tape.live)):
            actions, tape.log_probs[t], tape.states[t + 1] = act(t)
            with self.around:
                step = self.batch.step(self.actions.decode(actions))
            tape.live[t] = True if step.idle is None else ~step.idle
            returns += step.reward
            lengths += tape.live[t]
            self.check(step.obs, step.reward, slots, lengths)

            tape.terminated[t], tape.truncated[t] = step.terminated, step.truncated
            tape.last_action[t + 1], tape.last_reward[t + 1] = actions, step.reward
            tape.starts[t + 1] = over = step.terminated | step.truncated
            for path, leaf in step.obs.items():
                tape.obs[path][t + 1] = leaf
            yield
            ended = over.nonzero()[0]
            if len(ended):
                played = ended[tape.live[t, ended]].tolist()
                episodes = [(float(returns[slot]), int(lengths[slot]), step.metrics.get(slot, {})) for slot in played]
                endings.append(Endings(t, {path: leaf[ended] for path, leaf in step.obs.items()}, episodes))
                for path, leaf in self.reset(ended).items():
                    tape.obs[path][t + 1, ended] = leaf
                yield
