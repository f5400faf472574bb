"""A `Plan` as CUDA C. A block of threads takes one tile after another through all the passes."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from tropism.capture import c_source
from tropism.capture.c_source import literal
from tropism.capture.primitives import Op, compact, inner
from tropism.capture.recording import home
from tropism.capture.tiles.memory import WARP, Memory, Work
from tropism.capture.tiles.plan import Pass, Plan, spot
from tropism.kernels.interpreter import EXACT

_PRELUDE = r"""
#define INLINED static __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#define THREAD ((int)(threadIdx.x % THREADS))  // signed, so that constants can be taken out of addresses
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fffffff)
extern __shared__ float work[];

INLINED float larger(float a, float b) { return a < b || b != b ? b : a; }
INLINED float smaller(float a, float b) { return b < a || b != b ? b : a; }

// Knowing an index's bits, the compiler would work out each address afresh, and not as a constant's distance from one.
INLINED int opaque(int x) { asm volatile("" : "+r"(x)); return x; }

INLINED int checked(float index, int size, bool wraps, bool& failed) {
    int at = (int)index + (wraps && index < 0 ? size : 0);
    bool fits = at >= 0 && at < size;
    failed |= !fits;
    return fits ? at : 0;
}

#ifdef __CUDA_ARCH__
INLINED void mma(float* c, const float* a, const float* b) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(__float_as_int(a[0])), "r"(__float_as_int(a[1])), "r"(__float_as_int(a[2])), "r"(__float_as_int(a[3])),
          "r"(__float_as_int(b[0])), "r"(__float_as_int(b[1])));
#endif
}
#endif

// Tensor cores read 10 of a float's 23 bits. With the rest in two more products, the result is as precise as float32's.
INLINED float unread(float x) { return x - __int_as_float(__float_as_int(x) & ~0x1fff); }
INLINED void add_product(float* c, const float* a, const float* b) {
    float a_rest[] = {unread(a[0]), unread(a[1]), unread(a[2]), unread(a[3])}, b_rest[] = {unread(b[0]), unread(b[1])};
    mma(c, a_rest, b);
    mma(c, a, b_rest);
    mma(c, a, b);
}
"""
_FORMULAS = c_source.FORMULAS | {  # with a backward pass's, and NaN passes through them as through PyTorch's
    "maximum": "larger({0}, {1})",
    "minimum": "smaller({0}, {1})",
    "clamp": "smaller(larger({0}, {1}), {2})",
    "relu": "larger({0}, 0.0f)",
    "tanh_backward": "{0} * (1.0f - {1} * {1})",
    "sigmoid_backward": "{0} * {1} * (1.0f - {1})",
    "threshold_backward": "{1} <= {2} ? 0.0f : {0}",
    "leaky_relu_backward": "{1} > 0.0f ? {0} : {0} * {2}",
    "gelu_backward": "{0} * (0.5f * erfcf(-0.70710678f * {1}) + 0.39894228f * {1} * expf(-0.5f * {1} * {1}))",
    "silu_backward": "{0} / (1.0f + expf(-{1})) * (1.0f + {1} / (1.0f + expf({1})))",
    "move": "(float){0}",
    "gather": "(float){0}",
}
_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.int64: "long long",
    torch.int32: "int",
    torch.uint8: "unsigned char",
    torch.bool: "unsigned char",
}
_MOST_UNROLLED = 32


class Place(NamedTuple):
    """A buffer in global memory begins at `address`, and that moves on by so many numbers with each tile or block."""

    address: int  # its number among the kernel's arguments
    start: int = 0
    each_tile: int = 0
    each_block: int = 0  # if not 0, it is an output that is summed over the block's tiles


class Source:
    """The kernel's argument has the number of tiles, and then the addresses.

    Where a check fails, as of an index, the first output is spoilt with NaN.
    """

    def __init__(self, plan: Plan, memory: Memory, places: Mapping[int, Place], threads: int, blocks: int) -> None:
        """It leaves registers for so many `blocks` on each processor."""
        self._plan, self._memory, self._places, self._threads = plan, memory, places, threads
        self._functions: list[str] = []
        self._sums: list[str] = []
        preparing, running = ("\n".join(self._calls(passes)) for passes in (plan.preparing, plan.running))
        first = next(x for x in plan.outputs if x.numel())
        self.text = f"""#define THREADS {threads}
{_PRELUDE}
{"".join(self._functions)}
struct Given {{ long long tiles; void* at[{1 + max(each.address for each in places.values())}]; }};

