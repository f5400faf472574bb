"""PyTorch's random numbers, from a generator of a run's own in place of the one that the whole process shares.

Initialisers and users' modules ask for no generator, so `Draws` hands them one. It acts on its own thread alone.
"""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional, init
from torch.overrides import TorchFunctionMode


def _functions(owner: Any, names: str) -> set[Any]:
    return {getattr(owner, name) for name in names.split()}


_DROPOUTS = "dropout alpha_dropout feature_alpha_dropout rrelu"
_LIKE = _functions(torch, "rand_like randn_like randint_like")
_TAKE_A_GENERATOR = {
    *_functions(torch, "rand randn randint randperm normal bernoulli multinomial poisson binomial"),
    *_functions(torch, "_standard_gamma _sample_dirichlet"),  # behind torch.distributions
    *_functions(Tensor, "uniform_ normal_ bernoulli bernoulli_ multinomial random_"),
    *_functions(Tensor, "exponential_ cauchy_ geometric_ log_normal_"),
    *_functions(init, "uniform_ normal_ kaiming_uniform_"),  # the other initialisers call a tensor's methods
    *(_LIKE if hasattr(torch.ops.aten.rand_like, "generator") else ()),
}
_MAY_DRAW = {
    *_TAKE_A_GENERATOR,
    *_LIKE,
    *_functions(functional, f"{_DROPOUTS} dropout1d dropout2d dropout3d gumbel_softmax"),
    *_functions(functional, "multi_head_attention_forward scaled_dot_product_attention"),
    *_functions(torch, f"{_DROPOUTS} feature_dropout lstm gru rnn_tanh rnn_relu"),
}
_RECURRENT = _functions(torch, "lstm gru rnn_tanh rnn_relu")
_CERTAIN_LAYERS = {
    f"torch.nn.modules.{name}" for name in ("activation", "container", "conv", "flatten", "linear", "normalization")
}
_HANDLES_THE_GENERATOR = re.compile("checkpoint|_rng|manual_seed")

_shared_generator = threading.RLock()
_thread = threading.local()


class Draws(TorchFunctionMode):
    """While entered, what this thread draws without naming a generator follows from `seed`."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed, self._generators = seed, {"cpu": torch.Generator().manual_seed(seed)}

    def __enter__(self) -> "Draws":
        vars(_thread).setdefault("entered", []).append(self)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        _thread.entered.pop()
        super().__exit__(*error)

    def state(self) -> dict[str, Tensor]:
        return {kind: generator.get_state() for kind, generator in self._generators.items()}

    def restore(self, state: dict[str, Tensor], device: torch.device) -> None:
        for kind in state.keys() & {"cpu", device.type}:
            self.generator(torch.device(kind)).set_state(state[kind])

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function not in _MAY_DRAW or getattr(_thread, "paused", False) or kwargs.get("generator") is not None:
            return function(*args, **kwargs)
        if _in_force() not in (None, self):  # one that was entered later has lent its own
            return function(*args, **kwargs)
        device = torch.device(kwargs.get("device") or next((x.device for x in args if isinstance(x, Tensor)), "cpu"))
        if device.type == "meta" or _is_certain(function, args, kwargs):
            return function(*args, **kwargs)
        _thread.calls = calls() + 1
        generator = self.generator(device)
        if function in _TAKE_A_GENERATOR and not any(isinstance(x, torch.Generator | None) for x in args):
            return function(*args, **kwargs | {"generator": generator})
        if function is functional.dropout and kwargs["p"] < 1:
            kept = torch.empty_like(args[0]).bernoulli_(1 - kwargs["p"], generator=generator).div_(1 - kwargs["p"])
            return args[0].mul_(kept) if kwargs["inplace"] else args[0] * kept
        with self.lent(device):
            return function(*args, **kwargs)

    @contextmanager
    def lent(self, device: torch.device) -> Iterator[None]:
        """The last resort, for what takes no generator: lend this one's state to the shared one, a thread at a time."""
        module, generator = torch.get_device_module(device), self.generator(device)
        read, write = (torch.get_rng_state, torch.set_rng_state)
        if device.type != "cpu":
            read, write = (
                lambda: module.get_rng_state(device),
                lambda new_state: module.set_rng_state(new_state, device),
            )
        with _shared_generator:
            outside = read()
            write(generator.get_state())
            try:
                yield
            finally:
                generator.set_state(read())
                write(outside)

    def generator(self, device: torch.device) -> torch.Generator:
        if device.type not in self._generators:
            self._generators[device.type] = torch.Generator(device).manual_seed(self._seed)
        return self._generators[device.type]


