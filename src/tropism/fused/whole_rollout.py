"""A whole rollout on a compiled task, in one kernel: the twin of the collector's loop."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tropism import seeding
from tropism.envs.backends.compiled import NativeBatch, Slots, Units, decode
from tropism.envs.batch import Batch
from tropism.kernels.acting import normalize
from tropism.kernels.jit import exact
from tropism.kernels.player import Network, Player, call_decide, call_remember
from tropism.kernels.vectors import matrix
from tropism.spaces import ROOT, Actions
from tropism.tasks import classic

if TYPE_CHECKING:
    from tropism.experience.collector import Ongoing
    from tropism.experience.rollout import Rollout

_episode_seed = exact(seeding.mix)


class Arrays(NamedTuple):
    """A rollout's arrays, as `Rollout` describes them."""

    obs: np.ndarray
    starts: np.ndarray
    last_action: np.ndarray
    last_reward: np.ndarray
    states: np.ndarray
    log_probs: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray


def fill_rollout(
    player: Player | None, actions: Actions, batch: Batch, ongoing: "Ongoing", noise: np.ndarray, rollout: "Rollout"
) -> list[tuple[float, int]] | None:
    """Fill in a rollout whose first row is set, and give the return and length of each episode that ended.

    Gives None, having done nothing, unless one kernel can run both the policy and the environments.
    """
    if player is None or not isinstance(batch, NativeBatch):
        return None
    obs, starts, last_action, last_reward = rollout.inputs
    arrays = Arrays(obs[ROOT], starts, last_action, last_reward, rollout.states, rollout.log_probs, *rollout.ends)
    rollout.final_obs[ROOT], returns, lengths = _roll_out(
        player.network(), Units.of(actions), batch.slots, ongoing, noise, arrays
    )
    return list(zip(returns.tolist(), lengths.tolist()))


@exact
def _roll_out(
    network: Network, units: Units, slots: Slots, ongoing: "Ongoing", noise: np.ndarray, out: Arrays
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Take len(noise) steps in every slot. Returns the last observation, return and length of each ended episode."""
    steps, size, width = len(noise), len(slots.states), out.obs.shape[2]
    mlp, no_mask = network.mlp, np.empty((0, 0), np.bool_)
    final_obs = np.empty((steps * size, width), np.float32)
    final_returns, final_lengths, ended = np.empty(steps * size), np.empty(steps * size, np.int64), 0
    for t in range(steps):
        normalize(network.statistics, out.obs[t], network.features)
        if network.remember:
            for b in range(size):
                for j in range(out.states.shape[2]):
                    out.states[t + 1, b, j] = out.states[t, b, j]
            before = network.features, out.starts[t], out.last_action[t], out.last_reward[t]
            call_remember(
                network.remember,
                (network.memory, *before, out.states[t + 1], matrix(mlp.work, mlp.x, size, mlp.inputs)),
            )
        call_decide(network.decide, (mlp, network.head, no_mask, noise[t], out.last_action[t + 1], out.log_probs[t]))
        for b in range(size):
            state, seen = slots.states[b], out.obs[t + 1, b]
            reward, terminated = classic.step(slots.task, state, decode(units, out.last_action[t + 1, b, 0]))
            classic.observe(slots.task, state, seen)
            slots.elapsed[b] += 1
            ongoing.lengths[b] += 1
            ongoing.returns[b] += reward
            truncated = slots.elapsed[b] >= slots.limit and not terminated
            out.last_reward[t + 1, b], out.starts[t + 1, b] = reward, terminated or truncated
            out.terminated[t, b], out.truncated[t, b] = terminated, truncated
            if terminated or truncated:
                for j in range(width):
                    final_obs[ended, j] = seen[j]
                final_returns[ended], final_lengths[ended] = ongoing.returns[b], ongoing.lengths[b]
                ended += 1
                seed = _episode_seed(np.uint64(ongoing.key), np.uint64(b), np.uint64(ongoing.begun[b]))
                classic.reset(slots.task, np.int64(seed).item(), state)
                classic.observe(slots.task, state, seen)
                ongoing.begun[b] += 1
                slots.elapsed[b], ongoing.lengths[b], ongoing.returns[b] = 0, 0, 0.0
    return final_obs[:ended], final_returns[:ended], final_lengths[:ended]
