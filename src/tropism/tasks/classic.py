"""Classic control, as the plain functions that `compiled_env` takes.

The equations and constants are those of `gymnasium.envs.classic_control`.
"""

import math
from typing import Any

import numpy as np
from numpy.random import Generator

STATE_SIZE = 4  # in every task, as checkpoints have it

_Four = tuple[float, float, float, float]
_HALF_PI_HEAD, _HALF_PI_TAIL = 1.5707963267341256, 6.077100506506192e-11  # the head's last 20 bits are zero
_SINE = (-1.66666666666666324348e-01, 8.33333333332248946124e-03, -1.98412698298579493134e-04,
         2.75573137070700676789e-06, -2.50507602534068634195e-08, 1.58969099521155010221e-10)  # fmt: skip
_COSINE = (4.16666666666666019037e-02, -1.38888888888741095749e-03, 2.48015872894767294178e-05,
           -2.75573143513906633035e-07, 2.08757232129817482790e-09, -1.13596475577881948265e-11)  # fmt: skip


def _sincos(angle: float) -> tuple[float, float]:
    """Sine and cosine to the last bit or two, by fdlibm's polynomials. Unlike the C library's, this inlines."""
    quarters = np.rint(angle * (2 / math.pi))
    x = angle - quarters * _HALF_PI_HEAD - quarters * _HALF_PI_TAIL
    z = x * x
    s, c, zz = _SINE, _COSINE, z * z
    sin = x + x * z * ((s[0] + s[1] * z) + zz * (s[2] + s[3] * z) + zz * zz * (s[4] + s[5] * z))
    cos = 1 - 0.5 * z + zz * ((c[0] + c[1] * z) + zz * (c[2] + c[3] * z) + zz * zz * (c[4] + c[5] * z))
    quadrant = int(quarters)
    odd = float(quadrant & 1)  # arithmetic rather than branches, which a swinging link would mispredict
    sin, cos = sin * (1 - odd) + cos * odd, cos * (1 - odd) - sin * odd
    sign = float(1 - (quadrant & 2))
    return sign * sin, sign * cos


def _clip(x: float, low: float, high: float) -> float:
    return min(max(x, low), high)


def _cartpole_step(state: np.ndarray, action: np.ndarray, params: Any, rng: Generator) -> tuple[float, bool]:
    gravity, total_mass, length, dt = params.gravity, params.total_mass, params.length, params.tau
    x, x_dot, theta, theta_dot = state[0], state[1], state[2], state[3]
    sin, cos = _sincos(theta)
    push = (params.force_mag * (2 * action[0] - 1) + params.polemass_length * theta_dot**2 * sin) / total_mass
    theta_acc = (gravity * sin - cos * push) / (length * (4 / 3 - params.masspole * cos**2 / total_mass))
    x_acc = push - params.polemass_length * theta_acc * cos / total_mass
    state[0], state[1] = x + dt * x_dot, x_dot + dt * x_acc
    state[2], state[3] = theta + dt * theta_dot, theta_dot + dt * theta_acc
    return 1.0, abs(state[0]) > params.x_threshold or abs(state[2]) > params.theta_threshold_radians


def _acrobot_slope(y: _Four, torque: float) -> _Four:
    """Sutton and Barto's equations of motion, with their unit masses and lengths multiplied out."""
    theta1, theta2, speed1, speed2 = y
    sin1, cos1 = _sincos(theta1)
    sin2, cos2 = _sincos(theta2)
    d1, d2 = 3.5 + cos2, 1.25 + 0.5 * cos2  # the mass matrix is [[d1, d2], [d2, 1.25]]
    phi2 = 4.9 * (sin1 * cos2 + cos1 * sin2)
    force1 = (0.5 * speed2 + speed1) * speed2 * sin2 - 14.7 * sin1 - phi2
    force2 = torque - 0.5 * speed1**2 * sin2 - phi2
    inverse = 1 / (1.25 * d1 - d2**2)
    return speed1, speed2, (1.25 * force1 - d2 * force2) * inverse, (d1 * force2 - d2 * force1) * inverse


def _along(y: _Four, slope: _Four, dt: float) -> _Four:
    return y[0] + dt * slope[0], y[1] + dt * slope[1], y[2] + dt * slope[2], y[3] + dt * slope[3]


def _wrap(angle: float) -> float:
    return angle - 2 * math.pi * np.rint(angle * (0.5 / math.pi))


def _acrobot_step(state: np.ndarray, action: np.ndarray, params: Any, rng: Generator) -> tuple[float, bool]:
    torque, dt = action[0] - 1.0, 0.2
    y = (state[0], state[1], state[2], state[3])
    k1 = _acrobot_slope(y, torque)  # one step of fourth-order Runge-Kutta
    k2 = _acrobot_slope(_along(y, k1, dt / 2), torque)
    k3 = _acrobot_slope(_along(y, k2, dt / 2), torque)
    k4 = _acrobot_slope(_along(y, k3, dt), torque)
    y = _along(y, _along(_along(_along(k1, k2, 2.0), k3, 2.0), k4, 1.0), dt / 6)
    state[0], state[1] = _wrap(y[0]), _wrap(y[1])
    state[2], state[3] = _clip(y[2], -4 * math.pi, 4 * math.pi), _clip(y[3], -9 * math.pi, 9 * math.pi)
    terminated = -_sincos(y[0])[1] - _sincos(y[0] + y[1])[1] > 1.0
    return (0.0 if terminated else -1.0), terminated


