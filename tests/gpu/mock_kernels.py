"""Runs `numba-cuda`'s kernels on the mock GPU, by compiling for the CPU the code that it gives NVIDIA's compiler.

Unlike Numba's simulator, which runs the Python, this keeps the types, the checks on indices and the calling convention.
"""

import ctypes
import re
from functools import cache
from types import SimpleNamespace

import llvmlite.binding as llvm
from numba import cuda
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.cuda import codegen, dispatcher
from numba.cuda.cudadrv import driver
from torch import Tensor

from tests.gpu import mock_gpu

_C = ctypes.CDLL(None)
H100 = (9, 0)
_thread = ctypes.c_int32()
_THREAD_AT = ctypes.addressof(_thread)
_BODIES = {  # of the functions that a GPU provides. The rest of libdevice's have the C library's names
    "llvm.nvvm.read.ptx.sreg.tid.x": f"%r = load i32, ptr inttoptr (i64 {_THREAD_AT} to ptr)\nret i32 %r",
    "llvm.nvvm.read.ptx.sreg.ctaid.x": "ret i32 0",
    "llvm.nvvm.read.ptx.sreg.ntid.x": "ret i32 0",
    "NRT_MemInfo_data_fast": "%at = getelementptr i8, ptr %.1, i64 24\n%r = load ptr, ptr %at\nret ptr %r",
    "NRT_incref": "ret void",
    "NRT_decref": "ret void",
    "__nv_isnand": "%a = fcmp uno double %.1, 0.0\n%r = zext i1 %a to i32\nret i32 %r",
    "__nv_isfinited": "%d = fsub double %.1, %.1\n%a = fcmp ord double %d, 0.0\n%r = zext i1 %a to i32\nret i32 %r",
    "__nv_finitef": "%d = fsub float %.1, %.1\n%a = fcmp ord float %d, 0.0\n%r = zext i1 %a to i32\nret i32 %r",
}


def _for_the_cpu(text):
    def define(found):
        return f"define linkonce_odr {found[1]} {{\n{_BODIES[found[2]]}\n}}" if found[2] in _BODIES else found[0]

    text = re.sub(r'^declare (\S+ @"(.+?)"\(.*\)).*$', define, text, flags=re.MULTILINE)
    text = re.sub(r'@"__nv_(\w+)"', lambda found: found[0] if f"__nv_{found[1]}" in _BODIES else f'@"{found[1]}"', text)
    return re.sub(r"^target .*$", "", text.replace("llvm.nvvm.", "nvvm."), flags=re.MULTILINE)


@cache
def _compiled(kernel):
    rtsys.initialize(cpu_target.target_context)
    first, *others = (llvm.parse_assembly(_for_the_cpu(text)) for text in kernel.library.llvm_strs)
    for module in others:
        first.link_in(module)
    lacking = [each.name for each in first.functions if each.is_declaration and not each.name.startswith("llvm.")]
    assert not (lacking := [name for name in lacking if not (hasattr(_C, name) or llvm.address_of_symbol(name))]), (
        lacking
    )
    machine = llvm.Target.from_default_triple().create_target_machine(opt=0, jit=True)
    engine = llvm.create_mcjit_compiler(first, machine)
    engine.finalize_object()
    return engine, engine.get_function_address(kernel.entry_name)


def _words(kind, x):
    """An argument as a kernel takes it."""
    if isinstance(x, tuple):
        return [word for pair in zip(kind, x, strict=True) for word in _words(*pair)]
    if not isinstance(x, Tensor):
        return [x]
    assert x.is_contiguous() and x.numel() and not x.is_cpu
    assert (x.ndim, str(x.dtype)) == (kind.ndim, f"torch.{kind.dtype}")
    size = x.element_size()
    return [0, 0, x.numel(), size, x.data_ptr(), *x.shape, *(size * stride for stride in x.stride())]


def _launch(kernel, args, grid, block, stream, shared):
    words = _words(kernel.argument_types, args)
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(words))(_compiled(kernel)[1])

    def work(kept=args):
        for _thread.value in range(grid[0] * block[0]):
            function(*words)

    mock_gpu.launch(work)


dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=H100)
codegen.CUDACodeLibrary._ensure_cc = lambda library, cc: H100
dispatcher._Kernel.bind, dispatcher._Kernel.launch = lambda kernel: None, _launch
cuda.as_cuda_array, cuda.external_stream = lambda x, sync: x, lambda stream: stream
driver._to_core_stream = lambda stream: stream
