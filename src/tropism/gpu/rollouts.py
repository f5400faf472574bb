"""A whole rollout of a compiled task on a GPU: the network and the environments take turns there, in a graph.

Between rollouts the environments' state is the CPU's batch's. So checkpoints and `set_env` need nothing of their own,
and whatever goes wrong on the GPU, the CPU can take the same steps.
"""

import warnings
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tropism.capture import Captured
from tropism.devices import generator_for, is_gpu, upload
from tropism.envs.backends.compiled import NativeBatch, units_of
from tropism.envs.on_gpu import fits_gpu
from tropism.envs.stepping import Ongoing
from tropism.errors import require
from tropism.fused import Chooser, FusedObserver
from tropism.gpu.stepper import Carried, Envs, Network, Now, Shuttle, Stepper, forward
from tropism.nets.encoder import evaluating
from tropism.policy import Policy
from tropism.rollout import Ends, Episodes, GpuRollout, Inputs, Rollout
from tropism.seeding import episode_seeds
from tropism.spaces import MASK, ROOT

_STEPS_IN_A_GRAPH = 16
_CHECKED = slice(256)  # copies, in the first rollout, the second, the fourth and so on
_LACKING = (
    "A GPU lacks some of NumPy, so write np.dot and np.linalg as loops. Its rng has only random, uniform, normal and "
    "integers. Or train with device='cpu', whose default budget may be smaller."
)
_KERNELS: dict[Any, Any] = {}


