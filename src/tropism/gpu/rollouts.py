"""A whole rollout of a compiled task on a GPU: the network and the environments take turns there, in a graph.

Between rollouts the environments' state is the CPU's batch's. So checkpoints and `set_env` need nothing of their own,
and whatever goes wrong on the GPU, the CPU can take the same steps.
"""

import warnings
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tropism.capture import Captured, launch
from tropism.capture.trees import leaves, mapped
from tropism.devices import is_gpu, upload
from tropism.envs.backends.compiled import NativeBatch, units_of
from tropism.envs.on_gpu import fits_gpu
from tropism.envs.stepping import Ongoing
from tropism.errors import require
from tropism.fused import Chooser
from tropism.nets.encoder import evaluating
from tropism.policy import Policy
from tropism.rollout import Inputs, Rollout
from tropism.seeding import episode_seeds
from tropism.spaces import MASK, ROOT

_STEPS_IN_A_GRAPH = 16
_KERNELS: dict[Any, Any] = {}

Network = Callable[[Inputs, Tensor], tuple[Tensor, Tensor]]
"""From one step's inputs [B] and the state [B, S], to the action distribution's parameters and the next state."""


class Envs(NamedTuple):
    """What B environments keep from step to step."""

    states: Any
    generators: Any
    elapsed: Any
    begun: Any
    returns: Any
    faults: Any  # set where a function has failed. That copy then stands still


class Steps(NamedTuple):
    """T steps, as `Rollout` describes them. The first six fields have a row more, for what came before."""

    obs: Any  # flat
    legal: Any  # one column wide if there is no mask
    starts: Any
    last_action: Any
    last_reward: Any
    states: Any
    log_probs: Any
    terminated: Any
    final_obs: Any  # this and the rest count only where an episode ended
    final_legal: Any
    returns: Any
    lengths: Any


