"""Classic control compiled with Numba, step for step the same as Gymnasium's own."""

from tropism.envs.native.batch import NativeBatch

__all__ = ["NativeBatch"]
