"""GFLOP/s of the linear layer's three matrix products, beside NumPy's BLAS, both on one thread.

Our forward pass includes the bias and the packing of the weights, and our weights' gradient includes the bias's.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from tropism.kernels import layers
from tropism.kernels.operations import LINEAR

SHAPES = ["128x4x64", "128x64x64", "128x64x6", "128x125x125", *(f"256x{2**n}x{2**n}" for n in range(7, 12))]
ROUNDS = 7


def products(rows: int, inputs: int, outputs: int) -> list[Callable[[], object]]:
    """Ours and then NumPy's, of the forward pass, the weights' gradient and the inputs' gradient."""
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((inputs + 1) * outputs, np.float32)
    layer = layers.Layer(LINEAR, inputs, outputs, len(weights))
    net = layers.make_net([layer], inputs, rows, weights, np.zeros_like(weights))
    rng.standard_normal(dtype=np.float32, out=net.work)
    w = weights[:-outputs].reshape(outputs, inputs)
    x, d = (rng.standard_normal((rows, units), np.float32) for units in (inputs, outputs))
    return [
        partial(layers.forward, net, rows, True),
        partial(np.matmul, x, w.T, np.empty_like(d)),
        partial(layers.backward, net, rows, True, False),
        partial(np.matmul, d.T, x, np.empty_like(w)),
        partial(layers.backward, net, rows, False, True),
        partial(np.matmul, d, w, np.empty_like(x)),
    ]


def seconds(product: Callable[[], object], repeats: int) -> float:
    start = time.thread_time()
    for _ in range(repeats):
        product()
    return (time.thread_time() - start) / repeats


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=SHAPES, help="rows, inputs and outputs, such as 256x512x512")
    shapes = parser.parse_args().shapes
    print("| rows x in x out | forward | BLAS | weights' gradient | BLAS | inputs' gradient | BLAS |")
    print("| --- " * 7 + "|")
    for shape in shapes:
        rows, inputs, outputs = map(int, shape.split("x"))
        operations, calls = 2 * rows * inputs * outputs, products(rows, inputs, outputs)
        repeats = min(1 + 10**8 // operations, 1000)
        with threadpool_limits(1):
            best = np.min([[seconds(call, repeats) for call in calls] for _ in range(ROUNDS)], axis=0)
        print(f"| {shape} |", *(f"{operations / each / 1e9:.0f} |" for each in best))


if __name__ == "__main__":
    main()
