"""A compiled environment as one CUDA kernel, in which a thread chooses an action for one copy, steps it and resets it.

The code is the CPU's own: the user's functions, `kernels/driver.py` around them, and the choice of an action.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import FunctionType
from typing import Any
from unittest import mock

import numpy as np
import torch
from numba import cuda, typeof, types
from numba.core import event
from numba.np import arrayobj
from torch import Tensor

from tropism import seeding
from tropism.capture.trees import mapped
from tropism.envs.backends.compiled import NativeBatch
from tropism.envs.compiled.checks import CheckingIntegers
from tropism.envs.compiled.functions import Copier
from tropism.gpu import generator
from tropism.kernels.acting import Head, choose_rows
from tropism.kernels.driver import FAULT, GOING, STEP, TERMINATED, params_reader
from tropism.kernels.env_arrays import Units, decode
from tropism.kernels.pcg import WORDS

with mock.patch.object(np, "row_stack", lambda arrays: None, create=True):  # it asks for what NumPy 2.5 has dropped
    import_module("numba.cuda.np.arrayobj")

_THREADS = 32  # in a block. Few, so that some thousands of copies are spread over all of a GPU's processors
_UNSET: Any = None
drive = HEAD = UNITS = ACTION_SIZE = LAST_SIZE = LOGITS = MASKS = _UNSET
_episode_seed = seeding.mix


def _advance(t: int, key: int, limit: int, params: Any, outputs: Any, noise: Any, envs: Any, out: Any) -> None:
    """Step t of `rollouts.Steps`, from the network's outputs. It is a template: `source` fills in the names above."""
    b = cuda.grid(1)
    if b >= len(outputs) or envs.faults[b]:
        return
    envs.faults[b] = True  # an exception ends the thread where it is, and leaves this set
    chances, action = cuda.local.array(LOGITS, np.float64), cuda.local.array(ACTION_SIZE, np.float64)
    last, last_words = cuda.local.array(LAST_SIZE, np.float64), cuda.local.array(WORDS, np.int64)
    raw, log_prob = out.last_action[t + 1][b : b + 1], out.log_probs[t][b : b + 1]
    choose_rows(HEAD, outputs[b : b + 1], out.legal[t][b : b + MASKS], noise[b : b + 1], raw, log_prob, chances)
    for j in range(ACTION_SIZE):
        action[j] = decode(UNITS, j, raw[0, j])
    state, words, obs, legal = envs.states[b], envs.generators[b], out.obs[t + 1, b], out.legal[t + 1, b]
    seed: Any = STEP
    while True:  # the step, and then any reset
        reward, outcome = drive(seed, state, words, params, action, last, last_words, obs, legal)
        if outcome == FAULT:
            obs[:] = 0  # the network goes on reading it
            return
        if seed != STEP:
            break
        envs.elapsed[b] += 1
        envs.returns[b] += reward
        out.last_reward[t + 1, b], out.terminated[t, b] = reward, outcome == TERMINATED
        if outcome == GOING and envs.elapsed[b] < limit:
            break
        out.starts[t + 1, b], out.returns[t, b], out.lengths[t, b] = True, envs.returns[b], envs.elapsed[b]
        for j in range(len(obs)):
            out.final_obs[t, b, j] = obs[j]
        for j in range(len(legal)):
            out.final_legal[t, b, j] = legal[j]
        seed = np.int64(_episode_seed(np.uint64(key), np.uint64(b), np.uint64(envs.begun[b])))
        envs.begun[b] += 1
        envs.elapsed[b], envs.returns[b] = 0, 0.0
    envs.faults[b] = False


def source(batch: NativeBatch, head: Head, units: Units, params_at: Any, generator_at: Any) -> Any:
    """The kernel's function, with all that it calls as device functions. The last two make `params` and `rng`."""
    definition, copy = batch.definition, Copier(cuda.jit(device=True))
    helpers = {"carray": _as_it_is, "seed_words": generator.seed_words, "generator_at": generator_at}
    names = {
        "drive": batch.program.driver(batch.program.functions, params_at=params_at, **helpers),
        "HEAD": head,
        "UNITS": units,
        "ACTION_SIZE": definition.actions.size,
        "LAST_SIZE": int(definition.state_size) + definition.actions.size,
        "LOGITS": max(definition.actions.logits, 1),
        "MASKS": int(definition.mask_size > 0),
    }
    return copy(FunctionType(_advance.__code__, globals() | names)).py_func


def _as_it_is(array: Any, size: int, dtype: Any = None) -> Any:
    """The CPU's driver is given pointers, and makes arrays of them."""
    return array


