"""A whole rollout of a feed-forward policy on a native task, in one kernel."""

import numpy as np

from tropism import seeding
from tropism.kernels import mlp
from tropism.kernels.acting import choose, normalize
from tropism.kernels.jit import exact
from tropism.tasks import classic as tasks

_episode_seed = exact(seeding.mix)


@exact
def roll_out(
    envs: tuple, counters: tuple, policy: tuple, bounds: tuple, noise: np.ndarray, out: tuple
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Take len(noise) steps in every slot, and fill in `out`: the arrays of a rollout whose first row is set.

    Returns the last observation, the return and the length of each episode that ended.
    """
    task, limit, states, elapsed = envs
    key, episodes, returns, lengths = counters
    statistics, net, work, head = policy
    scale, offset, low, high = bounds
    obs, starts, actions, rewards, log_probs, terminated, truncated = out
    steps, size, width = len(noise), len(states), obs.shape[2]
    x, no_mask = np.empty((size, width), np.float32), np.empty((0, 0), np.bool_)
    final_obs = np.empty((steps * size, width), np.float32)
    final_returns, final_lengths, ended = np.empty(steps * size), np.empty(steps * size, np.int64), 0
    for t in range(steps):
        normalize(statistics, obs[t], x)
        choose(head, mlp.forward(net, x, work), no_mask, noise[t], actions[t + 1], log_probs[t])
        for b in range(size):
            state, seen = states[b], obs[t + 1, b]
            action = np.float32(min(max(actions[t + 1, b, 0] * scale + offset, low), high))
            rewards[t + 1, b], terminated[t, b] = tasks.step(task, state, np.float64(action))
            tasks.observe(task, state, seen)
            elapsed[b] += 1
            lengths[b] += 1
            returns[b] += rewards[t + 1, b]
            truncated[t, b] = elapsed[b] >= limit and not terminated[t, b]
            starts[t + 1, b] = terminated[t, b] or truncated[t, b]
            if starts[t + 1, b]:
                for j in range(width):
                    final_obs[ended, j] = seen[j]
                final_returns[ended], final_lengths[ended] = returns[b], lengths[b]
                ended += 1
                seed = _episode_seed(key, np.uint64(b), np.uint64(episodes[b]))
                tasks.reset(task, np.int64(seed).item(), state)
                tasks.observe(task, state, seen)
                episodes[b] += 1
                elapsed[b], lengths[b], returns[b] = 0, 0, 0.0
    return final_obs[:ended], final_returns[:ended], final_lengths[:ended]
