"""A compiled environment as one CUDA kernel, in which a thread chooses an action for one copy, steps it and resets it.

The code is the CPU's own: the user's functions, `kernels/driver.py` around them, and the choice of an action.
"""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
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
from tropism.kernels.acting import Head, Statistics, choose_rows, normalize
from tropism.kernels.driver import FAULT, GOING, STEP, TERMINATED, params_reader
from tropism.kernels.env_arrays import Units, decode
from tropism.kernels.members import draw
from tropism.kernels.pcg import WORDS

with mock.patch.object(np, "row_stack", lambda arrays: None, create=True):  # it asks for what NumPy 2.5 has dropped
    import_module("numba.cuda.np.arrayobj")

_THREADS = 32  # in a block. Few, so that some thousands of copies are spread over all of a GPU's processors
_MOST_NEAR = 64  # numbers in a state that a thread copies, and so can keep in registers
_OURS = str(Path(seeding.__file__).parent)
_UNSET: Any = None
drive = HEAD = UNITS = ACTION_SIZE = OBS_SIZE = STATE_SIZE = NEAR_SIZE = LAST_SIZE = LOGITS = MASKS = _UNSET
_episode_seed = seeding.mix


def _advance(key: int, limit: int, params: Any, outputs: Any, noise: Any, envs: Any, now: Any, out: Any) -> None:
    """The next step of `Steps`, from the network's outputs. It is a template: `source` fills in the names above."""
    b = cuda.grid(1)
    if b >= len(outputs) or envs.faults[b]:
        return
    envs.faults[b] = True  # an exception ends the thread where it is, and leaves this set
    for j in range(outputs.shape[1]):
        if math.isnan(outputs[b, j]):
            return
    t, elapsed, total = envs.clocks[b], envs.elapsed[b] + 1, envs.returns[b]
    near, words = cuda.local.array(NEAR_SIZE, np.float64), cuda.local.array(WORDS, np.int64)
    state = envs.states[b] if NEAR_SIZE < STATE_SIZE else near
    _copy(envs.states[b], near, NEAR_SIZE)
    _copy(envs.generators[b], words, WORDS)

    drawn, raw = cuda.local.array((1, ACTION_SIZE), np.float32), cuda.local.array((1, ACTION_SIZE), np.float32)
    chances, action = cuda.local.array(LOGITS, np.float64), cuda.local.array(ACTION_SIZE, np.float64)
    for j in range(ACTION_SIZE):
        counter, is_normal = (elapsed - 1) * ACTION_SIZE + j, j >= len(HEAD.edges) - 1
        drawn[0, j] = noise[t, b, j] if envs.noise_seeds[b] < 0 else draw(envs.noise_seeds[b], counter, is_normal)
    choose_rows(HEAD, outputs[b : b + 1], now.legal[b : b + MASKS], drawn, raw, out.log_probs[t][b : b + 1], chances)
    for j in range(ACTION_SIZE):
        action[j] = decode(UNITS, j, raw[0, j])
        out.last_action[t + 1, b, j] = now.last_action[b, j] = raw[0, j]

    last, last_words = cuda.local.array(LAST_SIZE, np.float64), cuda.local.array(WORDS, np.int64)
    obs, legal = out.obs[t + 1, b], out.legal[t + 1, b]
    seed: Any = STEP
    while True:  # the step, and then any reset
        reward, outcome = drive(seed, state, words, params, action, last, last_words, obs, legal)
        if outcome == FAULT:
            return
        if seed != STEP:
            break
        total, ended = total + reward, outcome != GOING or elapsed >= limit
        out.last_reward[t + 1, b] = now.last_reward[b] = reward
        out.starts[t + 1, b] = now.starts[b] = ended
        out.terminated[t, b], out.truncated[t, b] = outcome == TERMINATED, ended and outcome == GOING
        if not ended:
            break
        out.returns[t, b], out.lengths[t, b], elapsed, total = total, elapsed, 0, 0.0
        _copy(obs, out.final_obs[t, b], OBS_SIZE)
        _copy(legal, out.final_legal[t, b], MASKS * LOGITS)
        seed = np.int64(_episode_seed(np.uint64(key), np.uint64(b), np.uint64(envs.begun[b])))
        envs.begun[b] += 1

    _copy(obs, now.obs[b], OBS_SIZE)
    _copy(legal, now.legal[b], MASKS * LOGITS)
    if envs.limits[1] < math.inf:
        mean, scale, tail = envs.statistics[0], envs.statistics[1], envs.statistics[2]
        statistics = Statistics(mean, scale, tail, envs.limits[0], envs.limits[1], (0.0, 1.0))
        normalize(statistics, now.obs[b : b + 1, :OBS_SIZE], now.normalized[b : b + 1])
    _copy(near, envs.states[b], NEAR_SIZE * (NEAR_SIZE == STATE_SIZE))
    _copy(words, envs.generators[b], WORDS)
    envs.clocks[b], envs.elapsed[b], envs.returns[b], envs.faults[b] = t + 1, elapsed, total, False


