"""A policy that only acts, made of arrays and kernels. It needs no PyTorch, so a worker process can hold one."""

from typing import Any, NamedTuple

import numpy as np
from numba import typeof, types

from tropism.kernels import recurrence
from tropism.kernels.acting import Head, Statistics, choose, normalize
from tropism.kernels.addresses import MATRIX, by_address
from tropism.kernels.jit import kernel
from tropism.kernels.layers import NOTHING, Layer, Net, forward, make_net, run_forward
from tropism.kernels.matmul import SET, multiply
from tropism.kernels.vectors import add_to_rows, aligned, matrix
from tropism.spaces import MASK, Obs

NO_MASK = np.zeros((0, 0), bool)
_ILLEGAL = -1e30  # as in `maths.distributions`, which needs PyTorch
GREEDY = np.zeros((0, 0), np.float32)
"""In place of noise."""
RECORDED = -1
"""The kind of a core whose one input layer is a recorded policy, which gives the MLP's outputs and the next state."""


class ObsLayout(NamedTuple):
    """Which leaves make up a network's input vector, in order. `Observer` describes them."""

    numbers: dict[str, int]
    bits: dict[str, int]
    categories: dict[str, list[tuple[int, int]]]
    ids: tuple[tuple[str, int, int, int, int], ...] = ()  # each `Id`'s fields. They come first, and are not one-hot

    def read(self, obs: Obs, statistics: Statistics, out: np.ndarray) -> None:
        """Fill `out` [N, F] from leaves whose leading dimensions hold N observations."""
        if not self.ids:
            self._read_rest(obs, statistics, out)
            return
        for column, (path, entry, start, n, first_row) in enumerate(self.ids):
            values = obs[path].reshape(len(out), -1)[:, entry].astype(np.int64) - start
            out[:, column] = np.where((values >= 0) & (values < n), values + first_row, 0)
        if out.shape[1] > len(self.ids):
            rest = np.empty((len(out), out.shape[1] - len(self.ids)), np.float32)
            self._read_rest(obs, statistics, rest)
            out[:, len(self.ids) :] = rest

    def _read_rest(self, obs: Obs, statistics: Statistics, out: np.ndarray) -> None:
        rows, column = len(out), len(statistics.mean)
        if self.numbers:
            parts = [obs[path].reshape(rows, size) for path, size in self.numbers.items()]
            raw = np.concatenate(parts, 1) if len(parts) > 1 else parts[0]
            normalize(statistics, np.ascontiguousarray(raw, None if raw.dtype == np.float32 else np.float64), out)
        for path, size in self.bits.items():
            out[:, column : column + size] = obs[path].reshape(rows, size)
            column += size
        if not self.categories:
            return
        out[:, column:] = 0
        looked_up = {each[:2] for each in self.ids}
        for path, entries in self.categories.items():
            for entry, (values, (start, n)) in enumerate(zip(obs[path].reshape(rows, len(entries)).T, entries)):
                if (path, entry) not in looked_up:
                    out[np.arange(rows), values.astype(np.int64) + (column - start)] = 1
                    column += n


class CoreSpec(NamedTuple):
    kind: int  # in `recurrence`, or `RECORDED`
    size: int
    skip: bool
    action_input: bool
    reward_input: bool
    bounded: np.ndarray  # which dimensions of a Box action have bounds
    inputs: int  # to the input layer
    input_layers: list[Layer]


class PolicySpec(NamedTuple):
    """A policy, less its weights and statistics. It can be pickled."""

    layout: ObsLayout
    features: int
    core: CoreSpec | None
    layers: list[Layer]
    head: Head  # its `log_std` gives only how many free deviations there are
    action_size: int
    weights: int  # in the order of the policy's parameters: the input layer's, the core's, the MLP's, the head's


class Memory(NamedTuple):
    """What `remember` works with. Its `kind` is 0 where there is no core."""

    kind: int
    skip: bool
    action_input: bool
    reward_input: bool
    bounded: np.ndarray
    edges: np.ndarray  # as in `Head`
    input_layer: Net
    w_ih: np.ndarray  # transposed
    w_hh: np.ndarray  # transposed
    b_ih: np.ndarray
    b_hh: np.ndarray
    reward: np.ndarray  # as in `Statistics`


