"""What all the methods share: whitening, training, and scaling the bonus by the spread of its discounted sum."""

from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tropism.capture import Captured
from tropism.curiosity.embedding import Whitener
from tropism.errors import RunError
from tropism.nets.normalizer import RunningMoments, restore_training_states, training_states
from tropism.rollout import Transitions
from tropism.seeding import stream
from tropism.settings import Settings
from tropism.spaces import Obs

_CHUNK_VALUES = 2**18  # observation values made float at once: a megabyte, which stays in cache
_CHUNK_ROWS = 32, 2048

Index = tuple[np.ndarray, np.ndarray]
"""The steps and columns of N transitions."""


class Sample:
    """N transitions as tensors. A side that a method never reads is never whitened."""

    def __init__(self, transitions: Transitions, index: Index, whitener: Whitener, device: torch.device) -> None:
        self._transitions, self._index, self._whitener = transitions, index, whitener
        self.actions = torch.as_tensor(transitions.actions[index], dtype=torch.float32, device=device)

    @cached_property
    def obs(self) -> list[Tensor]:
        return self._whitener(_take(self._transitions.obs, self._index))

    @cached_property
    def next_obs(self) -> list[Tensor]:
        return self._whitener(_take(self._transitions.next_obs, self._index))

    def distinct(self) -> tuple[list[Tensor], np.ndarray]:
        """Each observation once, the N `next_obs` first, and the row [N] among them of each of the `obs`.

        A step begins where the one before it ended, so a sample that has both needs that observation only once.
        """
        (steps, columns), starts = self._index, self._transitions.starts
        ended_at = np.full((len(starts) + 1, starts.shape[1]), -1)
        ended_at[steps + 1, columns] = np.arange(len(steps))
        rows = np.where(starts[self._index], -1, ended_at[self._index])
        lacking = rows < 0
        rows[lacking] = len(rows) + np.arange(np.count_nonzero(lacking))
        others = self._whitener(_take(self._transitions.obs, (steps[lacking], columns[lacking])))
        return [torch.cat(pair) for pair in zip(self.next_obs, others)], rows


class Whitened(NamedTuple):
    """What a method's loss reads of a `Sample`."""

    obs: list[Tensor]
    next_obs: list[Tensor]
    actions: Tensor


def _learn(method: Any, optimizer: torch.optim.Optimizer, sample: Whitened) -> dict[str, Tensor]:
    loss, terms = method.loss(sample)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return {name: term.detach() for name, term in terms.items()}


def _take(obs: Obs, index: Index) -> Obs:
    return {path: leaf[index] for path, leaf in obs.items()}


