"""Compiles the kernels that PPO and A2C learn with, into the cache on disk. It needs no PyTorch."""

from typing import Any

import numpy as np
from numba import float64

from tropism.kernels import relay, surrogate
from tropism.kernels.acting import Head
from tropism.kernels.adam import adam_step
from tropism.kernels.layers import NO_GRADIENT, Layer, make_net
from tropism.kernels.sums import discounted_sums


def rehearse(networks: list[list[Layer]], adam: Any) -> None:
    """Run them on no steps at all. `adam` is the Numba type of the optimiser's arrays."""
    one, no_rows = np.ones((1, 1), np.float32), np.zeros(0, np.int64)
    discounted_sums(np.ones((0, 1)), np.ones((0, 1)), np.ones(1), True)
    net, head = make_net([], 1, 1, NO_GRADIENT, NO_GRADIENT), Head(no_rows, one[0], (0.0, 0.0), False)
    samples = surrogate.Samples(np.ones((1, 1), bool), one, one[0], one[0], one, np.ones(1, bool))
    loss, report = surrogate.Loss(0.2, 0.0, 0.5, False, 1.0), np.zeros(surrogate.REPORT_SIZE)
    address, signals = relay.gradient_address(surrogate.feed_forward), np.zeros(relay.SIGNALS, np.int64)
    job = relay.Job(address, net, net, head, one[0], one, samples, 1, loss, signals, no_rows, (report, report))
    relay.take_part(job, True, 0.2)
    adam_step.compile((adam, float64))  # type: ignore[attr-defined]
    for layers in networks:  # last, since by now the run has compiled their forward functions, to act with
        make_net(layers, layers[0].inputs, 1, one[0], one[0])