@kernel
def remember(
    memory: Memory,
    features: np.ndarray,
    starts: np.ndarray,
    last_action: np.ndarray,
    last_reward: np.ndarray,
    state: np.ndarray,
    out: np.ndarray,
) -> None:
    """One step of `nets.memory.Memory`: move `state` [B, S] on in place, and write the MLP's input to `out`."""
    net, rows, size = memory.input_layer, len(features), len(memory.w_hh)
    joined = matrix(net.work, net.x, rows, net.inputs)
    for b in range(rows):
        at = features.shape[1]
        for j in range(net.inputs):
            joined[b, j] = features[b, j] if j < at else 0
        if starts[b]:
            continue
        for g in range(last_action.shape[1] if memory.action_input else 0):
            action, j = last_action[b, g], g - (len(memory.edges) - 1)
            if j < 0:
                joined[b, at + memory.edges[g] + int(action)] = 1
            else:
                joined[b, at + memory.edges[-1] + j] = min(max(action, -1), 1) if memory.bounded[j] else action
        if memory.reward_input:
            reward = (last_reward[b] - memory.reward[0]) * memory.reward[1]
            joined[b, net.inputs - 1] = np.sign(reward) * np.log1p(abs(reward))
    run_forward(net, rows, False)
    drive = matrix(net.work, net.y, rows, net.outputs)
    gates, trace = np.empty((1, rows, len(memory.b_ih)), np.float32), np.empty((4, 1, rows, size), np.float32)
    multiply(drive, memory.w_ih, gates[0], SET)
    add_to_rows(gates[0], memory.b_ih)
    recurrence.unroll(memory.kind, gates, memory.w_hh, memory.b_hh, starts.reshape(1, rows), state, trace)
    for b in range(rows):
        for j in range(size):
            out[b, j] = state[b, j]
        for j in range(net.outputs if memory.skip else 0):
            out[b, size + j] = drive[b, j]


@kernel
def recall(
    memory: Memory,
    features: np.ndarray,
    starts: np.ndarray,
    last_action: np.ndarray,
    last_reward: np.ndarray,
    state: np.ndarray,
    out: np.ndarray,
) -> None:
    """`remember`, for a recorded policy. `fused.recorded.example_row` describes its input."""
    net, rows, at = memory.input_layer, len(features), features.shape[1]
    joined, before_state = matrix(net.work, net.x, rows, net.inputs), net.inputs - state.shape[1]
    for b in range(rows):
        for j in range(at):
            joined[b, j] = features[b, j]
        joined[b, at], joined[b, before_state - 1] = starts[b], (last_reward[b] - memory.reward[0]) * memory.reward[1]
        for j in range(last_action.shape[1]):
            joined[b, at + 1 + j] = last_action[b, j]
        for j in range(state.shape[1]):
            joined[b, before_state + j] = state[b, j]
    run_forward(net, rows, False)
    outputs = matrix(net.work, net.y, rows, net.outputs)
    for b in range(rows):
        for j in range(out.shape[1]):
            out[b, j] = outputs[b, j]
        for j in range(state.shape[1]):
            state[b, j] = outputs[b, out.shape[1] + j]


@kernel
def decide(
    net: Net, head: Head, mask: np.ndarray, noise: np.ndarray, actions: np.ndarray, log_probs: np.ndarray
) -> None:
    """Take the MLP's inputs, which are in its workspace, to raw actions [B, size] as `choose` does."""
    run_forward(net, len(actions), False)
    choose(head, matrix(net.work, net.y, len(actions), net.outputs), mask, noise, actions, log_probs)


def _no_memory(edges: np.ndarray) -> Memory:
    net, none = make_net([], 0, 0, NOTHING), np.zeros((0, 0), np.float32)
    return Memory(0, False, False, False, np.zeros(0, bool), edges, net, none, none, NOTHING, NOTHING, np.zeros(2))


_HEAD = Head(np.zeros(1, np.int64), NOTHING, (0.0, 0.0), False)
_MEMORY, _FLAGS = _no_memory(_HEAD.edges), types.boolean[::1]
call_remember, _remember_address = by_address(
    typeof(_MEMORY), MATRIX, _FLAGS, MATRIX, types.float64[::1], MATRIX, MATRIX
)
call_decide, _decide_address = by_address(
    typeof(_MEMORY.input_layer), typeof(_HEAD), typeof(NO_MASK), MATRIX, MATRIX, types.float32[::1]
)


class Network(NamedTuple):
    """A player as another kernel takes it. A step normalises into `features`, calls any `remember`, then `decide`."""

    statistics: Statistics
    features: np.ndarray  # [B, F]. With no core, it is the MLP's input itself
    remember: int  # an address for `call_remember`, or 0
    memory: Memory
    decide: int  # for `call_decide`
    mlp: Net
    head: Head


