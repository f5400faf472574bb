"""Turns a recording's steps into primitives, and into calls of PyTorch where no rule applies.

On a tape every number is a float32: truth is 0 or 1, and a replay stops at an integer too large to be exact. What is
float64 stays with PyTorch.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from tropism.capture.calls import Held, OnTape, OptimizerCall, TorchCall
from tropism.capture.own_kernels import OwnKernel
from tropism.capture.primitives import NoRule, Op, as_tensor, need
from tropism.capture.recording import Recording, Ref, Step, home, place
from tropism.capture.rules import Rules, rule_for
from tropism.capture.trees import leaves, mapped
from tropism.capture.watch import Refused
from tropism.kernels.interpreter import EXACT

_ON_TAPE = {torch.float32, torch.int64, torch.int32, torch.uint8, torch.bool}
_PICKS = {"index", "index_select", "gather"}
"""They can read their first argument where it lies, whatever its dtype."""
_KEEPS_VALUES = {*_PICKS, "clone", "cat", "stack", "repeat", "flip", "where", "masked_fill", "zero", "tril", "triu"}
_KEEPS_VALUES |= {"max", "min", "amax", "amin", "maximum", "minimum", "clamp", "argmax", "argmin", "scatter", "abs"}
_COUNTS = {"add", "sub", "rsub", "mul", "neg", "sum", "cumsum", "remainder"}
_TESTS = {"eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf", "any", "all", "is_all_true"}
_TESTS |= {f"{kind}_{name}" for kind in ("logical", "bitwise") for name in ("not", "and", "or", "xor")}
_CONVERSIONS = {"to_copy", "copy", "fill"}


class _OwnLayoutNeededError(Exception):
    """A buffer must be laid out as PyTorch had it, for a view of it to be written through."""


def is_large(counter: Tensor) -> bool:
    """Whether a tape may soon be unable to hold it."""
    return abs(int(counter)) >= EXACT // 2


def lower(recording: Recording, rules: Callable[[], Rules] = Rules) -> "Lowering":
    strided = [step for step in recording.steps if getattr(step.operation, "__name__", "").startswith("as_strided")]
    pinned = {step.args[0].home for step in strided}
    while True:
        try:
            return Lowering(recording, pinned, rules())
        except _OwnLayoutNeededError as error:
            pinned.add(error.args[0])


class Lowering:
    def __init__(self, recording: Recording, pinned: set[int], rules: Rules) -> None:
        self.rules, self._recording, self._pinned = rules, recording, pinned
        self._bases: dict[int, Tensor] = {ref.home: ref.tensor for ref in recording.outside}  # laid out as recorded
        self._values: dict[Ref, Tensor | Held] = {ref: ref.tensor for ref in recording.outside}
        self._writes, self._known = Counter[int](), dict[Any, Step]()
        lone = [ref for ref in recording.outside if ref.dtype == torch.int64 and not ref.shape]
        self._counters = {ref.home for ref in lone if not rules.weights_are_fixed or is_large(ref.tensor)}
        self.small_counters = [ref.tensor for ref in lone if ref.home not in self._counters]
        for ref, x in recording.constants.items():
            self._constant(ref, x)
        for number, step in enumerate(recording.steps):
            if isinstance(step.operation, Optimizer):
                self._optimizer(step)
            elif isinstance(step.operation, OwnKernel):
                self._own_kernel(step)
            elif not step.written and _is_view(step):
                self._view(step, written_later=recording.last_write.get(step.args[0].home, -1) > number)
            else:
                self._compute_once(step)
            self._writes.update(ref.home for ref in step.written)
        self.outputs, self.gradients = mapped(self._output, Ref, (recording.outputs, recording.new_gradients))

    def _constant(self, ref: Ref, x: Tensor) -> None:
        is_written = ref.home in self._recording.last_write
        is_exact = x.dtype in _ON_TAPE and (x.is_floating_point() or bool((x.float().abs() < EXACT).all()))
        if not is_exact:
            self._values[ref] = self._held_copy(x, ref) if is_written else x
            return
        first = x.flatten()[0].item() if x.numel() else 0
        value = as_tensor(first).expand(x.shape) if first in (0, 1) and (x == first).all() else x.float()
        self._keep(ref, self.rules.clone(value) if is_written else value)

    def _held_copy(self, x: Tensor, ref: Ref) -> Held:
        held, step = self._held(), Step(torch.ops.aten.clone.default, (), {}, ref, [], "")
        self.rules.ops.append(Op("call", [held.token], [], TorchCall(step, [x], {}, [held], [])))
        return held

    def _held(self) -> Held:
        return Held(self.rules.fresh([1]))

    def _keep(self, ref: Ref, value: Tensor) -> Tensor:
        """Note the value of a tensor that has just been made."""
        if ref.home in self._pinned:
            assert not ref.tensor.storage_offset()
            value = self.rules.each("copy", value, out=self.rules.buffer(ref.shape, ref.tensor.stride()))
            self._bases[ref.home] = value
        self._values[ref] = value
        return value

    def _view(self, step: Step, written_later: bool) -> None:
        """The same operation on the stand-in works out the strides."""
        source, results = step.args[0], list(leaves(step.result))
        value = self._values[source]
        if all(ref in self._values for ref in results):
            return
        if any(ref.dtype != source.dtype for ref in results):
            raise Refused(f"it views a tensor as another dtype ({step.line})")
        if isinstance(value, Held):
            self._call(step)
            return
        if (base := self._bases.get(source.home)) is not None:
            made: Any = [
                base.as_strided(ref.shape, ref.tensor.stride(), ref.tensor.storage_offset()) for ref in results
            ]
        else:
            others = mapped(lambda ref: ref.tensor, Ref, step.args[1:])
            try:
                made = step.operation(value.detach(), *others, **step.kwargs)
            except RuntimeError:
                if written_later:
                    raise _OwnLayoutNeededError(source.home) from None
                made = step.operation(self._for_viewing(value, results[0].shape), *others, **step.kwargs)
        for ref, x in zip(results, leaves(made)):
            self._values.setdefault(ref, x)

    def _for_viewing(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        """A copy that can be viewed in another shape. If both begin with the batch, that stays innermost."""
        if x.dtype != torch.float32:
            return x.contiguous()  # a constant
        keeps_batch = x.ndim > 1 and len(shape) > 1 and x.shape[0] == shape[0] and x.stride(0) == 1
        return self.rules.relaid(x, [*range(1, x.ndim), 0] if keeps_batch else range(x.ndim), pad=False)

    def _compute_once(self, step: Step) -> None:
        """An operation that is done again on the same numbers gives the same result, if nothing writes to that."""
        results = [ref for ref in leaves(step.result) if ref is not None]
        is_pure = not step.written and step.outcome is None
        if not is_pure or any(ref.home in self._recording.last_write or ref.home in self._pinned for ref in results):
            return self._compute(step)
        key = step.operation, repr(mapped(self._identity, Ref, (step.args, step.kwargs)))
        if (earlier := self._known.setdefault(key, step)) is step:
            return self._compute(step)
        self._values |= dict(zip(results, (self._values[ref] for ref in leaves(earlier.result) if ref is not None)))
        return None

    def _identity(self, ref: Ref) -> tuple:
        value = self._values[ref]
        return place(value) if isinstance(value, Tensor) else id(value), ref.dtype, self._writes[ref.home]

    def _compute(self, step: Step) -> None:
        results = [ref for ref in leaves(step.result) if ref is not None]
        if not any(ref.tensor.numel() for ref in (*results, *step.written)):
            return self._note_empty(results)
        start = len(self.rules.ops)
        try:
            name = step.operation.overloadpacket.__name__.strip("_")
            if name.startswith("foreach_"):
                for each in _one_by_one(step):
                    self._by_rule(each, name.removeprefix("foreach_"))
            else:
                self._by_rule(step, name.removesuffix("_impl"))
        except (NoRule, TypeError, ZeroDivisionError):
            del self.rules.ops[start:]
            self._call(step)
        return None

    def _note_empty(self, results: list[Ref]) -> None:
        for ref in results:
            self._values.setdefault(ref, torch.empty(ref.shape, dtype=torch.float32))

    def _by_rule(self, step: Step, name: str) -> None:
        is_in_place = bool(step.written) and name != "native_batch_norm"
        results = step.written if is_in_place else list(leaves(step.result))
        need(step.outcome is None and (not is_in_place or step.written == [step.args[0]]))
        if name == "index_put" and len(step.args[1]) == 1 and step.args[1][0].dtype == torch.bool:
            name, step = "masked_fill", _as_masked_fill(step)
        self._need_fitting_dtypes(step, name, results)
        if name in _CONVERSIONS:
            made: Any = self._converted(step.args[0 if name == "to_copy" else 1], results[0])
        else:
            first = [self._values[step.args[0]]] if name in _PICKS else []
            need(not first or isinstance(first[0], Tensor))
            args, kwargs = mapped(self._loaded, Ref, (step.args[len(first) :], step.kwargs))
            made = rule_for(self.rules, name)(*first, *args, **kwargs)
        if results[0] is not None and results[0].dtype == torch.int64 and name in _COUNTS:
            self.rules.require(self.rules.lt(self.rules.abs(made), EXACT))
        if is_in_place:
            target = self._values[results[0]]
            need(isinstance(target, Tensor) and target.dtype == torch.float32)
            self.rules.each("copy", made, out=target)  # type: ignore[arg-type]
            return
        pairs = [(ref, x) for ref, x in zip(results, leaves(made)) if ref is not None and ref.tensor.numel()]
        need(all(x is not None and x.shape == ref.shape for ref, x in pairs))
        for ref, x in pairs:
            self._keep(ref, x)
        self._note_empty([ref for ref in results if ref is not None and not ref.tensor.numel()])

    def _need_fitting_dtypes(self, step: Step, name: str, results: list[Ref]) -> None:
        given = list(leaves((step.args, step.kwargs)))
        used = [x for x in given if isinstance(x, Ref)]
        made = {ref.dtype for ref in results if ref is not None}
        need(not self._reads_counter(step))
        need(made <= _ON_TAPE and (name in _CONVERSIONS or all(ref.dtype in _ON_TAPE for ref in used)))
        need(name == "cat" or "batch_norm" in name or all(ref.tensor.numel() for ref in used))
        if name.startswith(("index", "bitwise")):  # masks are no indices, and integers no truths
            indices = [x for x in leaves(step.args[1:2]) if isinstance(x, Ref)] if name[0] == "i" else []
            need(all(ref.dtype in (torch.int64, torch.int32) for ref in indices))
            need(name[0] == "i" or made == {torch.bool})
        need(name != "remainder" or made == {torch.int64})
        if made != {torch.float32} and name not in _CONVERSIONS:
            need(name in _KEEPS_VALUES or name in _TESTS or (name in _COUNTS and made == {torch.int64}))
            are_whole = not any(ref.tensor.is_floating_point() for ref in used)
            need(not are_whole or all(abs(x) < EXACT for x in given if isinstance(x, int | float)))
            need(name not in ("masked_fill", "scatter") or not any(isinstance(x, float) for x in given))

    def _reads_counter(self, step: Step) -> bool:
        """A lone integer from outside may count without end, so it and the integers made of it stay with PyTorch."""
        return any(isinstance(x, Ref) and x.home in self._counters for x in leaves((step.args, step.kwargs)))

    def _converted(self, source: Any, target: Ref) -> Tensor:
        rules = self.rules
        if not isinstance(source, Ref):
            source = torch.tensor(source, dtype=torch.float64).to(target.dtype)
            need(source.is_floating_point() or source.float().abs() < EXACT)
            return source.float().expand(target.shape)
        need(source.dtype != torch.float64 or target.dtype == torch.float32)
        x = self._loaded(source).expand(target.shape)
        if target.dtype == torch.bool and source.dtype != torch.bool:
            return rules.ne(x, 0)
        if target.dtype in (torch.float32, source.dtype) or source.dtype in (torch.bool, torch.uint8):
            return rules.clone(x)
        need(target.dtype != torch.uint8)
        rules.require(rules.lt(rules.abs(x), EXACT))
        return rules.trunc(x)

    def _loaded(self, ref: Ref) -> Tensor:
        value = self._values[ref]
        need(isinstance(value, Tensor))
        assert isinstance(value, Tensor)
        return value if value.dtype == torch.float32 else self.rules.load(value)

    def _argument(self, ref: Ref) -> Tensor | Held | OnTape:
        value = self._values[ref]
        return OnTape(value, ref.tensor) if isinstance(value, Tensor) and value.dtype == torch.float32 else value

    def _call(self, step: Step) -> None:
        args, kwargs = mapped(self._argument, Ref, (step.args, step.kwargs))
        written, targets = [self._argument(ref) for ref in step.written], list[Any]()
        for ref in leaves(step.result):
            if ref is None or ref in step.written:
                targets.append(None)
            elif ref.dtype == torch.int64 and self._reads_counter(step):
                self._counters.add(ref.home)
                self._values[ref] = self._held()
                targets.append(self._values[ref])
            elif ref.dtype in _ON_TAPE and not _is_view(step):
                stand_in = self.rules.buffer(ref.shape, ref.tensor.stride()) if ref.home in self._pinned else None
                self._values[ref] = stand_in = self.rules.fresh(ref.shape) if stand_in is None else stand_in
                self._bases |= {ref.home: stand_in} if ref.home in self._pinned else {}
                targets.append(OnTape(stand_in, ref.tensor))
            else:
                self._values[ref] = self._held()
                targets.append(self._values[ref])
        outs, ins = _stand_ins([targets, written]), _stand_ins([args, kwargs])
        self.rules.ops.append(Op("call", outs, ins, TorchCall(step, args, kwargs, targets, written)))

    def _optimizer(self, step: Step) -> None:
        """Gradients that the function made are written to tensors that last."""
        gradients = []
        for ref in step.args:
            gradients.append(ref.tensor if ref.home in self._bases and ref in self._recording.outside else None)
            if gradients[-1] is None:
                if ref.dtype != torch.float32:
                    raise Refused(f"its optimiser has weights that are {ref.dtype} ({step.line})")
                gradients[-1] = self.rules.each("copy", self._loaded(ref), out=torch.empty_like(ref.tensor))
        outs = [ref.tensor for ref in step.written]
        self.rules.ops.append(Op("call", outs, [*gradients, *outs], OptimizerCall(step, gradients)))  # type: ignore[list-item, arg-type]

    def _own_kernel(self, step: Step) -> None:
        rules, changes = self.rules, [ref.tensor for ref in step.written]
        inputs = [
            x if x.is_contiguous() else rules.relaid(x, range(x.ndim), pad=False) for x in map(self._loaded, step.args)
        ]
        outputs = [rules.fresh(ref.shape, order=range(len(ref.shape)), pad=False) for ref in step.result]
        self._values |= dict(zip(step.result, outputs))
        self._bases |= {ref.home: x for ref, x in zip(step.result, outputs)}
        rules.ops.append(Op("kernel", [*changes, *outputs], [*inputs, *changes], step))

    def _output(self, ref: Ref) -> Tensor | Held | OnTape:
        value = self._argument(ref)
        if isinstance(value, OnTape):
            lasting = torch.empty(ref.shape, dtype=torch.float32)
            return OnTape(self.rules.each("copy", value.tensor, out=lasting), ref.tensor)
        if isinstance(value, Held):
            self.rules.scratch.pop(home(value.token), None)  # so that it counts as needed
        return value


def _stand_ins(tree: Any) -> list[Tensor]:
    found = (x.tensor if isinstance(x, OnTape) else x.token if isinstance(x, Held) else x for x in leaves(tree))
    return [x for x in found if isinstance(x, Tensor)]


def _is_view(step: Step) -> bool:
    first = next(iter(step.args), None)
    homes = {ref.home for ref in leaves(step.result) if ref is not None and ref.tensor.numel()}
    return isinstance(first, Ref) and homes == {first.home}


def _one_by_one(step: Step) -> list[Step]:
    """An operation on lists of tensors, as one on each."""
    steps = []
    for n, first in enumerate(step.args[0]):
        args = [each[n] if isinstance(each, list | tuple) else each for each in step.args]
        result = step.result[n] if step.result else None
        steps.append(step._replace(args=args, result=result, written=[first] if step.written else []))
    return steps


def _as_masked_fill(step: Step) -> Step:
    """x[mask] = a number."""
    x, (mask,), value, *accumulate = step.args
    need(not value.shape and not any(accumulate[:1]) and mask.shape == x.shape)
    return step._replace(args=(x, mask, value))
