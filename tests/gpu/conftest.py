"""These run on a GPU if there is one. If not, `tests/test_without_gpu.py` runs them on a mock, in another process."""

import os
from importlib import import_module

import pytest
import torch

IS_MOCK = "TROPISM_MOCK_GPU" in os.environ
if IS_MOCK:
    import_module("tests.gpu.mock_kernels")
    import_module("tests.gpu.mock_tiles")
elif not torch.cuda.is_available():
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def gpu():
    return "mock" if IS_MOCK else "cuda"


@pytest.fixture
def mock():
    return import_module("tests.gpu.mock_gpu") if IS_MOCK else pytest.skip("it looks inside the mock GPU")