class GpuRollouts:
    def __init__(self, policy: Policy, batch: NativeBatch, network: Network | None = None) -> None:
        require("numba_cuda", "cuda")
        self._policy, self._batch, self._device = policy, batch, policy.device
        self._stepper = _Stepper(network or partial(_forward, policy), batch)
        self._captured = Captured(self._stepper.steps, "Acting")
        self.refusal: str | None = None
        """Why the CPU steps the environments instead, if it does."""
        self._has_warned = False

    @classmethod
    def of(cls, policy: Policy, batch: Any) -> "GpuRollouts | None":
        """None unless the policy is on a GPU, and the environments can be too."""
        return cls(policy, batch) if is_gpu(policy.device) and fits_gpu(batch) else None

    def fill(self, rollout: Rollout, ongoing: Ongoing, noise: np.ndarray) -> list[tuple[float, int]] | None:
        """As `fused.fill_rollout`. None, with nothing changed, if the CPU must take these steps and all later ones."""
        steps = None if self.refusal else self._take(rollout, ongoing, noise)
        if steps is None:
            self._warn()
            return None
        if self._stepper.envs.faults.any():  # no warning yet: the CPU will name the line, if it meets the fault too
            self.refusal = "its functions failed there, or wrote to an array that the same expression reads"
            return None
        inputs = self._stepper.inputs(steps, slice(None))
        arrays = [*map(rollout.inputs.obs.get, inputs.obs), *rollout.inputs[1:], rollout.states, rollout.log_probs]
        for array, tensor in zip([*arrays, rollout.ends.terminated], [*inputs.obs.values(), *steps[2:8]], strict=True):
            torch.from_numpy(array).copy_(tensor)
        rollout.ends.truncated[:] = rollout.ended & ~rollout.ends.terminated
        where = steps.starts[1:].nonzero(as_tuple=True)
        seen, legal, returns, lengths = (field[where].numpy(force=True) for field in steps[-4:])
        rollout.final_obs = {ROOT: self._batch.in_space(seen)} | ({MASK: legal} if MASK in inputs.obs else {})
        if difference := self._difference(rollout, ongoing):
            self.refusal, rollout.final_obs = f"{difference} there is not what the CPU gives", {}
            self._warn()
            return None
        for array, tensor in zip(self._host_envs(ongoing)[:-1], self._stepper.envs):
            torch.from_numpy(array).copy_(tensor)
        ongoing.lengths[:], rollout.uploaded = self._batch.env_arrays.elapsed, inputs
        return list(zip(returns.tolist(), lengths.tolist()))

    def _host_envs(self, ongoing: Ongoing) -> Envs:
        arrays, faults = self._batch.env_arrays, np.zeros(self._batch.size, bool)
        return Envs(arrays.states, arrays.generators, arrays.elapsed, ongoing.begun, ongoing.returns, faults)

    def _take(self, rollout: Rollout, ongoing: Ongoing, noise: np.ndarray) -> Steps | None:
        stepper, batch, send = self._stepper, self._batch, partial(upload, device=self._device)
        obs, *rest = rollout.seen(0)
        now = obs[ROOT].reshape(batch.size, -1), obs.get(MASK, np.ones((batch.size, 1), bool)), *rest
        params = np.pad(batch.params.packed, (0, 1))  # never empty
        stepper.load(ongoing.key, *mapped(send, np.ndarray, (self._host_envs(ongoing), now, params)))
        noises = send(noise).split(_STEPS_IN_A_GRAPH)
        if not self._compile(noises[0]):
            return None
        try:
            with evaluating(self._policy), self._captured.trusting():
                first, *later = map(self._captured, noises)
        except Exception as error:  # if it is the network's, acting step by step will raise it again
            self.refusal = f"the GPU raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"
            return None
        rows = [len(x) - len(noises[0]) for x in first]  # that repeat the last of the steps before
        return Steps._make(torch.cat([x, *(each[n][rows[n] :] for each in later)]) for n, x in enumerate(first))

    def _compile(self, noise: Tensor) -> bool:
        """Once for each version of the functions, each type of their parameters, and each way to choose actions."""
        batch, stepper = self._batch, self._stepper
        head, units = Chooser(self._policy).head, units_of(self._policy.actions)
        choosing = [np.asarray(x).tobytes() for x in (*head, *units)]
        key = batch.program.version, batch.params.layout, self._device, *choosing
        if key not in _KERNELS:
            try:
                arguments = stepper.arguments(0, noise[0], noise[0], stepper.blank(1))
                _KERNELS[key] = import_module("tropism.gpu.kernel").Kernel(batch, head, units, arguments)
            except Exception as error:  # Numba and CUDA raise many kinds
                self.refusal = f"it cannot be compiled there: {batch.program.complaint(error)}"
                return False
        stepper.kernel = _KERNELS[key]
        return True

    def _difference(self, rollout: Rollout, ongoing: Ongoing) -> str | None:
        """Take every copy's first step and first reset on the CPU too, and name anything that is not the same."""
        batch, ended, next_obs = self._batch, rollout.ended, rollout.inputs.select(1).obs
        spare = NativeBatch(batch.program, batch.params, batch.name, batch.size, batch.env_arrays.limit)
        spare.restore(batch.state() | {"set": {}})
        step = spare.step(self._policy.actions.decode(rollout.actions[0]))
        pairs = {"the reward": (rollout.rewards[0], step.reward), "an ending": (ended[0], step.ended)}
        for path, leaf in step.obs.items():
            seen = next_obs[path].copy()
            seen[ended[0]] = rollout.final_obs[path][: np.count_nonzero(ended[0])]
            pairs[f"a step's {'mask' if path == MASK else 'observation'}"] = seen, leaf
        if len(reset := np.flatnonzero(ended.any(0))):
            fresh = spare.reset(reset, episode_seeds(ongoing.key, reset, ongoing.begun[reset]))[ROOT]
            pairs["a reset"] = rollout.inputs.obs[ROOT][ended.argmax(0)[reset] + 1, reset], fresh
        return next((name for name, pair in pairs.items() if not _are_close(*pair)), None)

    def _warn(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            text = f"{self._batch.name} is stepped on the CPU and not the GPU, which is slower, because {self.refusal}"
            warnings.warn(text if "\n" in text else f"{text}.", stacklevel=1)


def _are_close(ours: np.ndarray, theirs: np.ndarray) -> bool:
    ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
    return bool(np.isclose(ours, theirs, rtol=1e-4, atol=1e-6 * np.abs(theirs).max() + 1e-12).all())


def _forward(policy: Policy, inputs: Inputs, state: Tensor) -> tuple[Tensor, Tensor]:
    params, _, state = policy(inputs.select(None), state)
    return params[0], state


class _Stepper:
    """All that the graph reads. Its tensors last, since a graph holds their addresses."""

    def __init__(self, network: Network, batch: NativeBatch) -> None:
        self._network, self._limit, self._is_masked = (
            network,
            int(batch.env_arrays.limit),
            batch.definition.mask_size > 0,
        )
        self._obs_shape = batch.definition.observation_space.shape
        self.kernel: Any = None
        self._params = torch.empty(0)

    def load(self, key: int, envs: Envs, now: tuple, params: Tensor) -> None:
        """`now` has the first row of the first six fields of `Steps`."""
        if len(params) != len(self._params):
            self.envs, self._now, self._params = envs, now, params
        for lasting, fresh in zip(leaves((self.envs, self._now, self._params)), leaves((envs, now, params))):
            lasting.copy_(fresh)
        self._key = key

    def blank(self, steps: int) -> Steps:
        obs, legal, starts, _, reward, _ = self._now
        before = [x.new_zeros(steps + 1, *x.shape) for x in self._now]
        for rows, x in zip(before, self._now):
            rows[0] = x
        like = reward.float(), starts, obs, legal, reward, self.envs.elapsed
        return Steps(*before, *(x.new_zeros(steps, *x.shape) for x in like))

    def inputs(self, steps: Steps, t: Any) -> Inputs:
        obs = {ROOT: steps.obs[t].view(*steps.starts[t].shape, *self._obs_shape)}
        obs |= {MASK: steps.legal[t]} if self._is_masked else {}
        return Inputs(obs, steps.starts[t], steps.last_action[t], steps.last_reward[t])

    def arguments(self, t: int, outputs: Tensor, noise: Tensor, out: Steps) -> tuple:
        """The kernel has no use for the states, and cannot be given an array that is empty."""
        return t, self._key, self._limit, self._params, outputs, noise, self.envs, out._replace(states=out.log_probs)

    def steps(self, noise: Tensor) -> Steps:
        out = self.blank(len(noise))
        for t in range(len(noise)):
            outputs, out.states[t + 1] = self._network(self.inputs(out, t), out.states[t])
            arguments = self.arguments(t, outputs.detach().float().contiguous(), noise[t], out)
            launch(self.kernel, *arguments, writes=(self.envs, out))
        for lasting, rows in zip(self._now, out):
            lasting.copy_(rows[-1])
        return out
