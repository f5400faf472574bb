"""A device for PyTorch that keeps CUDA's rules and does its arithmetic on the CPU. Importing it changes the process.

Its tensors cannot be mixed with the CPU's, or read as arrays. It counts the times that the host waits for it. While a
graph is being captured nothing runs, and a wait is an error. A replay repeats the operations on the same memory.
"""

import warnings
from contextlib import nullcontext
from functools import cache
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from tropism import devices
from tropism.capture import libraries
from tropism.randomness import Draws

libraries._LIBRARIES += (__file__.removesuffix("gpu.py"),)  # the mocks stand for PyTorch's code, and not a user's
aten = torch.ops.aten
counts = SimpleNamespace(waits=0, launches=0, replays=0)
_state = SimpleNamespace(capturing=None, sync_debug=0, generator=torch.Generator().manual_seed(0))
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


class CUDAGraph:
    def __init__(self):
        self.work, self.generators = [], [_state.generator]

    def register_generator_state(self, generator):
        self.generators.append(generator)

    def capture_begin(self, pool=None, capture_error_mode="global"):
        assert _state.capturing is None
        _state.capturing = self

    def capture_end(self):
        _state.capturing = None

    def pool(self):
        return 0, id(self)

    def replay(self):
        assert _state.capturing is None
        counts.replays += 1
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
            for each in self.work:
                each()


def launch(work):
    """Do it now, or whenever the graph that is being captured is replayed."""
    counts.launches += 1
    _state.capturing.work.append(work) if _state.capturing else work()


def _refuse_if_capturing():
    if _state.capturing:
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")


def _wait():
    _refuse_if_capturing()
    counts.waits += 1
    if _state.sync_debug:
        warnings.warn("called a synchronizing CUDA operation", stacklevel=1)


class _Module(_DummyBackendModule):
    """Its `torch.cuda`."""

    CUDAGraph = CUDAGraph

    def Stream(self, device=None):
        return SimpleNamespace(wait_stream=lambda other: None, cuda_stream=0)

    current_stream = Stream

    def stream(self, stream):
        return nullcontext()

    device = stream

    def get_sync_debug_mode(self):
        return _state.sync_debug

    def set_sync_debug_mode(self, mode):
        _state.sync_debug = mode

    def get_rng_state(self, device=None):
        _refuse_if_capturing()
        return _state.generator.get_state()

    def set_rng_state(self, state, device=None):
        _refuse_if_capturing()
        _state.generator.set_state(state)

    def mem_get_info(self, device=None):
        return 1 << 30, 80 << 30

    def empty_cache(self):
        _wait()

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]


_setup_privateuseone_for_python_backend("mock", _Module())
DEVICE = torch.device("mock", 0)


def _view(empty, storage, like):
    layout = like.storage_offset(), like.shape, like.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, empty, storage, *layout)


def _on_device(x):
    """The same memory, as the device's."""
    memory = x.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), DEVICE, memory.nbytes())
    storage.memory = memory
    return _view(torch._C._acc.create_empty_tensor((0,), x.dtype), storage, x)


def _on_host(x):
    return x if x.is_cpu else _view(torch.empty(0, dtype=x.dtype), x.untyped_storage().memory, x)


def _plainly(function):
    def kernel(*args, **kwargs):
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
            return function(*args, **kwargs)

    return kernel


def _spoilt(x):
    """Memory that nothing has written yet."""
    if x.numel():
        x.untyped_storage().fill_(255 if x.is_floating_point() else 0)
    return x


def _empty(size, **options):
    return _on_device(
        _spoilt(torch.empty(size, dtype=options.get("dtype"), memory_format=options.get("memory_format")))
    )


def _empty_strided(size, stride, **options):
    return _on_device(_spoilt(torch.empty_strided(size, stride, dtype=options.get("dtype"))))


def _resize(x, size, memory_format=None):
    if x.shape != tuple(size):
        fresh = _empty(size, dtype=x.dtype, memory_format=memory_format)
        _view(x, fresh.untyped_storage(), fresh)
    return x


def _copy(source, target, non_blocking=False):
    if source.is_cpu or target.is_cpu:
        _refuse_if_capturing() if non_blocking and hasattr(source.untyped_storage(), "pinned") else _wait()
    to, given = _on_host(target), _on_host(source)
    launch(lambda: to.copy_(given))
    return target


def _pin_memory(x):
    copy = x.clone()
    copy.untyped_storage().pinned = True
    return copy


def _convolution_backward(d, x, weight, *options):
    return _operation(aten.convolution_backward.default, d, x, weight, [len(weight)], *options)


def _gru_cell(driven, recurrent, h, input_bias=0, hidden_bias=0):
    (r, z, n), (hr, hz, hn) = (driven + input_bias).chunk(3, 1), (recurrent + hidden_bias).chunk(3, 1)
    return torch.lerp((n + (r + hr).sigmoid() * hn).tanh(), h, (z + hz).sigmoid()), h.detach()


def _lstm_cell(driven, recurrent, c, input_bias=0, hidden_bias=0):
    write, forget, candidate, read = (driven + input_bias + recurrent + hidden_bias).chunk(4, 1)
    c = forget.sigmoid() * c + write.sigmoid() * candidate.tanh()
    return read.sigmoid() * c.tanh(), c, c.detach()


