"""Compiles CUDA C, and launches it on PyTorch's current stream."""

from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import torch


class Chip(NamedTuple):
    capability: int  # 90 for an H100
    processors: int
    shared_bytes: int  # the most for one block


def _result(returned: tuple) -> Any:
    status, *values = returned
    if status:
        raise RuntimeError(f"CUDA gave {status!r}")
    return values[0] if values else None


@cache
def chip_of(device: torch.device) -> Chip:
    found: Any = torch.cuda.get_device_properties(device)
    return Chip(10 * found.major + found.minor, found.multi_processor_count, found.shared_memory_per_block_optin)


def compiled(source: str, capability: int) -> bytes:
    """Machine code. This needs no GPU."""
    nvrtc = import_module("cuda.bindings.nvrtc")
    program = _result(nvrtc.nvrtcCreateProgram(source.encode(), b"tiles.cu", 0, [], []))
    try:
        if nvrtc.nvrtcCompileProgram(program, 1, [f"--gpu-architecture=sm_{capability}".encode()])[0]:
            log = b" " * _result(nvrtc.nvrtcGetProgramLogSize(program))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(log.decode())
        code = b" " * _result(nvrtc.nvrtcGetCUBINSize(program))
        _result(nvrtc.nvrtcGetCUBIN(program, code))
        return code
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@cache
class Kernel:
    """The function `tiles` of some source. Its one argument has the number of tiles, and then addresses."""

    def __init__(self, source: str, threads: int, shared_bytes: int, device: torch.device) -> None:
        self._driver = driver = import_module("cuda.bindings.driver")
        self._threads, self._shared_bytes, self._device, chip = threads, shared_bytes, device, chip_of(device)
        module = _result(driver.cuModuleLoadData(compiled(source, chip.capability)))
        self._function = _result(driver.cuModuleGetFunction(module, b"tiles"))
        allowance = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _result(driver.cuFuncSetAttribute(self._function, allowance, shared_bytes))
        at_once = _result(driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(self._function, threads, shared_bytes))
        self.most_blocks: int = at_once * chip.processors

    def __call__(self, blocks: int, tiles: int, *tensors: torch.Tensor) -> None:
        structure = np.array([tiles, *(x.data_ptr() for x in tensors)], np.uint64)
        arguments = np.array([structure.ctypes.data], np.uint64)
        stream, sizes = torch.cuda.current_stream(self._device).cuda_stream, (blocks, 1, 1, self._threads, 1, 1)
        _result(
            self._driver.cuLaunchKernel(self._function, *sizes, self._shared_bytes, stream, arguments.ctypes.data, 0)
        )