def _pendulum_step(state: np.ndarray, action: np.ndarray, params: Any, rng: Generator) -> tuple[float, bool]:
    theta, speed, dt = state[0], state[1], params.dt
    # Gymnasium works on the action in its own precision.
    torque = np.float32(_clip(action[0], -params.max_torque, params.max_torque))
    cost = _wrap(theta) ** 2 + 0.1 * speed**2 + np.float32(0.001) * (torque * torque)
    pull, leverage = 3 * params.g / (2 * params.l), np.float32(3.0 / (params.m * params.l**2))
    speed = _clip(speed + (pull * _sincos(theta)[0] + leverage * torque) * dt, -params.max_speed, params.max_speed)
    state[0], state[1] = theta + speed * dt, speed
    return -cost, False


def _drive_car(state: np.ndarray, push: float, gravity: float, goal: float) -> bool:
    speed = _clip(state[1] + (push - gravity * _sincos(3 * state[0])[1]), -0.07, 0.07)
    position = _clip(state[0] + speed, -1.2, 0.6)
    state[0], state[1] = position, 0.0 if position == -1.2 and speed < 0 else speed
    return position >= goal and speed >= 0


def _mountain_car_step(state: np.ndarray, action: np.ndarray, params: Any, rng: Generator) -> tuple[float, bool]:
    return -1.0, _drive_car(state, params.force * (action[0] - 1), params.gravity, params.goal_position)


def _continuous_car_step(state: np.ndarray, action: np.ndarray, params: Any, rng: Generator) -> tuple[float, bool]:
    terminated = _drive_car(state, params.power * _clip(action[0], -1.0, 1.0), 0.0025, params.goal_position)
    state[0], state[1] = np.float32(state[0]), np.float32(state[1])  # as Gymnasium stores them
    return 100.0 * terminated - 0.1 * action[0] ** 2, terminated


def _cartpole_reset(state: np.ndarray, params: Any, rng: Generator) -> None:
    for i in range(4):
        state[i] = -0.05 + 0.1 * rng.random()


def _acrobot_reset(state: np.ndarray, params: Any, rng: Generator) -> None:
    for i in range(4):
        state[i] = np.float32(-0.1 + 0.2 * rng.random())


def _pendulum_reset(state: np.ndarray, params: Any, rng: Generator) -> None:
    state[0], state[1] = -math.pi + 2 * math.pi * rng.random(), -1 + 2 * rng.random()


def _mountain_car_reset(state: np.ndarray, params: Any, rng: Generator) -> None:
    state[0] = -0.6 + (-0.4 + 0.6) * rng.random()


def _observe_state(state: np.ndarray, params: Any, obs: np.ndarray) -> None:
    for i in range(len(obs)):
        obs[i] = state[i]


def _observe_positions(state: np.ndarray, params: Any, obs: np.ndarray) -> None:
    obs[0], obs[1] = state[0], state[2]


def _observe_acrobot(state: np.ndarray, params: Any, obs: np.ndarray) -> None:
    obs[1], obs[0] = _sincos(state[0])
    obs[3], obs[2] = _sincos(state[1])
    obs[4], obs[5] = state[2], state[3]


def _observe_angle(state: np.ndarray, params: Any, obs: np.ndarray) -> None:
    obs[1], obs[0] = _sincos(state[0])


def _observe_pendulum(state: np.ndarray, params: Any, obs: np.ndarray) -> None:
    obs[1], obs[0] = _sincos(state[0])
    obs[2] = state[1]


# The attributes of Gymnasium's classes that `run.set_env` can change here too.
_CART = {"gravity": 9.8, "masspole": 0.1, "total_mass": 1.1, "length": 0.5, "polemass_length": 0.05, "force_mag": 10.0}
_CART |= {"tau": 0.02, "x_threshold": 2.4, "theta_threshold_radians": 12 * 2 * math.pi / 360}
_PENDULUM = {"g": 10.0, "m": 1.0, "l": 1.0, "dt": 0.05, "max_speed": 8.0, "max_torque": 2.0}
_CAR = {"force": 0.001, "gravity": 0.0025, "goal_position": 0.5}
_CONTINUOUS_CAR = {"power": 0.0015, "goal_position": 0.45}

TASKS = {
    "CARTPOLE": (_cartpole_reset, _cartpole_step, _observe_state, _CART),
    "CARTPOLE_NO_VEL": (_cartpole_reset, _cartpole_step, _observe_positions, _CART),
    "ACROBOT": (_acrobot_reset, _acrobot_step, _observe_acrobot, {}),
    "PENDULUM": (_pendulum_reset, _pendulum_step, _observe_pendulum, _PENDULUM),
    "PENDULUM_NO_VEL": (_pendulum_reset, _pendulum_step, _observe_angle, _PENDULUM),
    "MOUNTAIN_CAR": (_mountain_car_reset, _mountain_car_step, _observe_state, _CAR),
    "MOUNTAIN_CAR_CONTINUOUS": (_mountain_car_reset, _continuous_car_step, _observe_state, _CONTINUOUS_CAR),
}
"""Each task's reset, step, observe and params."""