extern "C" __global__ __launch_bounds__(THREADS, {blocks}) void tiles(Given given) {{
bool failed = false, is_last = false;
{" ".join(self._sums)}
{preparing}
for (long long tile = blockIdx.x; tile < given.tiles; tile += gridDim.x) {{
is_last = tile + gridDim.x >= given.tiles;
__syncthreads();
{running}
if (is_last) {{ __syncthreads(); if (failed) *({self._pointer(first)}) = NAN; }}
}}
}}
"""

    def _pointer(self, x: Tensor) -> str:
        if home(x) in self._memory.starts:
            return f"work + {self._memory.starts[home(x)]}"
        address, start, each_tile, each_block = self._places[home(x)]
        moved = f" + tile * {each_tile}" if each_tile else f" + blockIdx.x * {each_block}ll" if each_block else ""
        return f"({_TYPES[x.dtype]}*)given.at[{address}] + {start}{moved}"

    def _calls(self, passes: list[Pass]) -> Iterator[str]:
        """A pass is a function, since only of its arguments can the compiler be told that they do not overlap."""
        for each, must_wait in zip(passes, self._memory.waits(passes)):
            number = len(self._functions)
            writer = _PassWriter(each, self._plan, self._places, self._threads)
            body, sums = writer.text(), f"sums{number}"
            kinds = [f"{_TYPES[x.dtype]}* __restrict__ p{n}" for n, x in enumerate(writer.buffers.values())]
            parameters = ", ".join([*kinds, "float* sums", "bool is_last", "bool& failed"])
            self._functions.append(f"\nINLINED void pass{number}({parameters}) {{\n{body}\n}}\n")
            self._sums += [f"float {sums}[{writer.sums}] = {{}};"] if writer.sums else []
            given = [*map(self._pointer, writer.buffers.values()), sums if writer.sums else "0", "is_last", "failed"]
            yield f"{'__syncthreads(); ' * must_wait}pass{number}({', '.join(given)});"


class _PassWriter:
    def __init__(self, each: Pass, plan: Plan, places: Mapping[int, Place], threads: int) -> None:
        self._pass, self._plan, self._places, self._threads = each, plan, places, threads
        self.buffers: dict[int, Tensor] = {}  # that it reads or writes
        self.sums = 0  # how many each thread keeps from tile to tile
        self._values: list[tuple[tuple, str]] = []  # the variable that holds each result so far

    def text(self) -> str:
        head = self._pass.head
        if head.name == "matmul":
            return self._product(head)
        work, threads = Work(head, self._threads, self._plan), self._threads
        turns, lanes = -(-work.results * work.lanes // threads), work.lanes
        kept, summed = _indices("i", work.kept, work.shape), _indices("r", work.summed, work.shape)
        names = [f"i{d}" if n > 1 else "0" for d, n in enumerate(work.shape)]
        if head.name == "reduce":
            combined, term = _FORMULAS[head.extra[0]], " * ".join(self._entry(x, names) for x in head.ins)
            body = f"""float total = {literal(head.extra[1])};
