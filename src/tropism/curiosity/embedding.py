"""What every bonus does first: whiten observations and embed them.

Whitening makes a rarely seen feature large, and orthogonal weights keep it so through the layers. Without both,
unfamiliar states embed next to familiar ones and the bonus cannot tell them apart.
"""

import math
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from torch import Tensor, nn

from tropism.envs.pixels import image_layout
from tropism.errors import UsageError
from tropism.maths.moments import Moments
from tropism.nets.images import ImageEncoder
from tropism.nets.normalizer import Normalizer, RunningMoments, rounding_of, safe_variance
from tropism.nets.observer import is_id, ordered_leaves
from tropism.seeding import episode_seeds
from tropism.settings import Settings
from tropism.spaces import Obs, Observations

Shapes = list[tuple[int, ...]]
"""One (features,) or (C, H, W) for each leaf of the observation."""

WIDTH = 128
"""Units in each hidden layer of a bonus's networks."""

_CLIP = 5.0
_CODE_BITS = 128  # that stand for an id
_PIECE_VALUES = 2**20  # image values convolved at once on a CPU


class Whitener(nn.Module):
    """Observations [N, ...] as float tensors of running mean 0 and variance 1, clipped to 5.

    A choice is one-hot, or, if it has too many values for that, a fixed code of random bits.
    An image has a mean for each pixel but one spread for all, so that a corner that seldom changes does not outweigh
    the scene (Burda et al. 2018).
    """

    def __init__(self, space: Space, settings: Settings) -> None:
        super().__init__()
        observations = Observations(space)
        for path, padded in observations.sets.items():
            raise UsageError(
                f"curiosity cannot measure what is new in the {type(padded.space).__name__} at {path}. Train without "
                "it, or leave that part out with obs_keys."
            )
        self._leaves, self._version = ordered_leaves(observations, settings), settings.observer_version
        self._settings = settings
        self._layouts = {path: image_layout(leaf, settings.image_layout) for path, leaf in self._leaves.items()}
        blank = {path: np.zeros((0, *leaf.shape), leaf.dtype) for path, leaf in self._leaves.items()}
        self.shapes: Shapes = [tuple(self._floats(path, blank[path], "cpu").shape[1:]) for path in self._leaves]
        self.moments: Any = nn.ModuleList(map(self._statistics, self._leaves, self.shapes))

    def _statistics(self, path: str, shape: tuple[int, ...]) -> Normalizer | RunningMoments:
        """A vector of measurements is standardised as the policy's is."""
        if isinstance(leaf := self._leaves[path], Box) and not self._layouts[path] and self._version > 2:
            return Normalizer(rounding_of(leaf.dtype, shape[0]), True, self._version)
        return RunningMoments(shape)

    def _floats(self, path: str, array: np.ndarray, device: torch.device | str) -> Tensor:
        leaf, layout = self._leaves[path], self._layouts[path]
        if isinstance(leaf, Discrete | MultiDiscrete):
            sizes = np.ravel(leaf.n if isinstance(leaf, Discrete) else leaf.nvec).astype(np.int64)
            values = (array.astype(np.int64) - leaf.start).reshape(len(array), len(sizes))
            coded = is_id(sizes, self._settings)
            one_hot = _one_hot(values[:, ~coded], sizes[~coded], device)
            return torch.cat([_codes(values[:, coded], device), one_hot], 1) if coded.any() else one_hot
        x = torch.from_numpy(array.astype(np.float32)).to(device)
        if layout is None:
            return x.reshape(len(x), math.prod(leaf.shape))
        return x[:, None] if layout == "hw" else x.permute(0, 3, 1, 2) if layout == "hwc" else x

    def update(self, obs: Obs) -> None:
        for path, moments in zip(self._leaves, self.moments):
            if isinstance(moments, Normalizer):
                moments.update(Moments.of(obs[path].reshape(-1, len(moments.mean))))
            else:
                moments.update(self._floats(path, obs[path], moments.mean.device))

    def forward(self, obs: Obs) -> list[Tensor]:
        whitened = []
        for path, moments in zip(self._leaves, self.moments):
            if isinstance(moments, Normalizer):
                numbers = torch.as_tensor(obs[path].reshape(-1, len(moments.mean)), device=moments.mean.device)
                whitened.append(moments(numbers).float().clamp_(-_CLIP, _CLIP))
                continue
            variance = moments.variance.mean() if self._layouts[path] else moments.variance
            x = self._floats(path, obs[path], moments.mean.device)
            variance = safe_variance(moments.mean, variance, self._version, noise=1e-5, tiny=1e-36)  # in float32
            whitened.append(x.sub_(moments.mean).mul_(variance.rsqrt()).clamp_(-_CLIP, _CLIP))
        return whitened


def _one_hot(values: np.ndarray, sizes: np.ndarray, device: torch.device | str) -> Tensor:
    ones = torch.as_tensor(values + sizes.cumsum() - sizes, device=device).long()
    return torch.zeros(len(values), sizes.sum(), device=device).scatter_(1, ones, 1.0)


def _codes(values: np.ndarray, device: torch.device | str) -> Tensor:
    """Bits hashed from each of values [N, K], end to end, so that two values are equally unlike however near."""
    bits = episode_seeds(0, values[..., None], np.arange(_CODE_BITS)) & 1
    return torch.as_tensor(bits, dtype=torch.float32, device=device).flatten(1)


def mlp(*sizes: int, last_gain: float = math.sqrt(2)) -> nn.Sequential:
    """Orthogonal linear layers with a ReLU between each two.

    A bias starts as one more column of weights. At zero, a normalised output would ignore the input's length.
    """
    layers: list[nn.Module] = []
    for (inputs, outputs), gain in zip(pairwise(sizes), [math.sqrt(2)] * (len(sizes) - 2) + [last_gain]):
        linear = nn.Linear(inputs, outputs)
        columns = nn.init.orthogonal_(torch.empty(outputs, inputs + 1), gain)
        linear.load_state_dict({"weight": columns[:, :-1], "bias": columns[:, -1]})
        layers += [linear, nn.ReLU(inplace=True)]
    return nn.Sequential(*layers[:-1])


class Embedding(nn.Module):
    """Whitened observations to [N, curiosity_features]. Images go through the small convolutional encoder."""

    def __init__(self, shapes: Shapes, settings: Settings) -> None:
        super().__init__()
        encoders = [ImageEncoder(shape, "small", settings.bfloat16) if len(shape) == 3 else None for shape in shapes]
        inputs = sum(encoder.features if encoder else shape[0] for encoder, shape in zip(encoders, shapes))
        self.leaves = nn.ModuleList(encoder or nn.Identity() for encoder in encoders)
        self.joint = mlp(inputs, WIDTH, settings.curiosity_features)

    def forward(self, obs: list[Tensor]) -> Tensor:
        parts = [_in_pieces(encode, x) for encode, x in zip(self.leaves, obs)]
        return self.joint(parts[0] if len(parts) == 1 else torch.cat(parts, dim=1))


def _in_pieces(encode: nn.Module, x: Tensor) -> Tensor:
    """Encode images a few at a time, since a whole minibatch's activations would not stay in a CPU's cache."""
    if x.ndim < 4 or not x.is_cpu or x.numel() <= _PIECE_VALUES:
        return encode(x)
    return torch.cat([encode(piece) for piece in x.chunk(math.ceil(x.numel() / _PIECE_VALUES))])