class GpuRollouts:
    def __init__(self, policy: Policy, batch: NativeBatch, network: Network | None = None) -> None:
        require("numba_cuda", "cuda")
        self._policy, self._batch, self._device = policy, batch, policy.device
        self._network, self._observer = network or partial(forward, policy), FusedObserver(policy.observer)
        self._choose = Chooser(policy)
        self._params: Any = None  # the batch's, at the last rollout
        self._rollouts = 0  # with those
        self.refusal: str | None = None
        """Why the CPU steps the environments instead, if it does."""
        self._has_warned = False

    @classmethod
    def of(cls, policy: Policy, batch: Any) -> "GpuRollouts | None":
        """None unless the policy is on a GPU, and the environments can be too."""
        return cls(policy, batch) if is_gpu(policy.device) and fits_gpu(batch) else None

    def noise(self, rng: np.random.Generator, steps: int) -> np.ndarray | Tensor:
        """As `Chooser.noise`. Much of it is drawn on the GPU."""
        actions, shape = self._policy.actions, (steps, self._batch.size)
        if (generator := generator_for(steps * self._batch.size, rng, self._device)) is None:
            return self._choose.noise(rng, *shape)
        draws = [(torch.rand, actions.choices), (torch.randn, actions.dimensions)]
        parts = [draw(*shape, size, generator=generator, device=self._device) for draw, size in draws if size]
        return torch.cat(parts, -1) if len(parts) > 1 else parts[0]

    def take(
        self, steps: int, first: Inputs, state: np.ndarray, ongoing: Ongoing, noise: np.ndarray | Tensor
    ) -> tuple[GpuRollout, Inputs, np.ndarray] | None:
        """A rollout that follows from the inputs [B] and the state [B, S], and then the inputs and state after it.

        `noise` is as from `Chooser.noise`, or has the seeds [B] of `Chooser.episode_noise`. The rollout lasts until the
        next. It gives None, with nothing changed, if the CPU must take these steps and all later ones.
        """
        if self.refusal or not self._step(steps, first, state, ongoing, noise):
            self._warn()
            return None
        after, stepper = self._shuttle.fetch(), self._stepper
        if after.envs.faults.any():  # no warning yet: the CPU will name the line, if it meets the fault too
            self.refusal = "its functions failed there, or wrote to an array that the same expression reads"
            return None
        rollout = self._rollout(steps)
        self._rollouts += 1
        if self._rollouts.bit_count() == 1 and (difference := self._difference(rollout.on_host(_CHECKED), ongoing)):
            self.refusal = f"{difference} there is not what the CPU gives"
            self._warn()
            return None
        for array, values in zip(self._host_envs(ongoing), after.envs):
            array[:] = values
        ongoing.lengths[:] = after.envs.elapsed
        return rollout, stepper.inputs(after.now).map(np.copy), after.state.copy()

    def note_episodes(self, rollout: GpuRollout) -> None:
        out, endings = self._stepper.out, rollout.ended.flatten().nonzero()  # type: ignore[call-overload]
        returns, lengths = torch.cat([out.returns.take(endings), out.lengths.take(endings)], 1).numpy(force=True).T
        rollout.episodes = Episodes(returns.tolist(), lengths.astype(int).tolist())  # type: ignore[assignment]

    def _host_envs(self, ongoing: Ongoing) -> tuple[np.ndarray, ...]:
        arrays = self._batch.env_arrays
        return arrays.states, arrays.generators, arrays.elapsed, ongoing.begun, ongoing.returns

    def _carried(self, first: Inputs, state: np.ndarray, ongoing: Ongoing, seeds: np.ndarray | int) -> Carried:
        size, statistics = self._batch.size, self._observer.statistics()
        if self._observer.size:
            normalized = self._observer.vector(first.obs, size, statistics)
        else:  # the network normalises an image itself, and a kernel's arrays must not be empty
            statistics = statistics._replace(mean=np.zeros(1), scale=np.ones(1), tail=np.ones(1), clip=np.inf)
            normalized = np.zeros((size, 1), np.float32)
        fresh = np.zeros(size, bool), np.zeros(size, np.int64), np.full(size, seeds, np.int64)
        envs = Envs._make([*self._host_envs(ongoing), *fresh, np.stack(statistics[:3]), np.array(statistics[3:5])])
        legal = first.obs.get(MASK, np.ones((size, 1), bool))
        now = Now(first.obs[ROOT].reshape(size, -1), legal, *first[1:], normalized)
        return Carried(envs, now, state, np.append(self._batch.params.packed, np.uint8(0)))  # never empty

    def _step(self, steps: int, first: Inputs, state: np.ndarray, ongoing: Ongoing, noise: Any) -> bool:
        batch, are_seeds = self._batch, noise.ndim == 1
        carried = self._carried(first, state, ongoing, noise if are_seeds else -1)
        if batch.params is not self._params:
            if self._params is None or batch.params.layout != self._params.layout:
                self._shuttle, normalizes = Shuttle(carried, self._device), carried.envs.limits[1] < np.inf
                self._stepper = Stepper(self._network, batch, self._shuttle.tensors, ongoing.key, normalizes)
                self._captured = Captured(self._stepper.steps, "Acting")
            self._params, self._rollouts = batch.params, 0
        stepper = self._stepper
        if stepper.kernel is None and not self._compile():
            return False
        if steps > len(stepper.noise):
            stepper.make_room(steps)
        self._shuttle.send(carried)
        stepper.begin()
        if not are_seeds:
            stepper.noise[:steps] = upload(noise, self._device)
        try:
            with evaluating(self._policy), self._captured.trusting():
                for done in range(0, steps, _STEPS_IN_A_GRAPH):
                    self._captured(min(steps - done, _STEPS_IN_A_GRAPH))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # if it is the network's, acting step by step will raise it again
            self.refusal = f"the GPU raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"
        return not self.refusal

    def _rollout(self, steps: int) -> GpuRollout:
        """The same one every time, so that a graph can read it where it lies."""
        stepper, out = self._stepper, self._stepper.out
        if steps not in stepper.rollouts:
            inputs = stepper.inputs([x[: steps + 1] for x in out[:5]])
            ends = Ends(out.terminated[:steps], out.truncated[:steps])
            final_obs = stepper.inputs([out.final_obs[:steps], out.final_legal[:steps], *ends, None]).obs
            live: Any = torch.ones_like(out.terminated[:steps])
            fields = inputs, stepper.states[: steps + 1], out.log_probs[:steps], ends, live
            most = -(-steps // int(self._batch.env_arrays.limit))
            stepper.rollouts[steps] = GpuRollout(*fields, final_obs, uploaded=inputs, most_truncated=most)
        return stepper.rollouts[steps]

    def _compile(self) -> bool:
        """Once for each version of the functions, each type of their parameters, and each way to choose actions."""
        batch, stepper = self._batch, self._stepper
        head, units = self._choose.head, units_of(self._policy.actions)
        choosing = [np.asarray(x).tobytes() for x in (*head, *units)]
        key = batch.program.version, batch.params.layout, self._device, *choosing
        if key not in _KERNELS:
            try:
                arguments = stepper.arguments(stepper.noise[0])
                _KERNELS[key] = import_module("tropism.gpu.kernel").Kernel(batch, head, units, arguments)
            except Exception as error:  # Numba and CUDA raise many kinds
                self.refusal = f"it cannot be compiled there: {batch.program.complaint(error)}\n{_LACKING}"
                return False
        stepper.kernel = _KERNELS[key]
        return True

    def _difference(self, rollout: Rollout, ongoing: Ongoing) -> str | None:
        """Take each copy's first step and first reset on the CPU too, and name anything that is not the same."""
        batch, ended, next_obs = self._batch, rollout.ended, rollout.inputs.select(1).obs
        spare = NativeBatch(batch.program, batch.params, batch.name, ended.shape[1], batch.env_arrays.limit)
        spare.restore({name: x[_CHECKED] if isinstance(x, np.ndarray) else {} for name, x in batch.state().items()})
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

    def complaint(self) -> str:
        text = f"{self._batch.name} is stepped on the CPU and not the GPU, which is slower, because {self.refusal}"
        return text if "\n" in text else f"{text}."

    def _warn(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(self.complaint(), stacklevel=1)


def _are_close(ours: np.ndarray, theirs: np.ndarray) -> bool:
    ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
    return bool(np.isclose(ours, theirs, rtol=1e-4, atol=1e-6 * np.abs(theirs).max() + 1e-12).all())
