"""Recurrent cores. A core's whole state is one tensor [B, S]: h, or an LSTM's h and c side by side."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from tropism.capture import Unroll, is_following

Probe = Callable[[str, Tensor], Tensor]
"""Called with a site's name and one step's activity there, [B, units]. What it returns takes the activity's place.

The sites, in order: "input" (the input layer's output), "recurrent" (W_hh h, what the last state feeds the gates),
"state" (the new state, which is carried on) and "readout" (h as the layers after the core see it).
"""

_LAYERS = {"rnn": nn.RNN, "gru": nn.GRU, "lstm": nn.LSTM}


class Core(nn.Module):
    """A tanh RNN, a GRU or an LSTM, with PyTorch's equations and weight layout."""

    def __init__(self, kind: str, inputs: int, size: int) -> None:
        super().__init__()
        self.kind, self.size = kind, size
        self.state_size = 2 * size if kind == "lstm" else size
        self.layer: Any = _LAYERS[kind](inputs, size)
        with torch.no_grad():
            nn.init.xavier_uniform_(self.layer.weight_ih_l0)
            for gate in self.layer.weight_hh_l0.split(size):
                nn.init.orthogonal_(gate, 0.9 if kind == "rnn" else 1.0)
            self.layer.bias_ih_l0.zero_()
            self.layer.bias_hh_l0.zero_()
            if kind != "rnn":  # start by remembering: this is the GRU's update gate and the LSTM's forget gate
                self.layer.bias_hh_l0[size : 2 * size] = 1.0

    def step(self, x: Tensor, state: Tensor, probe: Probe | None = None) -> Tensor:
        """The next state: a pure function of the input [B, I] and the whole state [B, S], in the state's dtype."""
        layer, dtype, h = self.layer, state.dtype, state[..., : self.size]
        driven = linear(x.to(dtype), layer.weight_ih_l0.to(dtype), layer.bias_ih_l0.to(dtype))
        recurrent = linear(h, layer.weight_hh_l0.to(dtype))
        recurrent = (probe("recurrent", recurrent) if probe else recurrent) + layer.bias_hh_l0.to(dtype)
        if self.kind == "rnn":
            return torch.tanh(driven + recurrent)
        if self.kind == "gru":
            gates = 2 * self.size
            reset, update = torch.sigmoid(driven[..., :gates] + recurrent[..., :gates]).chunk(2, -1)
            candidate = torch.tanh(driven[..., gates:] + reset * recurrent[..., gates:])
            return candidate + update * (h - candidate)
        write, forget, candidate, read = (driven + recurrent).chunk(4, -1)
        c = forget.sigmoid() * state[..., self.size :] + write.sigmoid() * candidate.tanh()
        return torch.cat([read.sigmoid() * c.tanh(), c], -1)

    def forward(self, x: Tensor, starts: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Unroll over x [T, B, I], from a zero state wherever `starts` [T, B]. Gives h [T, B, H] and the last state."""
        if is_following() and len(x) > 1 and x.is_cpu and x.dtype == torch.float32:  # a tape's shapes must be fixed
            driven = linear(x, self.layer.weight_ih_l0, self.layer.bias_ih_l0)
            return Unroll.apply(self.kind, driven, self.layer.weight_hh_l0, self.layer.bias_hh_l0, starts, state)
        state = state * ~starts[0, :, None]
        if len(x) == 1:
            state = self.step(x[0], state)
            return state[None, :, : self.size], state
        if not x.is_cpu:  # a graph's shapes must be fixed too
            states = [self.step(x[0], state)]
            for x_t, start in zip(x[1:], starts[1:]):
                states.append(self.step(x_t, states[-1] * ~start[:, None]))
            return torch.stack(states)[..., : self.size], states[-1]
        if not starts[1:].any():
            return self._unroll(x, state)
        # PyTorch's kernels cannot reset on the way, so each stretch of one episode becomes a sequence of its own.
        opens = starts.clone()
        opens[0] = True
        times = torch.arange(len(x), device=x.device)[:, None]
        stretch = (opens.T.flatten().cumsum(0) - 1).view(-1, len(x)).T  # [T, B]: which stretch a step belongs to
        position = times - (times * opens).cummax(0).values  # [T, B]: how far into it
        lengths = stretch.flatten().bincount()
        padded = x.new_zeros(int(lengths.max()), len(lengths), x.shape[2]).index_put((position, stretch), x)
        initial = state.new_zeros(len(lengths), self.state_size).index_put((stretch[0],), state)
        packed, final = self._unroll(pack_padded_sequence(padded, lengths.cpu(), enforce_sorted=False), initial)
        return pad_packed_sequence(packed)[0][position, stretch], final[stretch[-1]]

    def _unroll(self, x: Any, state: Tensor) -> tuple[Any, Tensor]:
        if self.kind != "lstm":
            outputs, h = self.layer(x, state[None].contiguous())
            return outputs, h[0]
        outputs, (h, c) = self.layer(x, tuple(part[None].contiguous() for part in state.chunk(2, -1)))
        return outputs, torch.cat([h[0], c[0]], -1)
