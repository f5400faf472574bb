"""Convolutional encoders for images."""

import math

import torch
from torch import Tensor, nn

_NATURE = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # filters, kernel, stride
_NATURE_NEEDS = 36  # the shortest side that those strides leave a pixel of
_SHORTEST_HALVED = 6


class ImageEncoder(nn.Module):
    """Float images [N, C, H, W] in [0, 1] to features [N, self.features].

    "nature" is the network of Mnih et al. (2015), ending in `units`. "small" is the four 3x3 stride-2 layers of 32
    filters of Pathak et al. (2017), flattened. On images too small for Nature's strides, it too uses 3x3 layers,
    and such layers stop striding once the image is down to a few pixels.
    """

    def __init__(self, shape_chw: tuple[int, ...], kind: str, bfloat16: bool = False, units: int = 512) -> None:
        super().__init__()
        channels, height, width = shape_chw
        strided = kind == "nature" and min(height, width) >= _NATURE_NEEDS
        layers: list[nn.Module] = []
        for filters, kernel, stride in _NATURE if kind == "nature" else [(32, 3, 2)] * 4:
            padding = 0
            if not strided:
                kernel, stride, padding = 3, 2 if min(height, width) >= _SHORTEST_HALVED else 1, 1
            layers += [nn.Conv2d(channels, filters, kernel, stride, padding), nn.ReLU(inplace=True)]
            channels = filters
            height, width = ((side + 2 * padding - kernel) // stride + 1 for side in (height, width))
        self.convolutions = nn.Sequential(*layers)
        self.features = channels * height * width
        self.dense = nn.Sequential()
        if kind == "nature":
            self.dense.extend([nn.Linear(self.features, units), nn.ReLU()])
            self.features = units
        self.bfloat16_inside = bfloat16  # `bfloat16` is a method of every module
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.orthogonal_(layer.weight, math.sqrt(2))
                nn.init.zeros_(layer.bias)  # type: ignore[arg-type]

    def forward(self, images: Tensor) -> Tensor:
        if not self.bfloat16_inside or torch.compiler.is_compiling():  # an export stays in float32
            return self._encode(images)
        with torch.autocast(images.device.type, torch.bfloat16, cache_enabled=False):
            return self._encode(images).to(images.dtype)

    def _encode(self, images: Tensor) -> Tensor:
        # Channels last is the faster layout on a CPU. Permuting gives it under vmap too, unlike `memory_format`.
        images = images.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
        return self.dense(self.convolutions(images).permute(0, 2, 3, 1).flatten(1))
