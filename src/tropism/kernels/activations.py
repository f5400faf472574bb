"""Nonlinearities in a form that vectorises."""

import numpy as np
from numpy import float32

from tropism.kernels.jit import inlined, lean

TANH, RELU, LEAKY_RELU = range(3)
LEAK = float32(0.01)


@inlined
def tanh(x: float32) -> float32:
    """The (13, 6) minimax rational approximation that Eigen uses. It is within 1e-6, and many times libm's speed."""
    x = min(max(x, float32(-7.905311)), float32(7.905311))
    s = x * x
    p = s * float32(-2.76076847742355e-16) + float32(2.00018790482477e-13)
    p = s * p + float32(-8.60467152213735e-11)
    p = s * p + float32(5.12229709037114e-08)
    p = s * p + float32(1.48572235717979e-05)
    p = s * p + float32(6.37261928875436e-04)
    p = s * p + float32(4.89352455891786e-03)
    q = s * float32(1.19825839466702e-06) + float32(1.18534705686654e-04)
    q = s * q + float32(2.26843463243900e-03)
    q = s * q + float32(4.89352518554385e-03)
    return x * p / q


@inlined
def sigmoid(x: float32) -> float32:
    return float32(0.5) + float32(0.5) * tanh(float32(0.5) * x)


@lean
def activate(code: int, x: np.ndarray) -> None:
    """Apply a nonlinearity to a vector, in place."""
    if code == TANH:
        for i in range(len(x)):
            x[i] = tanh(x[i])
    else:
        leak = LEAK if code == LEAKY_RELU else float32(0)
        for i in range(len(x)):
            x[i] = x[i] if x[i] > 0 else leak * x[i]
