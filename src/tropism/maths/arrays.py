"""The little that NumPy and PyTorch spell differently, so that one formula serves arrays, and tensors on a GPU."""

from typing import Any

import numpy as np


def as_array(x: Any) -> np.ndarray:
    return x if isinstance(x, np.ndarray) else x.numpy(force=True)


def as_float32(x: Any) -> Any:
    return x.astype(np.float32) if isinstance(x, np.ndarray) else x.float()


def as_float64(x: Any) -> Any:
    """Contiguous, and perhaps not a copy."""
    return np.ascontiguousarray(x, np.float64) if isinstance(x, np.ndarray) else x.double().contiguous()


def copied(x: Any) -> Any:
    return x.copy() if isinstance(x, np.ndarray) else x.clone()


def where(condition: Any, yes: Any, no: Any) -> Any:
    return np.where(condition, yes, no) if isinstance(yes, np.ndarray) else yes.where(condition, no)
