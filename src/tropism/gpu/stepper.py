"""The tensors in which a GPU steps a compiled task, and the function that its graph holds."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tropism.capture import in_tiles, launch
from tropism.capture.trees import leaves, mapped
from tropism.envs.backends.compiled import NativeBatch
from tropism.nets.observer import NORMALIZED
from tropism.policy import Policy
from tropism.rollout import Inputs
from tropism.spaces import MASK, ROOT

Network = Callable[[Inputs, Tensor], tuple[Tensor, Tensor]]
"""From one step's inputs [B] and the state [B, S], to the action distribution's parameters and the next state."""
_TILE = 32  # copies


class Envs(NamedTuple):
    """What B environments keep from step to step, and what they are given."""

    states: Any
    generators: Any
    elapsed: Any
    begun: Any
    returns: Any
    faults: Any  # set where a function has failed. That copy then stands still
    clocks: Any  # the steps that each has taken in this rollout
    noise_seeds: Any  # from which an episode's action noise is drawn. Where one is negative, the noise is given
    statistics: Any  # [3, O]: the observations' mean, scale and tail
    limits: Any  # their knee and clip. The latter is infinite if they are not normalised


class Now(NamedTuple):
    """What the policy sees next, [B]."""

    obs: Any  # flat
    legal: Any  # one column wide if there is no mask
    starts: Any
    last_action: Any
    last_reward: Any
    normalized: Any


class Steps(NamedTuple):
    """T steps, as `Rollout` describes them. The first five fields are `Now`'s, with a row more for what came before."""

    obs: Any
    legal: Any
    starts: Any
    last_action: Any
    last_reward: Any
    log_probs: Any
    terminated: Any
    truncated: Any
    final_obs: Any  # this and the rest count only where an episode ended
    final_legal: Any
    returns: Any
    lengths: Any


class Carried(NamedTuple):
    """All that goes to the GPU before a rollout, and comes back after it."""

    envs: Envs
    now: Now
    state: Any  # the policy's
    params: Any  # the bytes of a record


class Shuttle:
    """Nested arrays, and tensors like them on a GPU. They all go either way in one copy."""

    def __init__(self, like: Any, device: torch.device) -> None:
        starts = [*accumulate((x.nbytes + -x.nbytes % 16 for x in leaves(like)), initial=0)]
        self._pinned = torch.zeros(starts[-1], dtype=torch.uint8).pin_memory()
        self._bytes = torch.zeros_like(self._pinned, device=device)

        def views(whole: Tensor) -> Any:
            parts = iter(starts)
            return mapped(lambda x: _view(whole[next(parts) :][: x.nbytes], x), np.ndarray, like)

        self.tensors, self._arrays = views(self._bytes), mapped(Tensor.numpy, Tensor, views(self._pinned))

    def send(self, arrays: Any) -> None:
        for own, given in zip(leaves(self._arrays), leaves(arrays)):
            own[...] = given
        self._bytes.copy_(self._pinned, non_blocking=True)

    def fetch(self) -> Any:
        """The arrays last until the next `send`."""
        self._pinned.copy_(self._bytes)
        return self._arrays


def _view(part: Tensor, like: np.ndarray) -> Tensor:
    return part.view(torch.from_numpy(np.empty(1, like.dtype)).dtype).view(like.shape)


def forward(policy: Policy, inputs: Inputs, state: Tensor) -> tuple[Tensor, Tensor]:
    return in_tiles(_forward, (inputs, state), policy, size=_TILE)


def _forward(rows: tuple[Inputs, Tensor], policy: Policy) -> tuple[Tensor, Tensor]:
    params, _, state = policy(rows[0].select(None), rows[1])
    return params[0], state


class Stepper:
    """All that the graph reads and writes. Its tensors last, since a graph holds their addresses."""

    def __init__(self, network: Network, batch: NativeBatch, carried: Carried, key: int, normalizes: bool) -> None:
        self._network, self._key, self._limit = network, key, int(batch.env_arrays.limit)
        self._obs_shape, self._is_masked = batch.definition.observation_space.shape, batch.definition.mask_size > 0
        self.carried, self._normalizes = carried, normalizes
        self.kernel: Any = None
        self.make_room(1)

    def make_room(self, steps: int) -> None:
        now = self.carried.now
        like = now.last_reward.float(), now.starts, now.starts, now.obs, now.legal, now.last_reward, now.last_reward
        before = [x.new_zeros(steps + 1, *x.shape) for x in (*now[:5], self.carried.state)]
        self.out, self.states = Steps(*before[:5], *(x.new_zeros(steps, *x.shape) for x in like)), before[5]
        self.rollouts: dict[int, Any] = {}  # views of these, by their number of steps
        self.noise = now.last_action.new_zeros(steps, *now.last_action.shape)

    def begin(self) -> None:
        firsts = [x[0] for x in (*self.out[:5], self.states)]
        torch._foreach_copy_(firsts, [*self.carried.now[:5], self.carried.state])

    def inputs(self, fields: Any) -> Inputs:
        """From the first five fields of `Now` or `Steps`, as tensors or as arrays."""
        obs, legal, starts, *rest = fields[:5]
        seen = {ROOT: obs.reshape(*starts.shape, *self._obs_shape)} | ({MASK: legal} if self._is_masked else {})
        return Inputs(seen, starts, *rest)

    def arguments(self, outputs: Tensor) -> tuple:
        carried = self.carried
        return self._key, self._limit, carried.params, outputs, self.noise, carried.envs, carried.now, self.out

    def steps(self, count: int) -> None:
        envs, now, state, _ = self.carried
        inputs = self.inputs(now)
        inputs.obs.update({NORMALIZED: now.normalized} if self._normalizes else {})
        for _ in range(count):
            outputs, following = self._network(inputs, state)
            launch(self.kernel, *self.arguments(outputs.detach().float().contiguous()), writes=(envs, now, self.out))
            if state.numel():
                state.copy_(following)
                self.states.index_copy_(0, envs.clocks[:1], state[None])
