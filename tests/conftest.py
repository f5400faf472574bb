import pytest
import torch


@pytest.fixture(autouse=True, scope="session")
def _one_thread():
    """The tests run side by side, on networks too small for a second thread."""
    torch.set_num_threads(1)
