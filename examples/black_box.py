"""Search with no gradients and no environment: the gains of a PID controller whose actuator saturates."""

import numpy as np

import tropism as tp


def tracking(gains):
    """Minus the integrated error of a mass on a spring that is asked to move to 1 and stay there."""
    position = velocity = integral = cost = 0.0
    dt = 0.02
    for _ in range(250):
        error = 1 - position
        integral += error * dt
        force = min(max(gains[0] * error + gains[1] * integral - gains[2] * velocity, -5), 5)
        velocity += (force - position - 0.2 * velocity) * dt
        position += velocity * dt
        cost += abs(error) * dt
    return -cost


start = np.ones(3)
best = tp.maximize(tracking, start, method="cem", evaluations=1_000, bounds=(0, 50))
print(f"Gains {best.x.round(1)} take the error from {-tracking(start):.2f} to {-best.value:.2f}.")
