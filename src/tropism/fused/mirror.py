"""A copy of a policy that acts by kernels, and catches up with the policy whenever it is asked to."""

from itertools import chain
from operator import is_
from typing import Any

import numpy as np
import torch

from tropism.fused.built_in import layers_of
from tropism.fused.choice import head_of
from tropism.fused.observer import FusedObserver
from tropism.kernels import recurrence
from tropism.kernels.lookup import WIDTH
from tropism.kernels.player import CoreSpec, Player, PolicySpec
from tropism.kernels.vectors import gather_changes
from tropism.nets.network import PolicyNetwork
from tropism.nets.normalizer import normalizers_in
from tropism.spaces import Obs


def spec_of(policy: PolicyNetwork) -> PolicySpec:
    memory, settings, actions, core = policy.memory, policy.settings, policy.actions, None
    if memory.core is not None:
        flags = settings.core_skip, settings.action_input, settings.reward_input
        inputs = memory.input_layer.sizes[0], layers_of(memory.input_layer)
        core = CoreSpec(recurrence.CODES[memory.core.kind], memory.core.size, *flags, actions.bounded, *inputs)
    observer, free = FusedObserver(policy.observer), sum(p.numel() for p in policy.head.parameters())
    head, weights = head_of(policy, np.zeros(free, np.float32)), sum(p.numel() for p in policy.parameters())
    return PolicySpec(observer.layout, observer.size, core, layers_of(policy.mlp), head, actions.size, weights)


class Mirror:
    """For a policy to which `applies`. It holds no reference to the policy itself, and leaves it alone."""

    def __init__(self, policy: PolicyNetwork, rows: int) -> None:
        self.player, self._observer = Player(spec_of(policy), rows), FusedObserver(policy.observer)
        statistics = [tensor for each in normalizers_in(policy.observer).values() for tensor in (each.mean, each.var)]
        self._tensors, self._weights = [*policy.parameters(), *statistics], slice(-len(statistics))
        self._edges = np.cumsum([0, *(parameter.numel() for parameter in policy.parameters())])
        fields = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")
        registries = [getattr(module, field) for module in policy.modules() for field in fields]
        self._empty = [registry for registry in registries if not registry]  # most are, and that is quick to check
        self._registries = [registry.values() for registry in registries if registry]
        self._parts = self._present_parts()
        self._addresses: list[int] = []
        self._sources, self._statistics = np.zeros(0, np.int64), list[bytes]()

    @classmethod
    def of(cls, policy: PolicyNetwork, rows: int) -> "Mirror | None":
        """One that has caught up, unless a weight is laid out in a way that it cannot copy."""
        mirror = cls(policy, rows)
        return mirror if mirror.catch_up() else None

    def _present_parts(self) -> list[Any]:
        return list(chain.from_iterable(self._registries))

    def catch_up(self, only: Obs | None = None) -> bool:
        """Copy any weights or statistics that have changed. False if the policy is no longer one that this can copy.

        Given the `only` observation that it will act on, it copies no more of a lookup's table than that needs.
        """
        parts = self._present_parts()
        if any(self._empty) or len(parts) != len(self._parts) or not all(map(is_, parts, self._parts)):
            return False
        if not self._tensors[0].is_cpu:
            return self._download()
        addresses = [tensor.data_ptr() for tensor in self._tensors]
        moved = addresses != self._addresses
        if moved and not self._look_up(addresses):
            return False
        statistics = [view.tobytes() for view in self._views[self._weights.stop :]]
        if only is not None and self._observer.layout.ids:
            self._copy_rows(only)
            changed = gather_changes(self._sources[1:], self._edges[1:], self.player.weights)
        else:
            changed = gather_changes(self._sources, self._edges, self.player.weights)
        if moved or changed or statistics != self._statistics:
            self._statistics = statistics
            self.player.load(self._observer.statistics())
        return True

    def _download(self) -> bool:
        weights = torch.cat([each.detach().flatten() for each in self._tensors[self._weights]])
        if fits := weights.dtype == torch.float32 and len(weights) == self._edges[-1]:
            self.player.load(self._observer.statistics(), weights.numpy(force=True))
        return fits

    def _copy_rows(self, obs: Obs) -> None:
        """The table is the first of the weights, and `obs` is within its space."""
        for path, entry, start, _, first_row in self._observer.layout.ids:
            row = first_row + obs[path].item(entry) - start
            self.player.weights[row * WIDTH : (row + 1) * WIDTH] = self._views[0][row]

    def _look_up(self, addresses: list[int]) -> bool:
        """The views keep their memory alive, so that an address is not used again for something else."""
        weights = self._tensors[self._weights]
        if not all(p.is_cpu and p.element_size() == 4 and p.is_contiguous() for p in weights):
            return False
        if [p.numel() for p in weights] != np.diff(self._edges).tolist():
            return False
        self._views, self._statistics = [tensor.detach().numpy() for tensor in self._tensors], []
        self._addresses, self._sources = addresses, np.array(addresses[self._weights])
        return True
