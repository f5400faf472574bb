"""Compiles the kernels that every tape needs, into the cache on disk. It needs no PyTorch."""

import numpy as np

from tropism.kernels.adam import adam_step
from tropism.kernels.interpreter import FIELDS, interpret, kernel_address
from tropism.kernels.two_threads import new_signals, take_part


def precompile() -> None:
    nothing = np.zeros((0, FIELDS), np.int64)
    interpret(nothing, 0)
    kernel_address(adam_step)
    take_part(nothing, np.zeros((1, 3), np.int64), new_signals())