def _is_certain(function: Callable, args: tuple, kwargs: dict[str, Any]) -> bool:
    """Whether a function that can draw has been told not to: it is in eval mode, or its dropout is 0."""
    if function in _RECURRENT:  # (..., num_layers, dropout, train, ...)
        dropout = next(index for index, value in enumerate(args) if isinstance(value, float))
        return not (args[dropout] and args[dropout + 1])
    if function is functional.scaled_dot_product_attention:
        return not kwargs.get("dropout_p", args[4] if len(args) > 4 else 0.0)
    if function is functional.multi_head_attention_forward and len(args) > 10 and not args[10]:  # dropout_p
        return True
    return kwargs.get("training") is False or (function is functional.dropout and kwargs["p"] == 0)


def _in_force() -> Draws | None:
    entered = getattr(_thread, "entered", None)
    return entered[-1] if entered and not getattr(_thread, "paused", False) else None


def is_ours(generator: Any) -> bool:
    """Whether it is one that a `Draws` hands out, in place of the shared one."""
    return (draws := _in_force()) is not None and generator is draws.generator(torch.device("cpu"))


def draw(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call one of ATen's random operations on the CPU, which `Draws` does not see."""
    if (draws := _in_force()) is None or kwargs.get("generator") is not None:
        return operation(*args, **kwargs)
    _thread.calls, cpu = calls() + 1, torch.device("cpu")
    if "generator" in kwargs:
        return operation(*args, **kwargs | {"generator": draws.generator(cpu)})
    with draws.lent(cpu):
        return operation(*args, **kwargs)


def calls() -> int:
    """How many calls on this thread have drawn from a `Draws`."""
    return getattr(_thread, "calls", 0)


@contextmanager
def learning_thread(draws: Draws | None) -> Iterator[None]:
    """Gradients on, autocast off, and random numbers from `draws`, whatever the caller had.

    `callers_own` gives back the caller's gradient mode and generator.
    """
    outer = getattr(_thread, "callers_gradients", None)
    _thread.callers_gradients = torch.is_grad_enabled() if outer is None else outer
    paused, _thread.paused = getattr(_thread, "paused", False), False
    precision = torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else nullcontext()
    try:
        with torch.inference_mode(False), torch.enable_grad(), precision, draws or nullcontext():
            yield
    finally:
        _thread.callers_gradients, _thread.paused = outer, paused


class callers_own:
    """For a user's environment, which has the gradient mode and the generator of the program that it is part of.

    It surrounds every step, and a class takes a third of the time of `contextmanager`.
    """

    def __enter__(self) -> None:
        self._before = getattr(_thread, "paused", False), torch.is_grad_enabled()
        _thread.paused, callers = True, getattr(_thread, "callers_gradients", None)
        if callers not in (None, self._before[1]):
            torch.set_grad_enabled(bool(callers))

    def __exit__(self, *_: object) -> None:
        _thread.paused, gradients = self._before
        if gradients != torch.is_grad_enabled():
            torch.set_grad_enabled(gradients)


def may_draw(*modules: nn.Module) -> bool:
    """False only if every part is one of PyTorch's own layers that never draws, and has no hook."""
    return not all(_never_draws(part) for module in modules for part in module.modules())


def _never_draws(part: nn.Module) -> bool:
    known = type(part).__module__ in _CERTAIN_LAYERS and not isinstance(part, nn.RReLU | nn.MultiheadAttention)
    return known and not (part._forward_hooks or part._forward_pre_hooks or "forward" in vars(part))


def hides_draws(*modules: nn.Module) -> bool:
    """Whether any part needs the shared generator itself.

    `Draws` sees nothing inside TorchScript. And a part that saves or seeds the generator, as gradient checkpointing
    does to repeat its dropout, must then draw from that same one.
    """
    return any(map(_hides_draws, {type(part) for module in modules for part in module.modules()}))


def _hides_draws(kind: type) -> bool:
    own = [base for base in kind.__mro__ if not base.__module__.startswith("torch.nn.")]
    methods = [value for base in own for name, value in vars(base).items() if name != "__init__"]
    names = [name for method in methods if isinstance(method, FunctionType) for name in method.__code__.co_names]
    return issubclass(kind, torch.jit.ScriptModule) or any(map(_HANDLES_THE_GENERATOR.search, names))