class Player:
    """Acts for up to `rows` environments at once. A row's result does not depend on what the other rows are."""

    def __init__(self, spec: PolicySpec, rows: int) -> None:
        self.spec, self.rows, self.weights = spec, rows, aligned(spec.weights)
        core, free = spec.core, len(spec.head.log_std)
        self.head = spec.head._replace(log_std=self.weights[spec.weights - free :])
        last = spec.weights - free - sum(layer.weights for layer in spec.layers)
        self._remember = recall if core and core.kind == RECORDED else remember
        inputs = core.input_layers[0].outputs - core.size if core and not spec.layers else spec.layers[0].inputs
        self.mlp = make_net(spec.layers, inputs, rows, self.weights[last:])
        self._inputs = self.mlp.work[self.mlp.x :][: rows * self.mlp.inputs].reshape(rows, -1)
        self.features = self._inputs if core is None else np.empty((rows, spec.features), np.float32)
        self.memory = _no_memory(self.head.edges)
        if core is None:
            return
        net, width = make_net(core.input_layers, core.inputs, rows, self.weights), core.kind * core.size
        if core.kind == RECORDED:
            self.memory = self.memory._replace(kind=RECORDED, input_layer=net)
        else:
            sizes = [sum(layer.weights for layer in core.input_layers), width * net.outputs, width * core.size, width]
            _, w_ih, w_hh, b_ih, b_hh = np.split(self.weights[:last], np.cumsum(sizes))
            self._matrices = w_ih.reshape(width, -1), w_hh.reshape(width, -1)
            transposed = [aligned(w.size).reshape(w.T.shape) for w in self._matrices]
            flags = core.skip, core.action_input, core.reward_input
            weights = *transposed, b_ih, b_hh
            self.memory = Memory(core.kind, *flags, core.bounded, self.head.edges, net, *weights, np.zeros(2))  # type: ignore[call-arg]

    def load(self, statistics: Statistics, weights: np.ndarray | None = None) -> None:
        """Take new statistics and weights. With no `weights`, they have been written to `self.weights`."""
        self.take(statistics)
        if weights is not None:
            self.weights[:] = weights
        forward(self.mlp, 0, True)
        if self.memory.kind:
            forward(self.memory.input_layer, 0, True)
        if self.memory.kind > 0:
            self.memory.w_ih[:], self.memory.w_hh[:] = (w.T for w in self._matrices)

    def take(self, statistics: Statistics) -> None:
        self.statistics, self.memory.reward[:] = statistics, statistics.reward

    def network(self) -> Network:
        addresses = _remember_address(self._remember) if self.memory.kind else 0, _decide_address(decide)
        return Network(self.statistics, self.features, addresses[0], self.memory, addresses[1], self.mlp, self.head)

    def parameters(self, obs: Obs, rows: int) -> np.ndarray | None:
        """The distribution's parameters [B, P], as the policy's head gives them. None if it has a core."""
        if self.memory.kind:
            return None
        self.spec.layout.read(obs, self.statistics, self.features[:rows])
        forward(self.mlp, rows, False)
        outputs = self.mlp.work[self.mlp.y :][: rows * self.mlp.outputs].reshape(rows, -1)
        free, logits = self.head.log_std, self.head.edges[-1]
        found = np.concatenate([outputs, np.tile(free, (rows, 1))], 1) if len(free) else outputs.copy()
        if found.shape[1] > logits:
            log_std = found[:, (logits + found.shape[1]) // 2 :]
            np.clip(log_std, *self.head.log_std_range, out=log_std)
        if MASK in obs:
            found[:, :logits][~obs[MASK].reshape(rows, -1)] = _ILLEGAL
        return found

    def __call__(
        self, obs: Obs, starts: Any, last_action: Any, last_reward: Any, state: np.ndarray, noise: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Raw actions [B, size], their log-probabilities [B] and the next state, from one step's inputs."""
        rows, size = len(state), self.spec.action_size
        assert rows <= self.rows
        features = self.features[:rows]
        self.spec.layout.read(obs, self.statistics, features)
        if self.memory.kind:
            state = np.array(state, np.float32, order="C")
            starts, last_reward = np.array(starts, bool).ravel(), np.array(last_reward, np.float64).ravel()
            last_action = np.array(last_action, np.float32, order="C").reshape(rows, size)
            self._remember(self.memory, features, starts, last_action, last_reward, state, self._inputs[:rows])
        actions, log_probs = np.empty((rows, size), np.float32), np.empty(rows, np.float32)
        mask = obs[MASK].reshape(rows, -1) if MASK in obs else NO_MASK
        decide(self.mlp, self.head, mask, noise, actions, log_probs)
        return actions, log_probs, state
