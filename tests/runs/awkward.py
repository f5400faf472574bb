"""Small tasks on which the plain choice of learner goes wrong, or seems to. Each says what the best score is."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete


class Small(gym.Env):
    """A subclass gives `begin`, `see` and `act`. Its episodes end after `length` steps, which it does not declare."""

    length = 50

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.rng = 0, self.np_random
        self.begin()
        return np.float32(self.see()), {}

    def begin(self):
        pass

    def step(self, action):
        self.time += 1
        reward, is_over = self.act(action)
        return np.float32(self.see()), float(reward), bool(is_over), self.time == self.length, {}


def numbers(count, bound=1.0):
    return Box(-bound, bound, (count,))


class Route(Small):
    """Each way to move has its cost, and arriving ends them. -18."""

    observation_space, action_space, length = numbers(1), Discrete(3), 300

    def begin(self):
        self.place = 0

    def see(self):
        return [self.place / 12]

    def act(self, action):
        self.place = max(self.place + (-1, 0, 1)[action], 0)
        return (-1, -0.5, -1.5)[action], self.place == 12


class Quit(Small):
    """Giving up pays 1, and the end of a corridor 10."""

    observation_space, action_space = numbers(1), Discrete(3)

    def begin(self):
        self.place = 0

    def see(self):
        return [self.place / 12]

    def act(self, action):
        self.place = max(self.place + (0, -1, 1)[action], 0)
        return (action == 0) + 10 * (self.place == 12), action == 0 or self.place == 12


class Lava(Small):
    """Steps cost, and the lava at the path's sides ends that sooner than the goal does. 39."""

    observation_space, action_space, length = numbers(2), Discrete(4), 100

    def begin(self):
        self.x = self.y = 0

    def see(self):
        return [self.x / 12, self.y / 2]

    def act(self, action):
        self.x, self.y = max(self.x + (1, -1, 0, 0)[action], 0), self.y + (0, 0, 1, -1)[action]
        burnt, arrived = abs(self.y) == 2, self.x == 12
        return -10 if burnt else 50 if arrived else -1, burnt or arrived


class Distractor(Small):
    """A little is paid near the start, and much more far away. About 80, and 10 for staying."""

    observation_space = action_space = numbers(2)
    length = 100

    def begin(self):
        self.place = np.full(2, -0.7)

    def see(self):
        return self.place

    def act(self, action):
        self.place = np.clip(self.place + 0.07 * action, -1, 1)
        return 0.1 * (np.linalg.norm(self.place + 0.7) < 0.3) + (np.linalg.norm(self.place - 0.7) < 0.3), False


class Save(Small):
    """Savings grow slowly, and what is spent is the reward. About 19, and 4 for spending all."""

    observation_space, action_space, length = numbers(2, 5), Discrete(2), 400

    def begin(self):
        self.capital = 1.0

    def see(self):
        return [np.log(self.capital), self.time / self.length]

    def act(self, action):
        self.capital *= 1 + 0.01 * action
        return 0.01 * self.capital * (1 - action), False


class Crop(Small):
    """Watering costs at once, and pays at the harvest. 75."""

    observation_space, action_space, length = numbers(2), Discrete(2), 150

    def begin(self):
        self.growth = 0

    def see(self):
        return [self.growth / self.length, self.time / self.length]

    def act(self, action):
        self.growth += action
        is_over = self.time == self.length
        return is_over * self.growth - 0.5 * action, is_over


class Echo(Small):
    """It pays for the sign of the observation before this one. 49."""

    observation_space, action_space = numbers(1), Discrete(2)

    def begin(self):
        self.before, self.now = 0.0, self.rng.uniform(-1, 1)

    def see(self):
        return [self.now]

    def act(self, action):
        reward, self.before, self.now = action == (self.before > 0), self.now, self.rng.uniform(-1, 1)
        return reward, False


class LongEcho(Echo):
    length = 2_500


class GoalOnce(Small):
    """The goal shows only at the first step. About -3."""

    observation_space, action_space, length = numbers(4), numbers(2), 30

    def begin(self):
        self.place, self.goal = np.zeros(2), self.rng.uniform(-1, 1, 2)

    def see(self):
        return [*self.place, *(self.goal * (self.time == 0))]

    def act(self, action):
        self.place = np.clip(self.place + 0.1 * action, -1, 1)
        return -np.linalg.norm(self.place - self.goal), False


class Evidence(Small):
    """Noisy samples, and then a choice of their source. About 0.75, and 0.3 by the last sample alone."""

    observation_space, action_space = numbers(2, 9), Discrete(2)

    def begin(self):
        self.side = self.rng.integers(2)

    def see(self):
        return [0.8 * self.side - 0.4 + self.rng.normal(), self.time == 9]

    def act(self, action):
        return (self.time == 10) * (1 if action == self.side else -1), self.time == 10


class NoisyTrack(Small):
    """A steady target, seen through much noise. About -8, and -20 without memory."""

    observation_space, action_space = numbers(1, 9), numbers(1)

    def begin(self):
        self.target = self.rng.uniform(-1, 1)

    def see(self):
        return [self.target + self.rng.normal()]

    def act(self, action):
        return -abs(action[0] - self.target), False


class Assign(Small):
    """Unrelated jobs, each best given to one of eight workers. About 175."""

    observation_space, action_space, length = numbers(8), Discrete(8), 200

    def begin(self):
        self.skills = self.rng.uniform(0, 1, 8)

    def see(self):
        return self.skills

    def act(self, action):
        reward = self.skills[action] + self.rng.normal()
        self.begin()
        return reward, False


class Clicks(Small):
    """A bandit whose arms pay 2% to 8% of the time."""

    observation_space, action_space = numbers(1), Discrete(4)

    def see(self):
        return [0]

    def act(self, action):
        return self.rng.random() < 0.02 * (action + 1), True


class Drifting(Small):
    """A mass with no friction, which should stay at 0. About -2, and -33 for doing nothing."""

    observation_space, action_space, length = numbers(2, np.inf), numbers(1), 100

    def begin(self):
        self.place, self.speed = self.rng.uniform(-1, 1), 0.0

    def see(self):
        return [self.place, self.speed]

    def act(self, action):
        self.speed += 0.5 * action[0]
        self.place += 0.2 * self.speed
        return -(self.place**2), False


class Walled(Drifting):
    """It hides nothing, though a mass that was stuck at a wall is likely to stay there."""

    def act(self, action):
        self.speed = 0.9 * self.speed + 0.2 * action[0]
        self.place = np.clip(self.place + 0.2 * self.speed, -3, 3)
        return -abs(self.place), False


class Orders(Small):
    """Up to 200 may be ordered a day, and about 10 are sold. About 480, and 20 for never ordering."""

    observation_space, action_space = numbers(1, np.inf), Box(0, 200, (1,))

    def begin(self):
        self.stock = 10.0

    def see(self):
        return [self.stock]

    def act(self, action):
        sold = min(self.stock + action[0], self.rng.poisson(10))
        self.stock += action[0] - sold
        return 2 * sold - action[0] - 0.1 * self.stock, False


class Unbounded(Drifting):
    """Any force may be applied."""

    action_space = numbers(1, np.inf)


class Endless(Small):
    """The second action pays 1, for ever."""

    observation_space, action_space, length = numbers(1), Discrete(2), None

    def see(self):
        return [self.rng.uniform(-1, 1)]

    def act(self, action):
        return action, False
