"""The built-in encoder of a Sequence or a Graph. Its result does not depend on the order of items, nodes or edges."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from tropism.nets.items import ItemObserver

WIDTH = 32
"""The features of each item."""
_MESSAGE = 16  # features that pass along an edge, each way
_ROUNDS = 3  # and so how many edges away a node can see
_ID_WIDTH = 16


def _linear(inputs: int, outputs: int, gain: float = 2**0.5) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    return layer


class _ItemLayer(nn.Module):
    """A linear layer on each row of a table, with a learned vector for each value of a large category."""

    def __init__(self, items: ItemObserver, outputs: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(n, _ID_WIDTH) for n in items.id_counts)
        for weights in self.tables.parameters():
            nn.init.normal_(weights, std=0.05)
        self.linear = _linear(items.size + _ID_WIDTH * len(self.tables), outputs)

    def forward(self, items: ItemObserver, obs: Mapping[str, Tensor]) -> Tensor:
        parts, ids = items.vectors(obs, self.linear.weight.dtype)
        parts += [table(values) for table, values in zip(self.tables, ids)]
        return self.linear(torch.cat(parts, -1) if len(parts) > 1 else parts[0])


class _MessagePassing(nn.Module):
    """Each node takes in the mean of the messages on the edges to it, and of those on the edges from it.

    A message is made of the node at the edge's other end and the edge's features (Gilmer et al. 2017).
    """

    def __init__(self, edges: ItemObserver) -> None:
        super().__init__()
        self.of_edges = _ItemLayer(edges, 2 * _MESSAGE) if edges.table.columns else None
        self.send = nn.ModuleList(_linear(WIDTH, 2 * _MESSAGE) for _ in range(_ROUNDS))
        self.update = nn.ModuleList(_linear(WIDTH + 2 * _MESSAGE + 2, WIDTH, gain=1.0) for _ in range(_ROUNDS))

    def forward(self, nodes: Tensor, edges: ItemObserver, obs: Mapping[str, Tensor]) -> Tensor:
        """`nodes` are [N, rows, WIDTH]. Both ways go at once: the first half of a message follows its edge."""
        links, real = obs[str(edges.table.links)].long(), obs[edges.table.mask].to(nodes.dtype)[..., None]
        backwards = torch.stack([links[..., 1], links[..., 0]], -1)
        senders, receivers = (ends[..., None].expand(-1, -1, -1, _MESSAGE) for ends in (links, backwards))
        degrees = torch.zeros_like(nodes[..., :2]).scatter_add(1, backwards, real.expand(-1, -1, 2))
        shares, log_degrees = 1 / degrees.clamp(min=1)[..., None], degrees.log1p()
        features = None if self.of_edges is None else self.of_edges(edges, obs).unflatten(-1, (2, _MESSAGE))
        for send, update in zip(self.send, self.update):
            sent = send(nodes).unflatten(-1, (2, _MESSAGE))
            messages = sent.gather(1, senders) if features is None else sent.gather(1, senders) + features
            received = torch.zeros_like(sent).scatter_add(1, receivers, messages.relu() * real[..., None]) * shares
            nodes = update(torch.cat([nodes, received.flatten(-2), log_degrees], -1)).relu()
        return nodes


class SetEncoder(nn.Module):
    """One network for every item, and then the items' mean, their maximum and their count (Zaheer et al. 2017).

    Each item also sees the observation's vector, so that it can be judged by it: as near to the agent, say.
    """

    features = 2 * WIDTH + 1

    def __init__(self, tables: Sequence[ItemObserver], context: int) -> None:
        """`tables` are the items, or the nodes and the edges. `context` is the size of the vector."""
        super().__init__()
        self.first = _ItemLayer(tables[0], WIDTH)
        self.context = _linear(context, WIDTH, gain=1.0) if context else None
        self.second = _MessagePassing(tables[1]) if len(tables) > 1 else _linear(WIDTH, WIDTH)

    def forward(self, tables: Sequence[ItemObserver], obs: Mapping[str, Tensor], context: Tensor | None) -> Tensor:
        x = self.first(tables[0], obs)
        if self.context is not None:
            x = x + self.context(context)[:, None]
        x = self.second(x.relu(), tables[1], obs) if len(tables) > 1 else self.second(x.relu()).relu()
        real = obs[tables[0].table.mask].to(x.dtype)[..., None]
        x, count = x * real, real.sum(1)  # no feature is under 0, so padding at 0 never raises a maximum
        return torch.cat([x.sum(1) / count.clamp(min=1), x.amax(1), count.log1p()], 1)