def _copy(source: Any, target: Any, count: int) -> None:
    for j in range(count):
        target[j] = source[j]


def source(batch: NativeBatch, head: Head, units: Units, **helpers: Any) -> Any:
    """The kernel's function, with all that it calls as device functions. `helpers` replace the CPU's driver's."""
    definition, copy = batch.definition, Copier(cuda.jit(device=True))
    state_size = int(definition.state_size)
    names = {
        "drive": batch.program.driver(batch.program.functions, seed_words=generator.seed_words, **helpers),
        "HEAD": head,
        "UNITS": units,
        "ACTION_SIZE": definition.actions.size,
        "OBS_SIZE": definition.obs_size,
        "STATE_SIZE": state_size,
        "NEAR_SIZE": state_size if state_size <= _MOST_NEAR else 1,
        "LAST_SIZE": state_size + definition.actions.size,
        "LOGITS": max(definition.actions.logits, 1),
        "MASKS": int(definition.mask_size > 0),
    }
    return copy(FunctionType(_advance.__code__, globals() | names)).py_func


class Kernel:
    """Compiled for the types of some `arguments`. Calls go to PyTorch's current stream, so that a graph holds them."""

    def __init__(self, batch: NativeBatch, head: Head, units: Units, arguments: tuple) -> None:
        params_at = params_reader(typeof(batch.params.as_tuple()), batch.params.layout)
        kinds = [*map(_type_of, arguments)]
        kinds[2] = types.CPointer(types.uint8)  # the parameters' record
        with event.trigger_event("numba:compiler_lock"), _like_the_cpu(batch.program.files):
            function = source(batch, head, units, params_at=params_at, generator_at=_generator_at(), carray=_carray())
            self._kernel = cuda.jit(types.void(*kinds))(function)

    def __call__(self, key: int, limit: int, params: Tensor, *rest: Any) -> None:
        stream = torch.get_device_module(params.device).current_stream(params.device).cuda_stream
        arrays = mapped(lambda x: cuda.as_cuda_array(x, sync=False), Tensor, rest)
        with mock.patch.object(cuda.config, "CUDA_LOW_OCCUPANCY_WARNINGS", False):
            configured = self._kernel[-(-len(rest[0]) // _THREADS), _THREADS, cuda.external_stream(stream)]
        configured(key, limit, params.data_ptr(), *arrays)


def _type_of(x: Any) -> Any:
    if isinstance(x, tuple):
        return types.BaseTuple.from_types([*map(_type_of, x)], type(x))
    return typeof(torch.empty((1,) * x.ndim, dtype=x.dtype).numpy()) if isinstance(x, Tensor) else types.int64


@functools.cache
def _carray() -> Any:
    """The CPU's driver makes arrays of pointers. Here it is given arrays, and this makes their length a constant.

    They have no owner either, so the compiler drops most checks of bounds and all counting of references.
    """
    from numba.cuda import extending

    @extending.intrinsic
    def carray(_: Any, array: Any, size: Any, dtype: Any = types.none) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            kind = signature.return_type
            given, made = (
                context.make_array(kind)(context, builder, values[0]),
                context.make_array(kind)(context, builder),
            )
            step = context.get_constant(types.intp, context.get_abi_sizeof(context.get_data_type(kind.dtype)))
            arrayobj.populate_array(made, given.data, [values[1]], [step], step, meminfo=None)
            return made._getvalue()

        return array(array, types.intp, dtype), emit

    return carray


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
        def lower(self) -> None:
            """Our own code allocates nothing and stays in bounds. Guarding it too would slow every step."""
            file = self.func_ir.loc.filename
            is_guarded = file in files or not file.startswith(_OURS)
            with mock.patch.multiple(target.CUDATargetContext, enable_boundscheck=is_guarded, enable_nrt=is_guarded):
                super().lower()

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
