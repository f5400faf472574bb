"""A compiled task that uses all that one may, and has a fault for each value of its parameter `fault`."""

import math

import numpy as np
from gymnasium.spaces import Box, MultiDiscrete

import tropism as tp

OUT_OF_BOUNDS, NAN, OVERFLOW, OVERLAP = range(1, 5)


def reset(state, params, rng):
    state[0], state[1] = rng.uniform(-1, 1), rng.integers(-1, 2)


def step(state, action, params, rng):
    state[1] += action[0] - 1 + params.currents[int(action[1])] + rng.normal(0.0, params.normal)
    state[:1] += state[1:2]
    state[2] += 1
    if state[2] == 3:
        if params.fault == OUT_OF_BOUNDS:
            state[int(state[2])] = 1.0
        elif params.fault == NAN:
            state[0] = np.sqrt(-state[2])
        elif params.fault == OVERFLOW:
            state[0] = params.fault * 2**62
        elif params.fault == OVERLAP:
            state[1:] += state[:-1]
    return -math.fabs(state[0]) + rng.random(), abs(state[0]) > 5


def observe(state, params, obs):
    obs[:] = state


def mask(state, params, legal):
    legal[0] = state[0] > 0


Boat = tp.compiled_env(
    reset,
    step,
    observe,
    mask=mask,
    state_size=3,
    params={"currents": [0.1, -0.2], "normal": 0.1, "fault": 0},
    observation_space=Box(-np.inf, np.inf, (3,)),
    action_space=MultiDiscrete([3, 2]),
)


def paint(state, params, obs):
    obs[:] = 0.5
    for k in range(3):
        obs[73 * k] = 1 / (1 + state[k] ** 2)


PicturedBoat = tp.compiled_env(
    reset,
    step,
    paint,
    state_size=3,
    params={"currents": [0.1, -0.2], "normal": 0.1, "fault": 0},
    observation_space=Box(0, 1, (3, 8, 8)),
    action_space=MultiDiscrete([3, 2]),
)
