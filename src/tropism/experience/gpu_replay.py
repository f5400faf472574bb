"""A replay's observations on a GPU, so that each is sent there once, and not whenever it is drawn.

The host keeps its own for checkpoints, and draws the steps. Where the GPU has no room, the host also gathers them. The
numbers are the same either way, so a run does not depend on how much memory happens to be free.
"""

from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from tropism.devices import upload, widened
from tropism.experience.replay import PLACE, Replay
from tropism.nets.observer import VECTOR, Observer
from tropism.spaces import MASK, Obs

_MOST_OF_FREE_MEMORY = 0.5
_BYTES_AT_ONCE = 32 << 20


class GpuReplay:
    def __init__(self, replay: Replay, observer: Observer, gpu: torch.device) -> None:
        self._replay, self._observer, self._gpu = replay, observer, gpu
        self._bytes: dict[str, Tensor] = {}  # [size, bytes] for each leaf
        self._like: dict[str, Tensor] = {}  # one row of each
        self._size, self._sent = 0, np.zeros(replay.columns, np.int64)  # the replay's size and cursor when last seen
        self._is_first_draw = True

    def prepared(self, obs: Obs) -> dict[str, Tensor]:
        """The observations that `obs` has the places of, ready for a network."""
        places = obs[PLACE]
        leaves = self._gathered(places.ravel())
        if self._observer.vector_size:
            leaves[VECTOR] = self._observer.vector(leaves)
        return {path: leaf.unflatten(0, places.shape) for path, leaf in leaves.items()}

    def _on_host(self, places: np.ndarray) -> Obs:
        return {path: widened(leaf) for path, leaf in self._replay.observations(places).items()}

    def _gathered(self, places: np.ndarray) -> dict[str, Tensor]:
        if not self._is_first_draw:  # the updates that follow that one take their memory first
            self._catch_up()
        self._is_first_draw = False
        if not self._bytes:
            return {path: upload(leaf, self._gpu) for path, leaf in self._on_host(places).items()}
        index = upload(places, self._gpu)
        return {
            path: self._bytes[path].index_select(0, index).view(like.dtype).view(len(places), *like.shape[1:])
            for path, like in self._like.items()
        }

    def _catch_up(self) -> None:
        replay = self._replay
        if replay.size != self._size or replay.has_masks != (MASK in self._like):
            self._make_room()
        if not self._bytes:
            return
        places, self._sent = replay.written_since(self._sent)
        most = max(1, _BYTES_AT_ONCE // replay.step_bytes)
        for some in (places[start : start + most] for start in range(0, len(places), most)):
            index = upload(some, self._gpu)
            for path, leaf in self._on_host(some).items():
                self._bytes[path].index_copy_(0, index, upload(leaf.reshape(len(some), -1).view(np.uint8), self._gpu))

    def _make_room(self) -> None:
        cuda, first = torch.get_device_module(self._gpu), self._on_host(np.zeros(1, np.int64))
        self._bytes, self._like = {}, {path: torch.from_numpy(leaf) for path, leaf in first.items()}
        self._size, self._sent = self._replay.size, np.zeros_like(self._sent)
        cuda.empty_cache()
        needed = self._size * sum(leaf.nbytes for leaf in first.values())
        if needed <= _MOST_OF_FREE_MEMORY * cuda.mem_get_info(self._gpu)[0]:
            with suppress(torch.OutOfMemoryError):  # another program took it meanwhile
                self._bytes = {
                    path: torch.empty(self._size, leaf.nbytes, dtype=torch.uint8, device=self._gpu)
                    for path, leaf in first.items()
                }
