"""Environments of a user's own. The classic ones are written for `compiled_env` plainly, with no tuning."""

import math

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Discrete

import tropism as tp


def cartpole_reset(state, params, rng):
    for i in range(4):
        state[i] = rng.uniform(-0.05, 0.05)


def cartpole_step(state, action, params, rng):
    x, speed, angle, spin = state[0], state[1], state[2], state[3]
    sin, cos, mass = math.sin(angle), math.cos(angle), params.cart_mass + params.pole_mass
    force = 10.0 if action[0] == 1 else -10.0
    push = (force + params.pole_mass * params.length * spin**2 * sin) / mass
    turn = (9.8 * sin - cos * push) / (params.length * (4 / 3 - params.pole_mass * cos**2 / mass))
    state[0] = x + 0.02 * speed
    state[1] = speed + 0.02 * (push - params.pole_mass * params.length * turn * cos / mass)
    state[2] = angle + 0.02 * spin
    state[3] = spin + 0.02 * turn
    return 1.0, abs(state[0]) > 2.4 or abs(state[2]) > 12 * math.pi / 180


def cartpole_observe(state, params, obs):
    obs[:] = state


def acrobot_reset(state, params, rng):
    for i in range(4):
        state[i] = rng.uniform(-0.1, 0.1)


def acrobot_accelerations(upper, lower, upper_spin, lower_spin, torque):
    """Sutton and Barto's equations, for links of unit mass and length."""
    sin, cos = math.sin(lower), math.cos(lower)
    inertia, coupling = 3.5 + cos, 1.25 + 0.5 * cos
    weight = 4.9 * math.sin(upper + lower)
    first = (0.5 * lower_spin + upper_spin) * lower_spin * sin - 14.7 * math.sin(upper) - weight
    second = torque - 0.5 * upper_spin**2 * sin - weight
    determinant = 1.25 * inertia - coupling**2
    return (1.25 * first - coupling * second) / determinant, (inertia * second - coupling * first) / determinant


def acrobot_step(state, action, params, rng):
    upper, lower, upper_spin, lower_spin = state[0], state[1], state[2], state[3]
    a = b = c = d = 0.0  # the latest slope of each
    for ahead, weight in (0.0, 1 / 6), (0.5, 1 / 3), (0.5, 1 / 3), (1.0, 1 / 6):  # fourth-order Runge-Kutta
        h = ahead * params.dt
        spins = upper_spin + h * c, lower_spin + h * d
        c, d = acrobot_accelerations(upper + h * a, lower + h * b, spins[0], spins[1], action[0] - 1)
        a, b = spins
        for i, slope in enumerate((a, b, c, d)):
            state[i] += weight * params.dt * slope
    for i, limit in enumerate((4 * math.pi, 9 * math.pi)):
        state[i] = (state[i] + math.pi) % (2 * math.pi) - math.pi
        state[i + 2] = min(max(state[i + 2], -limit), limit)
    raised = -math.cos(state[0]) - math.cos(state[0] + state[1]) > 1
    return 0.0 if raised else -1.0, raised


def acrobot_observe(state, params, obs):
    obs[0], obs[1] = math.cos(state[0]), math.sin(state[0])
    obs[2], obs[3] = math.cos(state[1]), math.sin(state[1])
    obs[4], obs[5] = state[2], state[3]


CLASSIC = {  # the functions and the parameters that stand for each of Gymnasium's ids
    "CartPole-v1": (
        (cartpole_reset, cartpole_step, cartpole_observe),
        {"cart_mass": 1.0, "pole_mass": 0.1, "length": 0.5},
    ),
    "Acrobot-v1": ((acrobot_reset, acrobot_step, acrobot_observe), {"dt": 0.2}),
}


def compiled(name: str) -> type[gym.Env]:
    (functions, params), original = CLASSIC[name], gym.make(name)
    spaces = {"observation_space": original.observation_space, "action_space": original.action_space}
    return tp.compiled_env(*functions, state_size=4, params=params, **spaces)


class Parity(gym.Env):
    """Pays for saying whether a random number is odd. A step costs the same however many `states` there are."""

    action_space = Discrete(2)

    def __init__(self, states: int) -> None:
        self.states, self.observation_space = states, Discrete(states)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.int64, dict]:
        super().reset(seed=seed)
        self.number = self.np_random.integers(self.states)
        return self.number, {}

    def step(self, action: int) -> tuple[np.int64, float, bool, bool, dict]:
        reward = float(action == self.number % 2)
        self.number = self.np_random.integers(self.states)
        return self.number, reward, False, False, {}