class Kernel:
    """Compiled for the types of some `arguments`. Calls go to PyTorch's current stream, so that a graph holds them."""

    def __init__(self, batch: NativeBatch, head: Head, units: Units, arguments: tuple) -> None:
        params_at = params_reader(typeof(batch.params.as_tuple()), batch.params.layout)
        kinds = [*map(_type_of, arguments)]
        kinds[3] = types.CPointer(types.uint8)  # the parameters' record
        with event.trigger_event("numba:compiler_lock"), _like_the_cpu(batch.program.files):
            self._kernel = cuda.jit(types.void(*kinds))(source(batch, head, units, params_at, _generator_at()))

    def __call__(self, t: int, key: int, limit: int, params: Tensor, *rest: Any) -> None:
        stream = torch.get_device_module(params.device).current_stream(params.device).cuda_stream
        arrays = mapped(lambda x: cuda.as_cuda_array(x, sync=False), Tensor, rest)
        with mock.patch.object(cuda.config, "CUDA_LOW_OCCUPANCY_WARNINGS", False):
            configured = self._kernel[-(-len(rest[0]) // _THREADS), _THREADS, cuda.external_stream(stream)]
        configured(t, key, limit, params.data_ptr(), *arrays)


def _type_of(x: Any) -> Any:
    if isinstance(x, tuple):
        return types.BaseTuple.from_types([*map(_type_of, x)], type(x))
    return typeof(torch.empty((1,) * x.ndim, dtype=x.dtype).numpy()) if isinstance(x, Tensor) else types.int64


@functools.cache
def _generator_at() -> Any:
    """Teaches the CUDA target `Generator`, as a type of its own so that no other tuple gains its methods."""
    from numba.cuda import extending
    from numba.cuda.datamodel import models

    class GeneratorType(types.NamedUniTuple):
        pass

    extending.register_model(GeneratorType)(models.UniTupleModel)
    copy = Copier(cuda.jit(device=True))
    for name in ("random", "uniform", "standard_normal", "normal", "integers"):
        method = copy(getattr(generator.Generator, name)).py_func
        extending.overload_method(GeneratorType, name)(functools.wraps(method)(lambda *_, it=method, **__: it))

    @extending.intrinsic
    def generator_at(_: Any, words: Any) -> Any:
        kind = GeneratorType(words, 1, generator.Generator)
        return kind(words), lambda context, builder, _, values: context.make_tuple(builder, kind, values)

    return generator_at


@contextmanager
def _like_the_cpu(files: set[str]) -> Iterator[None]:
    """While compiling, give the CUDA target what it lacks: checks on the code in `files`, and NumPy's arithmetic."""
    from numba.cuda import compiler, lowering, target
    from numba.cuda.np import ufunc_db

    class Checking(CheckingIntegers, lowering.CUDALower):
        def lower_expr(self, resty: Any, expr: Any) -> Any:
            is_users = self.func_ir.loc.filename in files
            return super().lower_expr(resty, expr) if is_users else lowering.CUDALower.lower_expr(self, resty, expr)

        def fail_if(self, condition: Any, cause: str) -> None:
            with self.builder.if_then(condition, likely=False):
                self.return_exception(ArithmeticError, (cause,), loc=self.loc)

        def check_fit(self, output: Any, inputs: list[Any]) -> None:
            """Where the CPU would copy an input that overlaps the output, this leaves the work to the CPU."""
            super().check_fit(output, inputs)
            for given in inputs if self.shape(output) else ():
                if self.shape(given):
                    extents = *self._extent(given), *self._extent(output)
                    self.fail_if(arrayobj.extents_may_overlap(self.context, self.builder, *extents), "overlap")

        def _extent(self, variable: Any) -> Any:
            kind = self.typeof(variable.name)
            array = self.context.make_array(kind)(self.context, self.builder, self.loadvar(variable.name))
            strides = [self.builder.extract_value(array.strides, axis) for axis in range(kind.ndim)]
            layout = kind, array, self.shape(variable), strides, array.data
            return arrayobj.get_array_memory_extents(self.context, self.builder, *layout)

    own_ufuncs = target.CUDATargetContext.get_ufunc_info

    def ufunc_info(context: Any, ufunc: Any) -> Any:
        try:
            return own_ufuncs(context, ufunc)
        except KeyError:
            loops = dict(ufunc_db.get_ufunc_info(ufunc))  # the CPU's, some of which use what NVIDIA's compiler lacks
        for code, name in ("d->d", ufunc.__name__), ("f->f", f"{ufunc.__name__}f"):
            if code in loops and (function := getattr(cuda.libdevice, name, None)):
                loops[code] = lambda context, builder, kinds, x, it=function: context.get_function(it, kinds)(
                    builder, x
                )
        return loops

    with (
        compiler.global_compiler_lock,
        mock.patch.multiple(
            target.CUDATargetContext, enable_boundscheck=True, enable_nrt=True, get_ufunc_info=ufunc_info
        ),
        mock.patch.object(compiler.CUDANativeLowering, "lowering_class", Checking),
    ):
        yield
