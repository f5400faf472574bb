"""Steps a batch of environments with a policy, and keeps episodes going from one rollout to the next."""

import warnings
from functools import cached_property
from typing import Any

import numpy as np

from tropism.envs.backends.compiled import NativeBatch
from tropism.envs.journal import resumable
from tropism.envs.task import Task
from tropism.experience.checks import Checker
from tropism.experience.rollout import Episode, Rollout
from tropism.fused.whole_rollout import roll_out
from tropism.maths.returns import Ends
from tropism.policy import Inputs, Policy
from tropism.policy.actors import Actor
from tropism.seeding import derive, episode_seeds, stream
from tropism.spaces import Obs


class Collector:
    def __init__(self, task: Task, policy: Policy, num_envs: int, seed: int, fused: bool) -> None:
        self.policy, self._fused = policy, fused
        self._check = Checker(task.name, policy.observer)
        self._key, self._rng = derive(seed, "episodes"), stream(seed, "actions")
        self.batch = resumable(task.open(num_envs))
        self.size = size = self.batch.size
        self._slots = np.arange(size)
        self._episodes = np.zeros(size, np.int64)  # how many each slot has begun
        self._returns, self._lengths = np.zeros(size), np.zeros(size, np.int64)  # of the episodes under way
        self._state = np.zeros((size, policy.memory.state_size), np.float32)
        self._next: Inputs | None = None  # [B]: what the policy sees next

    @cached_property
    def _actor(self) -> Actor:
        return Actor(self.policy, self._fused)

    def collect(self, steps: int, *, uniform: bool = False) -> Rollout:
        """Take `steps` steps in every environment. With `uniform`, continuous actions are drawn evenly instead."""
        rollout, actor = self._blank(steps), self._actor
        noise = actor.noise(self._rng, steps, self.size)
        if isinstance(self.batch, NativeBatch) and actor.fused and not self.policy.recurrent and not uniform:
            self._fill_natively(rollout, noise)
        else:
            with actor.acting():
                self._fill(rollout, noise, uniform)
        self._next, self._state = rollout.inputs.select(-1), rollout.states[-1]
        return rollout

    def _blank(self, steps: int) -> Rollout:
        """A rollout with only its first row of inputs filled in."""
        size = self.size
        if self._next is None:
            no_action = np.zeros((size, self.policy.actions.size), np.float32)
            self._next = Inputs(self._reset(self._slots), np.ones(size, bool), no_action, np.zeros(size))

        def extend(row: np.ndarray) -> np.ndarray:
            array = np.empty((steps + 1, *row.shape), row.dtype)
            array[0] = row
            return array

        inputs = Inputs({path: extend(leaf) for path, leaf in self._next.obs.items()}, *map(extend, self._next[1:]))
        ends = Ends(np.empty((steps, size), bool), np.empty((steps, size), bool))
        log_probs, live = np.empty((steps, size), np.float32), np.ones((steps, size), bool)
        return Rollout(inputs, extend(self._state), log_probs, ends, live, {}, [])

    def _fill(self, rollout: Rollout, noise: np.ndarray, uniform: bool) -> None:
        inputs, finals = rollout.inputs, []
        for t in range(len(noise)):
            choice = self._actor(inputs.select(slice(t, t + 1)), rollout.states[t], noise[t])
            actions = self._rng.uniform(-1, 1, noise[t].shape).astype(np.float32) if uniform else choice.actions
            step = self.batch.step(self.policy.actions.decode(actions))
            if step.idle is not None:
                rollout.live[t] = ~step.idle
            self._returns += step.reward
            self._lengths += rollout.live[t]
            self._check(step.obs, step.reward, self._slots, self._lengths)

            rollout.log_probs[t], rollout.states[t + 1] = choice.log_probs, choice.state
            rollout.ends.terminated[t], rollout.ends.truncated[t] = step.terminated, step.truncated
            inputs.last_action[t + 1], inputs.last_reward[t + 1] = actions, step.reward
            inputs.starts[t + 1] = step.terminated | step.truncated
            for path, leaf in step.obs.items():
                inputs.obs[path][t + 1] = leaf
            ended = inputs.starts[t + 1].nonzero()[0]
            if len(ended):
                finals.append({path: leaf[ended] for path, leaf in step.obs.items()})
                for slot in ended[rollout.live[t, ended]].tolist():
                    episode = Episode(float(self._returns[slot]), int(self._lengths[slot]), step.metrics.get(slot, {}))
                    rollout.episodes.append(episode)
                for path, leaf in self._reset(ended).items():
                    inputs.obs[path][t + 1, ended] = leaf
        for path, leaf in inputs.obs.items():
            rollout.final_obs[path] = np.concatenate([final[path] for final in finals]) if finals else leaf[0, :0]

    def _fill_natively(self, rollout: Rollout, noise: np.ndarray) -> None:
        """The same as `_fill`, in one kernel."""
        batch, fused, actions = self.batch, self._actor.fused, self.policy.actions
        assert isinstance(batch, NativeBatch) and fused is not None
        ((path, obs),) = rollout.inputs.obs.items()
        bounds = (actions.scale[0], actions.offset[0], actions.low[0], actions.high[0]) if actions.continuous else None
        rollout.final_obs[path], returns, lengths = roll_out(
            (batch.task, batch.limit, batch.states, batch.elapsed),
            (np.uint64(self._key), self._episodes, self._returns, self._lengths),
            (fused.observer.statistics, fused.mlp.net, fused.mlp.workspace(self.size), fused.head),
            bounds or (1.0, 0.0, -np.inf, np.inf),
            noise,
            (obs, *rollout.inputs[1:], rollout.log_probs, *rollout.ends),
        )
        rollout.episodes += [Episode(total, length, {}) for total, length in zip(returns.tolist(), lengths.tolist())]

    def _reset(self, slots: np.ndarray) -> Obs:
        obs = self.batch.reset(slots, episode_seeds(self._key, slots, self._episodes[slots]))
        self._episodes[slots] += 1
        self._returns[slots], self._lengths[slots] = 0.0, 0
        self._check(obs, None, slots, self._lengths)
        return obs

    def state(self) -> dict[str, Any]:
        return {
            "rng": self._rng.bit_generator.state,
            "episodes": self._episodes,
            "returns": self._returns,
            "lengths": self._lengths,
            "state": self._state,
            "next": None if self._next is None else tuple(self._next),
            "envs": None if self._next is None else self.batch.state(),
        }

    def restore(self, state: dict[str, Any]) -> bool:
        """Returns whether the episodes that were under way go on. If they cannot, fresh ones start."""
        self._rng.bit_generator.state = state["rng"]
        self._episodes[:], self._returns[:], self._lengths[:] = state["episodes"], state["returns"], state["lengths"]
        self._state, self._next = state["state"], None
        if state["next"] is None:
            return True
        if self.batch.restore(state["envs"]):
            self._next = Inputs(*state["next"])
            return True
        warnings.warn(
            f"The episodes under way in {self._check.name} could not be restored, because its environments do not "
            "repeat from a seed. Training goes on from fresh episodes, so it will differ from an unbroken run.",
            stacklevel=1,
        )
        return False

    def close(self) -> None:
        self.batch.close()