int lane = {f"opaque(THREAD % {lanes})" if lanes > 1 else 0};
_Pragma("unroll 16") for (int q = 0; q < {-(-work.terms // lanes)}; q++) {{
    int r = lane + q * {lanes}; {summed}
    if ({_within("r", work.terms, lanes)}) total = {combined.format("total", term)};
}}
UNROLLED for (int apart = {lanes // 2}; apart; apart /= 2) {{
    float other = __shfl_xor_sync(~0u, total, apart);
    total = {combined.format("total", "other")};
}}
if (is_wanted && lane == 0) {{ {self._statements(names, "total", "turn", turns)} }}"""
        elif head.name == "scatter_add":
            body = f"""if (is_wanted) for (int r = 0; r < {work.terms}; r++) {{
    {summed} {self._picked(head.out, head, names)} += {self._entry(head.ins[0], names)};
}}"""
        else:
            body = f"if (is_wanted) {{ {self._statements(names, '', 'turn', turns)} }}"
        return f"""{"UNROLLED" * (turns <= _MOST_UNROLLED)} for (int turn = 0; turn < {turns}; turn++) {{
if (turn * THREADS + THREAD / {WARP} * {WARP} >= {work.results * lanes}) break;
int i = (turn * THREADS + THREAD) / {lanes};
bool is_wanted = i < {work.results};
{"i = is_wanted ? i : 0;" * (head.name == "reduce")} {kept}
{body}
}}"""

    def _product(self, op: Op) -> str:
        """Each warp has some 16 by 8 pieces of the result. PTX's manual gives the thread of each number in a piece."""
        (a, b), warps = op.ins, self._threads // WARP
        (m, depth), n = a.shape, b.shape[1]

        def pieces(across: int) -> tuple[int, int]:
            return math.ceil(m / 16 / (warps // across)), math.ceil(n / 8 / across)

        def cost(across: int) -> int:
            tall, wide = pieces(across)
            return tall * wide + 2 * tall + wide

        across = min((1 << k for k in range(warps.bit_length())), key=cost)
        tall, wide = pieces(across)
        # A sum's terms can come in any order. This one has the threads read from different banks.
        k = "k0 + t + 4 * half" if inner(a) == 1 else "k0 + 2 * t + half"
        left, right = self._entry(a, ["i0", "k"]), self._entry(b, ["k", "i1"])
        multiply, slot = "add_product" if op.extra else "mma", f"((down * {wide} + along) * 4 + corner)"
        return f"""int g = opaque(THREAD % {WARP} / 4), t = opaque(THREAD % 4), warp = THREAD / {WARP};
int top = warp / {across} * {16 * tall}, side = warp % {across} * {8 * wide};
if (top >= {m} || side >= {n}) return;
top = opaque(top), side = opaque(side);
float c[{tall}][{wide}][4] = {{}};
_Pragma("unroll 8") for (int k0 = 0; k0 < {depth}; k0 += 8) {{
    float a[{tall}][4], b[{wide}][2];
    UNROLLED for (int half = 0; half < 2; half++) {{
        int k = {k};
        UNROLLED for (int row = 0; row < {2 * tall}; row++) {{
            int i0 = top + 8 * row + g;
            a[row / 2][row % 2 + 2 * half] = {_within("i0", m, 16 * tall)} && {_within("k", depth, 8)} ? {left} : 0.0f;
        }}
        UNROLLED for (int along = 0; along < {wide}; along++) {{
            int i1 = side + 8 * along + g;
            b[along][half] = {_within("i1", n, 8 * wide)} && {_within("k", depth, 8)} ? {right} : 0.0f;
        }}
    }}
    UNROLLED for (int down = 0; down < {tall}; down++)
        UNROLLED for (int along = 0; along < {wide}; along++) {multiply}(c[down][along], a[down], b[along]);
}}
UNROLLED for (int down = 0; down < {tall}; down++) UNROLLED for (int along = 0; along < {wide}; along++)
UNROLLED for (int corner = 0; corner < 4; corner++) {{
    int i0 = top + 16 * down + 8 * (corner / 2) + g, i1 = side + 8 * along + 2 * t + corner % 2;
    if ({_within("i0", m, 16 * tall)} && {_within("i1", n, 8 * wide)}) {{
        {self._statements(["i0", "i1"], "c[down][along][corner]", slot, 4 * tall * wide)}
    }}
}}"""

    def _statements(self, indices: list[str], first: str, slot: str, slots: int) -> str:
        """What is done with each of a thread's `slots` numbers. `first` is the first operation's, if that is known."""
        lines, stored = [], [*map(spot, self._pass.stored)]
        for n, op in enumerate(self._pass.ops):
            if op.name == "require":
                lines.append(f"failed |= {self._entry(op.out, indices)} == 0.0f;")
                continue
            lines.append(f"float v{n} = {first if first and not n else self._formula(op, indices)};")
            if op.name in ("move", "gather") and op.ins[0].dtype in (torch.int32, torch.int64):
                lines.append(f"failed |= fabsf(v{n}) >= {literal(EXACT)};")
            place = self._places.get(home(op.out))
            if place and place.each_block:
                total, self.sums = f"sums[{self.sums} + {slot}]", self.sums + slots
                lines.append(f"{total} += v{n}; if (is_last) {self._in_memory(op.out, indices)} = {total};")
            elif spot(op.out) in stored:
                lines.append(f"{self._in_memory(op.out, indices)} = v{n};")
            self._values.append((spot(op.out), f"v{n}"))
        return "\n    ".join(lines)

    def _formula(self, op: Op, indices: list[str]) -> str:
        if op.name == "gather":
            return _FORMULAS[op.name].format(self._picked(op.ins[0], op, indices))
        return _FORMULAS[op.name].format(*(self._entry(x, indices) for x in op.ins))

    def _picked(self, x: Tensor, op: Op, indices: list[str]) -> str:
        size, step, _, wraps = op.extra
        index = f"checked({self._entry(op.ins[1], indices)}, {size}, {int(wraps)}, failed)"
        wide = "" if home(x) in self._plan.scratch else "ll"
        return f"{self._in_memory(x, indices)[:-1]} + {index} * {step // x.element_size()}{wide}]"

    def _entry(self, x: Tensor, indices: list[str]) -> str:
        if name := next((name for where, name in self._values if where == spot(x)), None):
            return name
        if home(x) in self._plan.scratch or home(x) in self._places:
            return self._in_memory(x, indices)
        return f"({literal(compact(x).flatten()[0].item())})"

    def _in_memory(self, x: Tensor, indices: list[str]) -> str:
        self.buffers.setdefault(home(x), x)
        terms = [f" + {stride} * {i}" for i, n, stride in zip(indices, x.shape, x.stride()) if n > 1 and stride]
        return f"p{[*self.buffers].index(home(x))}[{x.storage_offset()}{''.join(terms)}]"


def _indices(number: str, dims: list[int], shape: torch.Size) -> str:
    """From one number, the indices of some dimensions, of which the first counts fastest."""
    lines, size = [], 1
    for d in dims:
        lines.append(f"int i{d} = {number} / {size}{'' if d == dims[-1] else f' % {shape[d]}'};")
        size *= shape[d]
    return " ".join(lines)


def _within(index: str, size: int, step: int) -> str:
    return f"{index} < {size}" if size % step else "true"