class Curiosity:
    """A `Bonus` made from a method.

    A method is a module with `novelty(sample) -> [N]` and `loss(sample) -> (loss, metrics)`. An episodic one also has
    `recall`, which walks through its `novelty` outputs in time order.
    """

    def __init__(self, method: Any, whitener: Whitener, settings: Settings) -> None:
        self.method, self.whitener, self.settings = method, whitener, settings
        self.episodic = hasattr(method, "recall")
        self._device = torch.device(settings.device)
        self._modules = nn.ModuleList([method, whitener]).to(self._device)
        trained = [parameter for parameter in method.parameters() if parameter.requires_grad]
        self._optimizer = torch.optim.Adam(trained, lr=settings.curiosity_lr, fused=True)
        self._learn = Captured(partial(_learn, method, self._optimizer), "The bonus's loss")
        self._reads_obs = getattr(method, "reads_obs", True)
        if not settings.fused or self._device.type != "cpu" or any(len(shape) == 3 for shape in whitener.shapes):
            self._learn.refusal = "it is not wanted"
        self._rng = stream(settings.seed, "curiosity", "minibatches")
        self._spread = RunningMoments(())
        self._sums = np.zeros(0)  # each column's discounted sum of raw bonuses
        self._memory: Tensor | None = None
        values = sum(int(np.prod(shape)) for shape in whitener.shapes)
        self._chunk = int(np.clip(_CHUNK_VALUES // values, *_CHUNK_ROWS))

    def observe(self, transitions: Transitions) -> np.ndarray:
        live = transitions.live
        if len(self._sums) != live.shape[1]:
            self._sums, self._memory = np.zeros(live.shape[1]), None
        if not live.any():
            return np.zeros(live.shape, np.float32)
        for index in _batches(live, self._chunk):
            self.whitener.update(_take(transitions.next_obs, index))
        raw, self._memory = self._raw(transitions, self._memory)
        sums = np.empty(raw.shape)
        for t, bonus in enumerate(raw):
            sums[t] = self._sums = np.where(live[t], self.settings.intrinsic_gamma * self._sums + bonus, self._sums)
        self._spread.update(torch.from_numpy(sums[live]).float())
        return self._scaled(raw)

    def score(self, transitions: Transitions) -> np.ndarray:
        if not transitions.live.any():
            return np.zeros(transitions.live.shape, np.float32)
        return self._scaled(self._raw(transitions, None)[0])

    @torch.no_grad()
    def _raw(self, transitions: Transitions, memory: Tensor | None) -> tuple[np.ndarray, Tensor | None]:
        self.method.eval()
        live = torch.tensor(transitions.live)
        chunks = _batches(transitions.live, self._chunk)
        samples = (Sample(transitions, index, self.whitener, self._device) for index in chunks)
        novelty = torch.cat([self.method.novelty(sample) for sample in samples]).cpu()
        raw = novelty.new_zeros(*live.shape, *novelty.shape[1:])
        raw[live] = novelty
        if self.episodic:
            raw, memory = self.method.recall(raw, torch.tensor(transitions.starts), live, memory)
        if not raw.isfinite().all():
            raise RunError(f"The {self.settings.curiosity} bonus is no longer finite. Try a lower curiosity_lr.")
        return raw.numpy(), memory

    def _scaled(self, raw: np.ndarray) -> np.ndarray:
        # The first few sums can be all alike, and their spread near zero: their size then stands in for it.
        floor = float(self._spread.mean) / max(int(self._spread.count), 1) ** 0.5
        return raw / np.float32(max(float(self._spread.variance) ** 0.5, floor, 1e-8))

    def update(self, transitions: Transitions) -> dict[str, float]:
        self.method.train()
        history: dict[str, list[Tensor]] = {}
        self._optimizer.param_groups[0]["lr"] = self.settings.curiosity_lr  # it may have been changed since
        for index in _batches(transitions.live, self.settings.curiosity_minibatch_size, self._rng):
            sample = Sample(transitions, index, self.whitener, self._device)
            terms = self._learn(Whitened(sample.obs if self._reads_obs else [], sample.next_obs, sample.actions))
            for name, term in terms.items():
                history.setdefault(name, []).append(term)
        return {name: float(torch.stack(terms).mean()) for name, terms in history.items()}

    def state(self) -> dict[str, Any]:
        return {
            "modules": self._modules.state_dict(),
            "statistics": training_states(self.whitener),
            "optimizer": self._optimizer.state_dict(),
            "rng": self._rng.bit_generator.state,
            "spread": self._spread.state_dict(),
            "sums": self._sums,
            "memory": self._memory,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._modules.load_state_dict(state["modules"])
        restore_training_states(self.whitener, state["statistics"])
        self._optimizer.load_state_dict(state["optimizer"])
        self._rng.bit_generator.state = state["rng"]
        self._spread.load_state_dict(state["spread"])
        self._sums, self._memory = state["sums"], state["memory"]


def _batches(live: np.ndarray, size: int, rng: np.random.Generator | None = None) -> Iterator[Index]:
    """The live transitions in near-equal batches of at most `size`, shuffled if there is a generator."""
    steps, columns = np.nonzero(live)
    if len(steps):
        order = rng.permutation(len(steps)) if rng else np.arange(len(steps))
        for rows in np.array_split(order, -(-len(order) // size)):
            yield steps[rows], columns[rows]
