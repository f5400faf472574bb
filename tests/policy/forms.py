"""Networks as people write them, each for `inputs` numbers and `n` choices or dimensions."""

from typing import NamedTuple

import torch
from torch import nn
from torch.distributions import Categorical, Independent, Normal


class Heads(nn.Module):
    """Returns whatever `form` makes of a trunk's three heads: two of `n` numbers, and one of one."""

    def __init__(self, inputs, n, form, heads="ab"):
        super().__init__()
        self.form, self.trunk = form, nn.Sequential(nn.Linear(inputs, 16), nn.Tanh())
        self.heads = nn.ModuleDict({name: nn.Linear(16, 1 if name == "v" else n) for name in heads})

    def forward(self, obs):
        x = self.trunk(obs)
        return self.form(*(head(x) for head in self.heads.values()))


class Named(NamedTuple):
    value: torch.Tensor
    probs: torch.Tensor


def sampling(logits, value):
    distribution = Categorical(logits=logits)
    action = distribution.sample()
    return action, distribution.log_prob(action), distribution.entropy(), logits, value.squeeze(-1)


DISCRETE = {  # the heads, what is made of them, and how that is read. The first head is the logits
    "logits and value": ("av", lambda a, v: (a, v), "logits value"),
    "value and probabilities": ("av", lambda a, v: (v[:, 0], a.softmax(-1)), "value probs"),
    "log-softmax too": ("av", lambda a, v: [a.log_softmax(-1), a.softmax(-1), v], "logits _ value"),
    "Categorical": ("a", lambda a: Categorical(logits=a), "distribution"),
    "of probabilities": ("av", lambda a, v: (v, Categorical(a.softmax(-1)), a.log_softmax(-1)), "value distribution _"),
    "dict": ("av", lambda a, v: {"value": v, "logits": a, "features": a.sum(1)}, "value logits _"),
    "both by name": ("a", lambda a: {"probs": a.softmax(-1), "logits": a}, "_ logits"),
    "named tuple": ("av", lambda a, v: Named(v, a.softmax(-1)), "value probs"),
    "with its own sample": ("av", sampling, "_ _ _ logits value"),
}
CONTINUOUS = {  # the first head is the mean, and any second the log standard deviation
    "Normal": ("abv", lambda a, b, v: (Normal(a, b.exp()), v), "distribution value"),
    "Independent": ("ab", lambda a, b: Independent(Normal(a, b.exp()), 1), "distribution"),
    "clamped": ("ab", lambda a, b: (a, b.clamp(-20, 2)), "mean log_std"),
    "deviation first": ("ab", lambda a, b: (b.exp(), a), "std mean"),
    "softly bounded": ("ab", lambda a, b: (a, nn.functional.softplus(b + 20) - 20), "mean log_std"),
    "nested": ("ab", lambda a, b: ((a, b.exp()), None), "mean std _"),
    "dict": ("ab", lambda a, b: {"log_std": b, "mean": a}, "log_std mean"),
}


class Layer(nn.Module):
    """Takes [N, F], and adds the time axis itself."""

    def __init__(self, inputs, n, kind=nn.GRU, layers=1):
        super().__init__()
        self.first, self.rnn = nn.Linear(inputs, 12), kind(12, 8, layers)
        self.policy, self.value = nn.Linear(8, n), nn.Linear(8, 1)

    def forward(self, obs, state=None):
        out, state = self.rnn(self.first(obs).tanh()[None], state)
        return {"logits": self.policy(out[0]), "value": self.value(out[0]), "state": state}


class BatchFirst(nn.Module):
    """An actor for SAC that expects a time axis, and returns its activity too."""

    def __init__(self, inputs, n, units=8, kind=nn.RNN):
        super().__init__()
        self.linear, self.rnn = nn.Linear(inputs, units), kind(units, units, batch_first=True)
        self.mean, self.log_std = nn.Linear(units, n), nn.Linear(units, n)

    def forward(self, obs, hidden, lengths=None):
        driven = torch.tanh(self.linear(obs))
        activity, hidden = self.rnn(driven, hidden)
        x = activity.reshape(-1, activity.shape[-1])
        return self.mean(x), torch.clamp(self.log_std(x), min=-20, max=2), hidden, activity, driven


class Cell(nn.Module):
    def __init__(self, inputs, n):
        super().__init__()
        self.cell, self.last = nn.LSTMCell(inputs, 8), nn.Linear(8, n)

    def forward(self, obs, state):
        h, c = self.cell(obs, state)
        return self.last(h), (h, c)


class Leaky(nn.Module):
    """Written by hand, with a first state that it learns."""

    def __init__(self, inputs, n):
        super().__init__()
        self.first_state = nn.Parameter(torch.zeros(8))
        self.inward, self.across, self.last = nn.Linear(inputs, 8), nn.Linear(8, 8), nn.Linear(8, n)

    def forward(self, obs, h=None):
        h = self.first_state.expand(len(obs), -1) if h is None else h
        h = 0.7 * h + 0.3 * torch.tanh(self.inward(obs) + self.across(h))
        return self.last(h), h


class TimeFirst(nn.Module):
    def __init__(self, inputs, n):
        super().__init__()
        self.rnn, self.last = nn.GRU(inputs, 8), nn.Linear(8, n)

    def forward(self, obs, state):
        out, state = self.rnn(obs, state)
        return state, self.last(out[-1])


class Zoneout(Cell):
    """In train mode, the state does not pass straight through its cell."""

    def forward(self, obs, state):
        logits, (h, c) = super().forward(obs, state)
        return logits, (nn.functional.dropout(h, 0.2, self.training), c)


class Detaching(Cell):
    def forward(self, obs, deterministic=False, *, core_state=()):
        logits, (h, c) = super().forward(obs, core_state or None)
        return logits, (h.detach(), c.detach())


class Counting(nn.Module):
    def __init__(self, inputs, n):
        super().__init__()
        self.cell, self.places, self.last = nn.GRUCell(inputs, 8), nn.Embedding(20, 8), nn.Linear(8, n)

    def forward(self, obs, state=None):
        h, steps = state or (None, torch.zeros(len(obs), dtype=torch.long))
        h = self.cell(obs, h)
        return self.last(h + self.places(steps)), (h, steps + 1)


RECURRENT = {  # and whether all the steps of a sequence can go through it at once
    "GRU": (Layer, True),
    "two-layer LSTM": (lambda inputs, n: Layer(inputs, n, nn.LSTM, 2), True),
    "one-layer LSTM": (lambda inputs, n: Layer(inputs, n, nn.LSTM), True),
    "detaching, by keyword": (Detaching, False),
    "counting": (Counting, False),
    "cell": (Cell, True),
    "by hand": (Leaky, False),
    "time first": (TimeFirst, True),
    "dropout on its state": (Zoneout, False),
}


class TwinQ(nn.Module):
    def __init__(self, inputs, n, width=16):
        super().__init__()
        self.q1, self.q2 = (
            nn.Sequential(
                nn.Linear(inputs + n, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1)
            )
            for _ in range(2)
        )

    def forward(self, obs, action):
        x = torch.cat([obs, action], 1)
        return self.q1(x), self.q2(x)


def cartpole_network():
    return Layer(4, 2)


def actor(observation_space, action_space):
    return BatchFirst(observation_space.shape[0], action_space.shape[0])


def critic(observation_space, action_space):
    return TwinQ(observation_space.shape[0], action_space.shape[0])
