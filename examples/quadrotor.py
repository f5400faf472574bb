"""Teach a quadrotor to hover. Its physics is three plain functions, which `compiled_env` compiles."""

import math

import numpy as np
from gymnasium.spaces import Box

import tropism as tp

# Where each part of the state begins. Position and velocity are in the world's frame, with z up and the goal at 0. The
# attitude is a unit quaternion (w, x, y, z), the spin is in the body's frame, and each rotor's thrust is in newtons.
POSITION, VELOCITY, ATTITUDE, SPIN, THRUST = 0, 3, 6, 10, 13
GRAVITY, DT, SUBSTEPS = 9.81, 0.01, 2  # so the policy acts 50 times a second
PARAMS = {
    "mass": 1.0,  # kg
    "inertia": [0.01, 0.01, 0.018],  # kg m², about the body's axes
    "arm": 0.17,  # m. The rotors are at +x, +y, -x and -y
    "max_thrust": 5.0,  # N for each rotor
    "twist": 0.016,  # N m of torque about a rotor's axis for each N of its thrust
    "lag": 0.04,  # s that a rotor takes to follow its command
    "drag": 0.1,  # N for each m/s
}


def length(state, first, count):
    total = 0.0
    for i in range(first, first + count):
        total += state[i] ** 2
    return math.sqrt(total)


def normalise_attitude(state):
    size = length(state, ATTITUDE, 4)
    for i in range(4):
        state[ATTITUDE + i] /= size


def body_axes(state):
    """The body's x, y and z axes in the world's frame."""
    w, x, y, z = state[ATTITUDE : ATTITUDE + 4]
    return (
        (1 - 2 * (y * y + z * z), 2 * (x * y + w * z), 2 * (x * z - w * y)),
        (2 * (x * y - w * z), 1 - 2 * (x * x + z * z), 2 * (y * z + w * x)),
        (2 * (x * z + w * y), 2 * (y * z - w * x), 1 - 2 * (x * x + y * y)),
    )


def reset(state, params, rng):
    """Up to a metre from the goal along each axis, moving, spinning, facing anywhere and tilted by up to 46 degrees."""
    for i in range(3):
        for part in (POSITION, VELOCITY, SPIN):
            state[part + i] = rng.uniform(-1.0, 1.0)
    heading = rng.uniform(-math.pi, math.pi)
    state[ATTITUDE], state[ATTITUDE + 3] = math.cos(heading / 2), math.sin(heading / 2)
    state[ATTITUDE + 1], state[ATTITUDE + 2] = rng.uniform(-0.3, 0.3), rng.uniform(-0.3, 0.3)
    normalise_attitude(state)
    state[THRUST:] = params.mass * GRAVITY / 4


def fly(state, throttles, params):
    """Newton's and Euler's equations for a rigid body, over DT."""
    for i in range(4):
        state[THRUST + i] += (throttles[i] * params.max_thrust - state[THRUST + i]) * DT / params.lag
    front, left, back, right = state[THRUST:]
    up = body_axes(state)[2]
    for i in range(3):
        force = (front + left + back + right) * up[i] - params.drag * state[VELOCITY + i]
        state[VELOCITY + i] += DT * (force / params.mass - (GRAVITY if i == 2 else 0.0))
        state[POSITION + i] += DT * state[VELOCITY + i]

    p, q, r = state[SPIN : SPIN + 3]
    ix, iy, iz = params.inertia
    state[SPIN] += DT * (params.arm * (left - right) + (iy - iz) * q * r) / ix
    state[SPIN + 1] += DT * (params.arm * (back - front) + (iz - ix) * r * p) / iy
    state[SPIN + 2] += DT * (params.twist * (front - left + back - right) + (ix - iy) * p * q) / iz

    w, x, y, z = state[ATTITUDE : ATTITUDE + 4]
    turning = (-x * p - y * q - z * r, w * p + y * r - z * q, w * q + z * p - x * r, w * r + x * q - y * p)
    for i in range(4):
        state[ATTITUDE + i] += DT * turning[i] / 2
    normalise_attitude(state)


def step(state, action, params, rng):
    for _ in range(SUBSTEPS):
        fly(state, action, params)
    distance, spin = length(state, POSITION, 3), length(state, SPIN, 3)
    reward = 1 / (1 + distance) / (1 + 0.1 * spin)  # always positive, so that it never pays to crash
    return reward, distance > 3 or body_axes(state)[2][2] < 0


def observe(state, params, obs):
    """Position, velocity and the way up, all in the body's frame so that heading does not matter; spin and thrusts."""
    for i, (x, y, z) in enumerate(body_axes(state)):
        obs[i] = x * state[POSITION] + y * state[POSITION + 1] + z * state[POSITION + 2]
        obs[3 + i] = x * state[VELOCITY] + y * state[VELOCITY + 1] + z * state[VELOCITY + 2]
        obs[6 + i] = z
    for i in range(7):
        obs[9 + i] = state[SPIN + i]


Quadrotor = tp.compiled_env(
    reset,
    step,
    observe,
    state_size=17,
    params=PARAMS,
    observation_space=Box(-np.inf, np.inf, (16,)),
    action_space=Box(0, 1, (4,)),  # each rotor's throttle
)
EPISODE_STEPS = 250
SETTINGS = {
    "steps": 600_000,
    "num_envs": 64,
    "rollout_steps": 64,
    "minibatch_size": 512,
    "epochs": 4,
    "lr": 0.003,
    "gamma": 0.98,
    "initial_std": 0.3,
    "eval_every": 0,
}


def final_distance(policy, seed):
    """Metres from the goal at the end of an episode."""
    env = Quadrotor()
    obs, _ = env.reset(seed=seed)
    for _ in range(EPISODE_STEPS):
        obs, _, crashed, _, _ = env.step(policy.act(obs)[0])
        if crashed:
            return math.inf
    return length(env.state, POSITION, 3)


if __name__ == "__main__":
    run = tp.train("ppo", Quadrotor, max_episode_steps=EPISODE_STEPS, **SETTINGS)
    distances = [final_distance(run.policy, seed) for seed in range(20)]
    print(f"Five seconds after each of 20 random starts, it is at most {100 * max(distances):.0f} cm from the goal.")
