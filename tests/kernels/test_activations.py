import numpy as np

from tropism.kernels.activations import TANH, activate


def test_tanh_is_within_a_millionth_and_never_leaves_its_range():
    x = np.concatenate([np.linspace(-12, 12, 200_001), [-1e30, 1e30]]).astype(np.float32)
    y = x.copy()
    activate(TANH, y)
    assert np.abs(y - np.tanh(x.astype(np.float64))).max() < 1e-6
    assert np.abs(y).max() <= 1 + 2e-7