@cache
def _outputs(operation):
    return [(n, each.name) for n, each in enumerate(operation._schema.arguments) if each.alias_info]


def _operation(operation, *args, **kwargs):
    name, tensors = operation.overloadpacket.__name__, [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    indices = [x for x in args[1] if x is not None] if name in ("index", "_index_put_impl_") else None
    if indices is None and any(x.is_cpu and x.ndim for x in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got the CPU's too")
    if indices is not None and args[0].is_cpu:
        raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
    if "index" in name and args[0].dtype in (torch.uint16, torch.uint32, torch.uint64):
        raise NotImplementedError(f"{name} is not implemented for {args[0].dtype}")
    waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
    if waits if indices is None else any(x.is_cpu or x.dtype == torch.bool for x in indices):
        _wait()
    written = [args[n] if n < len(args) else kwargs[key] for n, key in _outputs(operation)]
    views = {
        id(x): x.clone() if x.is_cpu else _on_host(x) for x in tensors
    }  # a number of the host's is passed by value
    args, kwargs = tree_map_only(Tensor, lambda x: views[id(x)], (args, kwargs))
    kwargs |= {"device": "cpu"} if "device" in kwargs else {}
    graph, generator = _state.capturing, None
    if any(each.name == "generator" for each in operation._schema.arguments):
        generator = kwargs["generator"] = kwargs.get("generator") or _state.generator
    if graph and generator and generator not in graph.generators:
        raise RuntimeError("Attempt to increase offset for a CUDA generator not in capture mode.")
    counts.launches += 1
    if not graph:
        result = operation(*args, **kwargs)
    else:
        before = [(views[id(x)], views[id(x)].clone()) for x in tree_leaves(written) if x.numel()]
        generator_state = generator and generator.get_state()
        statistics = [(x, x.clone()) for x in args[3:5] if x is not None] if name == "native_batch_norm" else []
        result = _for_its_shapes(operation, args, kwargs, bool(before))
        for x, values in before + statistics:
            x.copy_(values)
        if generator:
            generator.set_state(generator_state)
        graph.work.append(lambda: _again(operation, args, kwargs, None if written else result))
    if not written:
        return tree_map_only(Tensor, lambda x: _on_device(_spoilt(x) if graph else x), result)
    for x in tree_leaves(written):
        if x.shape != views[id(x)].shape:
            _view(x, _on_device(views[id(x)]).untyped_storage(), views[id(x)])
    return None if result is None else written[0] if len(written) == 1 else tuple(written)


def _for_its_shapes(operation, args, kwargs, are_known):
    if are_known and operation._schema.returns:
        return True
    with warnings.catch_warnings(action="ignore"):
        return operation(*args, **kwargs)


def _again(operation, args, kwargs, result):
    fresh = operation(*args, **kwargs)
    for x, values in zip(tree_leaves(result), tree_leaves(fresh)):
        if x is not None:
            x.copy_(values)


class _CudnnsRules(torch.autograd.Function):
    """Its recurrent layers have a gradient only in train mode, and that has no gradient of its own."""

    @staticmethod
    def forward(context, x, training):
        context.training = training
        return x.clone()

    @staticmethod
    def backward(context, d):
        if torch.is_grad_enabled() or not context.training:
            raise RuntimeError("cuDNN cannot take this backward pass of a recurrent layer")
        return d, None


def _as_in_cudnn(usual):
    def forward(layer, *args, **kwargs):
        def ruled(x):
            applies = x.device == DEVICE and x.requires_grad and torch.backends.cudnn.enabled
            return _CudnnsRules.apply(x, layer.training) if applies else x

        return tree_map_only(Tensor, ruled, usual(layer, *args, **kwargs))

    return forward


for _kind in torch.nn.RNN, torch.nn.GRU, torch.nn.LSTM:
    _kind.forward = _as_in_cudnn(_kind.forward)
_kernels, _fallback = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
_fallback.fallback(_plainly(_operation), "PrivateUse1")
_fallback.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for _name, _kernel in {
    "empty.memory_format": _empty,
    "empty_strided": _empty_strided,
    "resize_": _resize,
    "_copy_from": _copy,
    "mse_loss": lambda *args: _operation(aten.mse_loss.default, *args),  # its `out` form changes a size twice
    "convolution_overrideable": lambda *args: _operation(aten.convolution.default, *args),
    "convolution_backward_overrideable": _convolution_backward,
}.items():
    _kernels.impl(_name, _plainly(_kernel), "PrivateUse1")
for _each in (aten.as_strided.default, aten.view.default, aten._reshape_alias.default, aten.unfold.default):
    _kernels.impl(_each, _plainly(lambda *args, view=_each: view.redispatch(_CPU_KERNEL, *args)), "PrivateUse1")

Tensor.__deepcopy__ = lambda x, memo, usual=Tensor.__deepcopy__: x.clone() if x.device == DEVICE else usual(x, memo)
Tensor.pin_memory = _plainly(_pin_memory)
devices.Generator = lambda device: torch.Generator()
Draws.generator = lambda self, device: self._generators.setdefault(
    device.type, torch.Generator().manual_seed(self._seed)
)
for _cell, _kernel in {"gru": _gru_cell, "lstm": _lstm_cell}.items():  # only CUDA has these
    _kernels.impl(f"_thnn_fused_{_cell}_cell", _kernel, "AutogradPrivateUse1")
