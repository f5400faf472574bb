"""From raw observations to what a network can take. Nothing here is learned by gradient."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiBinary
from torch import Tensor, nn

from tropism.envs.pixels import image_layout
from tropism.maths.moments import Moments
from tropism.nets.items import MOST_ONE_HOT, ItemObserver
from tropism.nets.lookup import Id
from tropism.nets.normalizer import ImageNormalizer, Normalizer, moments_of, rounding_of
from tropism.padding import moderate_samples
from tropism.settings.policy import PolicySettings
from tropism.spaces import Obs, Observations

VECTOR, NORMALIZED, NORMALIZED_REWARD = "(vector)", "(normalized)", "(normalized reward)"
"""Leaves that may come with the others, already worked out: `vector`'s result, the numbers, and the last reward."""

_IMAGES_COUNTED = 64  # in an update of their statistics. Neighbouring frames are much alike
_FARTHEST_PIXEL = 100.0  # deviations. Small things on a plain background lie far out, and must still differ


class Observer(nn.Module):
    """Sorts a space's leaves into numbers (normalised), bits, categories (one-hot) and images (scaled to [0, 1]).

    A large category is an id: it is passed on as the number of a row, for a `Lookup`. Each table of a Sequence or a
    Graph has an observer of its own, in `items`.
    """

    like: Tensor

    def __init__(self, space: Space, settings: PolicySettings) -> None:
        super().__init__()
        self.observations = Observations(space, settings.max_items)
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
        leaves, version = self.observations.leaves, settings.observer_version
        rounding = np.concatenate([[], *(rounding_of(leaves[path].dtype, n) for path, n in self.numbers.items())])
        self.normalizer = Normalizer(
            rounding, settings.normalize_obs, version, settings.fixed_obs_clip, settings.balance_obs
        )
        self.raw_for_modules = not (settings.normalize_obs and settings.normalize_module_obs)
        # Images of measurements, as opposed to bytes. Their bounds need not say how large their values are.
        self._measured = [path for path in self.images if version > 2 and leaves[path].dtype not in (np.uint8, bool)]
        self.channel_normalizers: nn.ModuleList | None = None  # one for each of those
        if self._measured and settings.normalize_obs and not (settings.normalize_images or self.normalizer.fixed):
            channels = [(leaves[path].dtype, self._pixels(path, leaves[path].low).shape[1]) for path in self._measured]
            self.channel_normalizers = nn.ModuleList(Normalizer(rounding_of(*each), True, version) for each in channels)
        self.reward_normalizer: Normalizer | None = None
        if settings.core != "none" and settings.reward_input and version > 2:
            self.reward_normalizer = Normalizer(rounding_of(np.float32, 1), True, version)
        self.image_normalizers: nn.ModuleList | None = None  # one for each image
        if settings.normalize_images and self.images:
            shapes = [self.observations.leaves[path].shape for path in self.images]
            self.image_normalizers = nn.ModuleList(ImageNormalizer(shape) for shape in shapes)
        self.items: list[ItemObserver] = [ItemObserver(table, settings) for table in self.observations.tables]
        for number, items in enumerate(self.items):
            self.add_module(f"items_{number}", items)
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
        if VECTOR in obs and ids == self.ids:
            return obs[VECTOR].reshape(-1, self.vector_size)
        parts = [self._rows(obs, each) for each in ids]
        parts += [self._normalized(obs)] if self.numbers else []
        parts += [obs[path].reshape(-1, size).to(self.like.dtype) for path, size in self.bits.items()]
        for path, entries in self.categories.items():
            for column, (start, n) in zip(obs[path].reshape(-1, len(entries)).long().unbind(1), entries):
                if n <= MOST_ONE_HOT or not ids:
                    values = torch.arange(start, start + n, device=column.device)
                    parts.append((column[:, None] == values).to(self.like.dtype))
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    def with_normalized(self, obs: Mapping[str, Tensor], batch: Sequence[int]) -> dict[str, Tensor]:
        """With the leaf `NORMALIZED` if there is anything to normalise, so that no network needs float64."""
        if not (self.numbers and self.normalizer.enabled):
            return dict(obs)
        return {**obs, NORMALIZED: self._normalized(obs).view(*batch, -1)}

    def image(self, obs: Mapping[str, Tensor], path: str) -> Tensor:
        """A copy of one image leaf, as float32 in [0, 1] and in its own layout."""
        low, high = self._ranges[path]
        image = obs[path].to(self.like.dtype, copy=True)  # then in place: fresh memory costs more than the arithmetic
        return (image.sub_(low) if low else image).mul_(1 / (high - low))

    def normalized_images(self, obs: Mapping[str, Tensor]) -> list[Tensor]:
        """What the built-in encoder gets: every image, normalised if the settings say so."""
        images = [self._standardized_image(obs, path) for path in self.images]
        return [normalize(x) for normalize, x in zip(self.image_normalizers or (), images)] or images

    def _standardized_image(self, obs: Mapping[str, Tensor], path: str) -> Tensor:
        if self.channel_normalizers is None or path not in self._measured:
            return self.image(obs, path)
        normalizer: Any = self.channel_normalizers[self._measured.index(path)]
        shape, x = (-1, 1, 1) if self.images[path] == "chw" else (-1,), obs[path]
        dtype = torch.float64 if x.element_size() == 8 else torch.float32
        mean, scale = (each.to(dtype).reshape(shape) for each in (normalizer.mean, 1 / normalizer.deviation()))
        return ((x.to(dtype) - mean) * scale).clamp(-_FARTHEST_PIXEL, _FARTHEST_PIXEL).to(self.like.dtype)

    def _pixels(self, path: str, images: np.ndarray) -> np.ndarray:
        """Any number of images as [pixels, channels]."""
        if self.images[path] == "chw":
            images = images.swapaxes(-3, -2).swapaxes(-2, -1)
        return images.reshape(-1, 1 if self.images[path] == "hw" else images.shape[-1])

    def nested(self, obs: Mapping[str, Tensor]) -> Any:
        """What a user's module gets: the space's own structure and shapes, [N, *shape], with categories as int64."""
        return self.observations.nest(self.for_module(obs))

    def for_module(self, obs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The same, by path."""
        as_given = [*self.bits, *([*self.numbers, *self._measured] if self.raw_for_modules else ())]
        leaves = {path: obs[path].to(self.like.dtype, copy=True) for path in as_given}  # a module may work in place
        leaves |= {path: self._standardized_image(obs, path) for path in self.images if path not in leaves}
        leaves |= {path: obs[path].long() for path in self.categories}
        if self.numbers and not self.raw_for_modules:
            numbers = self._normalized(obs).clone()
            parts = numbers.split(list(self.numbers.values()), 1) if len(self.numbers) > 1 else [numbers]
            leaves |= {path: part.reshape(obs[path].shape) for path, part in zip(self.numbers, parts)}
        for items in self.items:
            leaves |= items.for_module(obs, self.like.dtype, self.raw_for_modules)
        return leaves

    def raw_numbers(self, obs: Obs) -> np.ndarray:
        """The leaves that get normalised, side by side, as [N, size]. Leading dimensions are merged."""
        parts = [obs[path].reshape(-1, size) for path, size in self.numbers.items()]
        return np.concatenate(parts, 1) if len(parts) > 1 else parts[0]

    @property
    def lacks_statistics(self) -> bool:
        """Whether it standardises observations, and has yet to be given any."""
        if self.numbers and self.normalizer.enabled:
            return not self.normalizer.count
        if in_use := [items.normalizer for items in self.items if items.normalizer.enabled]:
            return not any(normalizer.count for normalizer in in_use)
        return self.channel_normalizers is not None and not self.channel_normalizers[0].count

    def samples(self, obs: Obs, rewards: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """The rows that these observations and rewards give each `Normalizer` that is in use, by its name."""
        found = {"normalizer": self.raw_numbers(obs)} if self.numbers and self.normalizer.enabled else {}
        for number, path in enumerate(self._measured if self.channel_normalizers else ()):
            found[f"channel_normalizers.{number}"] = self._pixels(path, self._some_frames(obs, path))
        for number, items in enumerate(self.items):
            if items.normalizer.enabled:
                found[f"items_{number}.normalizer"] = items.raw_numbers(obs)[obs[items.table.mask]]
        if self.reward_normalizer is not None and rewards is not None:
            found["reward_normalizer"] = rewards.reshape(-1, 1)
        return {name: rows for name, rows in found.items() if len(rows)}

    def add(self, moments: Mapping[str, Moments]) -> None:
        """Move the running statistics by the moments of some `samples`."""
        for name, fresh in moments.items():
            cast(Normalizer, self.get_submodule(name)).update(fresh)

    def update(self, obs: Obs, rewards: np.ndarray | None = None) -> None:
        """Move the running statistics by these observations and rewards."""
        self.add({name: moments_of(rows) for name, rows in self.samples(obs, rewards).items()})
        for path, normalizer in zip(self.images, self.image_normalizers or ()):
            assert isinstance(normalizer, ImageNormalizer)
            if len(frames := self._some_frames(obs, path)):
                normalizer.update(self.image({path: torch.as_tensor(frames, device=self.like.device)}, path))

    def _some_frames(self, obs: Obs, path: str) -> np.ndarray:
        frames = obs[path].reshape(-1, *self.observations.leaves[path].shape)
        return frames[np.linspace(0, len(frames) - 1, min(len(frames), _IMAGES_COUNTED), dtype=np.int64)]

    def example(self, count: int) -> dict[str, Tensor]:
        """Placeholder observations, [count, ...], for finding a module's output size."""
        obs = {}
        for path, leaf in self.observations.plain.items():
            obs[path] = np.zeros((count, *leaf.shape), leaf.dtype) + getattr(leaf, "start", 0)
        for padded in self.observations.sets.values():  # a task may never give an empty one
            obs |= padded.random(count)
        return {path: torch.as_tensor(leaf, device=self.normalizer.mean.device) for path, leaf in obs.items()}

    def random_obs(self, numbers: Tensor) -> dict[str, Tensor]:
        """An observation of moderate size for each of some numbers under 16, and always the same one."""
        found = {path: moderate_samples(leaf, 16) for path, leaf in self.observations.plain.items()}
        for padded in self.observations.sets.values():
            found |= padded.random(16)
        return {path: torch.as_tensor(leaf[numbers.numpy()], device=self.like.device) for path, leaf in found.items()}

    def _rows(self, obs: Mapping[str, Tensor], which: Id) -> Tensor:
        """An id's rows of the table, [N, 1]."""
        path, entry, start, n, first_row = which
        values = obs[path].reshape(-1, len(self.categories[path]))[:, entry, None].long() - start
        return torch.where((values >= 0) & (values < n), values + first_row, 0).to(self.like.dtype)

    def _normalized(self, obs: Mapping[str, Tensor]) -> Tensor:
        if VECTOR in obs:
            return self.vector(obs)[:, len(self.ids) :][:, : len(self.normalizer.mean)]
        if NORMALIZED in obs:
            return obs[NORMALIZED].reshape(-1, len(self.normalizer.mean))
        parts = [obs[path].reshape(-1, size) for path, size in self.numbers.items()]
        raw = torch.cat([part.double() for part in parts], 1) if len(parts) > 1 else parts[0]
        return self.normalizer(raw).to(self.like.dtype)


def is_id(n: Any, settings: PolicySettings) -> Any:
    """Whether a category with `n` values is too large to be one-hot. `n` may be an array."""
    return (n > MOST_ONE_HOT) & (settings.observer_version > 1)


def _ids_among(categories: Mapping[str, list[tuple[int, int]]], settings: PolicySettings) -> tuple[Id, ...]:
    ids, first_row = [], 1
    for path, entries in categories.items():
        for entry, (start, n) in enumerate(entries):
            if is_id(n, settings):
                ids.append(Id(path, entry, start, n, first_row))
                first_row += n
    return tuple(ids)


def ordered_leaves(observations: Observations, settings: PolicySettings) -> dict[str, Any]:
    """The plain leaves in the order in which networks read them."""
    return observations.plain if settings.observer_version == 1 else observations.by_name()


def intensity_range(space: Box) -> tuple[float, float]:
    """The values of an image that count as black and as white."""
    low, high = float(space.low.min()), float(space.high.max())
    return (low, high) if 0 < high - low < 1e9 else (0.0, 1.0)
