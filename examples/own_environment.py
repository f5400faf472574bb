"""Train on an environment of your own: a heater that should hold a room at whatever the dial says."""

import gymnasium as gym
import numpy as np

import tropism as tp


class Room(gym.Env):
    def __init__(self, leak=0.1):
        self.leak = leak
        self.observation_space = gym.spaces.Box(0, 60, (2,))  # the room and the dial, in degrees
        self.action_space = gym.spaces.Box(0, 3000, (1,))  # watts: there is no need to scale anything

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.temperature, self.dial = self.np_random.uniform(15, 25, 2)  # all randomness comes from np_random
        return self.observe(), {}

    def step(self, action):
        self.temperature += action[0] / 1000 - self.leak * (self.temperature - 5)
        return self.observe(), -abs(self.temperature - self.dial), False, False, {}

    def observe(self):
        return np.array([self.temperature, self.dial], np.float32)


task = {"env_args": {"leak": 0.08}, "max_episode_steps": 50}
run = tp.train("ppo", Room, steps=20_000, gamma=0.9, **task)

error = -tp.evaluate(run.policy, Room, episodes=20, **task).mean_return / 50
print(f"The room is {error:.2f} degrees from the dial, on average.")
watts, _ = run.policy.act([17.0, 22.0])
print(f"At 17 degrees, with the dial at 22, the heater gets {watts[0]:.0f} W.")
