"""From raw observations to what a network can take. Nothing here is learned by gradient."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiBinary
from torch import Tensor, nn

from tropism.maths.moments import Moments
from tropism.nets.images import image_layout
from tropism.nets.lookup import Id
from tropism.nets.normalizer import ImageNormalizer, Normalizer
from tropism.settings.policy import PolicySettings
from tropism.spaces import Obs, Observations

_MOST_ONE_HOT = 1000  # values of a category
_IMAGES_COUNTED = 64  # in an update of their statistics. Neighbouring frames are much alike


class Observer(nn.Module):
    """Sorts a space's leaves into numbers (normalised), bits, categories (one-hot) and images (scaled to [0, 1]).

    A large category is an id: it is passed on as the number of a row, for a `Lookup`.
    """

    like: Tensor

    def __init__(self, space: Space, settings: PolicySettings) -> None:
        super().__init__()
        self.observations = Observations(space)
        self.numbers: dict[str, int] = {}  # path: size
        self.bits: dict[str, int] = {}  # path: size
        self.categories: dict[str, list[tuple[int, int]]] = {}  # path: (start, n) of each entry
        self.images: dict[str, str] = {}  # path: layout
        for path, leaf in ordered_leaves(self.observations, settings).items():
            if isinstance(leaf, MultiBinary):
                self.bits[path] = math.prod(leaf.shape)
            elif not isinstance(leaf, Box):
                counts = leaf.n if isinstance(leaf, Discrete) else leaf.nvec
                self.categories[path] = list(zip(np.ravel(leaf.start).tolist(), np.ravel(counts).tolist()))
            elif layout := image_layout(leaf, settings.image_layout):
                self.images[path] = layout
            else:
                self.numbers[path] = math.prod(leaf.shape)
        self._ranges = {path: intensity_range(self.observations.leaves[path]) for path in self.images}
        self.normalizer = Normalizer(sum(self.numbers.values()), settings.normalize_obs, settings.observer_version)
        self.image_normalizers: nn.ModuleList | None = None  # one for each image
        if settings.normalize_images and self.images:
            shapes = [self.observations.leaves[path].shape for path in self.images]
            self.image_normalizers = nn.ModuleList(ImageNormalizer(shape) for shape in shapes)
        self.register_buffer("like", torch.zeros(0), persistent=False)  # it has the dtype that networks are given
        self.ids = _ids_among(self.categories, settings)
        one_hot = sum(n for entries in self.categories.values() for _, n in entries)
        self.one_hot_size = sum(self.numbers.values()) + sum(self.bits.values()) + one_hot  # if nothing were an id
        self.vector_size = self.one_hot_size - sum(each.n - 1 for each in self.ids)

    def vector(self, obs: Mapping[str, Tensor], with_ids: bool = True) -> Tensor:
        """Every leaf but the images, as float32 [N, vector_size]: ids, numbers, bits, and then the other categories.

        Without ids every category is one-hot, and it is [N, one_hot_size].
        """
        ids = self.ids if with_ids else ()
        parts = [self._rows(obs, each) for each in ids]
        parts += [self._normalized(obs)] if self.numbers else []
        parts += [obs[path].reshape(-1, size).to(self.like.dtype) for path, size in self.bits.items()]
        for path, entries in self.categories.items():
            for column, (start, n) in zip(obs[path].reshape(-1, len(entries)).long().unbind(1), entries):
                if n <= _MOST_ONE_HOT or not ids:
                    values = torch.arange(start, start + n, device=column.device)
                    parts.append((column[:, None] == values).to(self.like.dtype))
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    def image(self, obs: Mapping[str, Tensor], path: str) -> Tensor:
        """A copy of one image leaf, as float32 in [0, 1] and in its own layout."""
        low, high = self._ranges[path]
        image = obs[path].to(self.like.dtype, copy=True)  # then in place: fresh memory costs more than the arithmetic
        return (image.sub_(low) if low else image).mul_(1 / (high - low))

    def normalized_images(self, obs: Mapping[str, Tensor]) -> list[Tensor]:
        """What the built-in encoder gets: every image, normalised if the settings say so."""
        images = [self.image(obs, path) for path in self.images]
        return [normalize(x) for normalize, x in zip(self.image_normalizers or (), images)] or images

    def nested(self, obs: Mapping[str, Tensor]) -> Any:
        """What a user's module gets: the space's own structure and shapes, [N, *shape], with categories as int64."""
        leaves = {path: self.image(obs, path) for path in self.images}
        leaves |= {path: obs[path].to(self.like.dtype) for path in self.bits}
        leaves |= {path: obs[path].long() for path in self.categories}
        if self.numbers:
            numbers = self._normalized(obs)
            parts = numbers.split(list(self.numbers.values()), 1) if len(self.numbers) > 1 else [numbers]
            leaves |= {path: part.reshape(obs[path].shape) for path, part in zip(self.numbers, parts)}
        return self.observations.nest(leaves)

    def raw_numbers(self, obs: Obs) -> np.ndarray:
        """The leaves that get normalised, side by side, as [N, size]. Leading dimensions are merged."""
        parts = [obs[path].reshape(-1, size) for path, size in self.numbers.items()]
        return np.concatenate(parts, 1) if len(parts) > 1 else parts[0]

    def update(self, obs: Obs) -> None:
        """Move the running statistics by these observations."""
        if self.numbers and self.normalizer.enabled and len(sample := self.raw_numbers(obs)):
            self.normalizer.update(Moments.of(sample))
        for path, normalizer in zip(self.images, self.image_normalizers or ()):
            assert isinstance(normalizer, ImageNormalizer)
            if len(frames := obs[path].reshape(-1, *normalizer.mean.shape)):
                some = np.linspace(0, len(frames) - 1, min(len(frames), _IMAGES_COUNTED), dtype=np.int64)
                normalizer.update(self.image({path: torch.as_tensor(frames[some], device=self.like.device)}, path))

    def example(self, count: int) -> dict[str, Tensor]:
        """Placeholder observations, [count, ...], for finding a module's output size."""
        obs = {}
        for path, leaf in self.observations.leaves.items():
            values = np.zeros((count, *leaf.shape), leaf.dtype) + getattr(leaf, "start", 0)
            obs[path] = torch.as_tensor(values, device=self.normalizer.mean.device)
        return obs

    def _rows(self, obs: Mapping[str, Tensor], which: Id) -> Tensor:
        """An id's rows of the table, [N, 1]."""
        path, entry, start, n, first_row = which
        values = obs[path].reshape(-1, len(self.categories[path]))[:, entry, None].long() - start
        return torch.where((values >= 0) & (values < n), values + first_row, 0).to(self.like.dtype)

    def _normalized(self, obs: Mapping[str, Tensor]) -> Tensor:
        parts = [obs[path].reshape(-1, size) for path, size in self.numbers.items()]
        raw = torch.cat([part.double() for part in parts], 1) if len(parts) > 1 else parts[0]
        return self.normalizer(raw).to(self.like.dtype)


def is_id(n: Any, settings: PolicySettings) -> Any:
    """Whether a category with `n` values is too large to be one-hot. `n` may be an array."""
    return (n > _MOST_ONE_HOT) & (settings.observer_version > 1)


def _ids_among(categories: Mapping[str, list[tuple[int, int]]], settings: PolicySettings) -> tuple[Id, ...]:
    ids, first_row = [], 1
    for path, entries in categories.items():
        for entry, (start, n) in enumerate(entries):
            if is_id(n, settings):
                ids.append(Id(path, entry, start, n, first_row))
                first_row += n
    return tuple(ids)


def ordered_leaves(observations: Observations, settings: PolicySettings) -> dict[str, Any]:
    """The leaves in the order in which networks read them."""
    return observations.leaves if settings.observer_version == 1 else observations.by_name()


def intensity_range(space: Box) -> tuple[float, float]:
    """The values of an image that count as black and as white."""
    low, high = float(space.low.min()), float(space.high.max())
    return (low, high) if 0 < high - low < 1e9 else (0.0, 1.0)
