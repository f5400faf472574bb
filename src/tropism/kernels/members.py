"""Layer operations for one observation and one member's own weights, where there is no batch for BLAS to work on.

A member is first packed. Each hidden layer's weight is stored [in, out], so that a layer is a sum of rows, and the
rows of inputs that a ReLU has silenced are never read. Rows are padded to whole cache lines, and nothing reads the
padding's outputs. Indices are unsigned, because a loop that must allow for negative ones does not vectorise.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy import float32, uint64

from tropism.kernels.activations import LEAKY_RELU, activate
from tropism.kernels.jit import exact, kernel, lean
from tropism.kernels.noise import splitmix
from tropism.kernels.operations import LAYER_NORM, LINEAR, NORM_EPSILON
from tropism.kernels.row_programs import call_run
from tropism.kernels.vectors import LINE, inner, total

PACKED_LAYER = np.dtype([("kind", np.int64), ("outputs", np.int64), ("weights", np.int64)])
"""A kind from `operations`, its units, and where its weights begin in a packed member."""


class Layers(NamedTuple):
    operations: np.ndarray  # of `PACKED_LAYER`
    inputs: int
    outputs: int
    widest: int
    program: int = 0  # for a recorded network, the address of `row_programs.run`, and there are no operations


@exact
def padded(size: int) -> int:
    return (size + LINE - 1) // LINE * LINE


@exact
def pack(order: np.ndarray, members: np.ndarray, packed: np.ndarray) -> None:
    for i in range(len(members)):
        for j in range(len(order)):
            packed[i, j] = members[i, order[j]]


@lean
def pack_programs(
    layers: Layers, blank: np.ndarray, places: np.ndarray, members: np.ndarray, packed: np.ndarray
) -> None:
    """Each member's copy of a recorded network. Its entry places[0, k] is the member's places[1, k]."""
    for i in range(len(members)):
        for j in range(len(blank)):
            packed[i, j] = blank[j]
        for k in range(places.shape[1]):
            packed[i, places[0, k]] = members[i, places[1, k]]
        call_run(layers.program, (packed[i], blank[:0], blank[:0], True))


@exact
def workspace(layers: Layers) -> tuple[np.ndarray, np.ndarray]:
    """Room for two layers' activity, and for a list of units."""
    widest = padded(layers.widest)
    return np.empty((2, widest), float32), np.empty(widest, uint64)


@lean
def _add_rows(w: np.ndarray, start: uint64, x: np.ndarray, z: np.ndarray, active: np.ndarray) -> None:
    """z += x @ W, for the W [len(x), len(z)] that begins at w[start]. Four rows at a time spare loads of z."""
    width, count = uint64(len(z)), 0
    for i in range(len(x)):
        active[uint64(count)] = i
        count += x[i] != 0
    for k in range(count // 4):
        a, b, c, d = active[4 * k], active[4 * k + 1], active[4 * k + 2], active[4 * k + 3]
        xa, xb, xc, xd = x[a], x[b], x[c], x[d]
        a, b, c, d = start + a * width, start + b * width, start + c * width, start + d * width
        for j in range(width):
            z[j] += xa * w[a + j] + xb * w[b + j] + xc * w[c + j] + xd * w[d + j]
    for k in range(count - count % 4, count):
        xa, a = x[active[k]], start + active[k] * width
        for j in range(width):
            z[j] += xa * w[a + j]


@lean
def _layer_norm(z: np.ndarray, units: int, scale: np.ndarray, shift: np.ndarray) -> None:
    z[units:] = 0  # with the padding at zero, the sums can run over whole cache lines
    mean = total(z) / float32(units)
    for j in range(len(z)):
        z[j] -= mean
    z[units:] = 0
    inverse_std = float32(1) / np.sqrt(inner(z, z) / float32(units) + NORM_EPSILON)
    for j in range(len(z)):
        z[j] = z[j] * inverse_std * scale[j] + shift[j]


@lean
def forward(layers: Layers, w: np.ndarray, x: np.ndarray, out: np.ndarray, work: tuple[np.ndarray, np.ndarray]) -> None:
    """Fill `out` from the input vector `x`, by the packed weights `w`."""
    if layers.program:
        call_run(layers.program, (w, x, out, False))
        return
    activity, active = work
    z, side = activity[0, :0], 0  # the latest layer's padded output, in one of two rows that take turns
    for index, op in enumerate(layers.operations):
        at, width = op.weights, padded(op.outputs)
        if op.kind == LINEAR and index == len(layers.operations) - 1:  # few outputs, so it is not transposed
            for k in range(len(out)):
                out[k] = inner(x, w[at + k * len(x) :]) + w[at + len(out) * len(x) + k]
            return
        if op.kind == LINEAR:
            z, bias, side = activity[side, :width], w[at + len(x) * width :], 1 - side
            for j in range(width):
                z[j] = bias[j]
            _add_rows(w, uint64(at), x, z, active)
            x = z[: op.outputs]
        elif op.kind == LAYER_NORM:
            _layer_norm(z, op.outputs, w[at:], w[at + width :])
        elif op.kind <= LEAKY_RELU:
            activate(op.kind, z)
        else:
            raise NotImplementedError("This kind of layer has no function for one member.")
    for k in range(len(out)):
        out[k] = x[k]


@kernel
def forward_each(layers: Layers, packed: np.ndarray, members: np.ndarray, x: np.ndarray) -> np.ndarray:
    """The outputs [N, out] for x [N, in], where row i goes through the weights packed[members[i]]."""
    out, work = np.empty((len(x), layers.outputs), float32), workspace(layers)
    for i in range(len(x)):
        forward(layers, packed[members[i]], x[i], out[i], work)
    return out


@exact
def draw(seed: int, counter: int, gaussian: bool) -> float32:
    """A uniform or standard normal number that depends only on an episode's seed and a counter."""
    bits = splitmix(uint64(seed), uint64(counter))
    u, v = (bits >> uint64(40)) * 2.0**-24, (bits & uint64(0xFFFFFF)) * 2.0**-24
    return float32(math.sqrt(-2 * math.log(1 - u)) * math.cos(2 * math.pi * v) if gaussian else u)  # Box and Muller


@exact
def action_noise(seeds: np.ndarray, steps: np.ndarray, choices: int, out: np.ndarray) -> None:
    """Fill out [N, size] with the numbers behind each episode's sampled action: uniform ones, and then normal ones."""
    size = out.shape[1]
    for i in range(len(out)):
        for j in range(size):
            out[i, j] = draw(seeds[i], steps[i] * size + j, j >= choices)
