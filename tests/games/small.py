"""Games that are small enough to work out by hand."""

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import AECEnv, ParallelEnv

SMALL = {"num_envs": 3, "rollout_steps": 7, "hidden": (8,), "eval_episodes": 2, "threads": 1, "fused": False}


class Scripted(AECEnv):
    """Each line of the script is a mover, the rewards of its move, and who then leaves. All see the line's number."""

    metadata = {"name": "scripted"}  # noqa: RUF012

    def __init__(self, script, truncates=False):
        self.script, self.truncates = script, truncates
        self.possible_agents = sorted({mover for mover, _, _ in script})

    def observation_space(self, agent):
        return Discrete(len(self.script) + 1)

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.line, self.agent_selection = self.possible_agents[:], 0, self.script[0][0]
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}

    def observe(self, agent):
        return self.line

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            return self._was_dead_step(action)
        _, rewards, leaving = self.script[self.line]
        self.line, self._cumulative_rewards[agent] = self.line + 1, 0
        self.rewards = {each: rewards.get(each, 0) for each in self.agents}
        self._accumulate_rewards()
        self.terminations |= dict.fromkeys(leaving, True)
        if self.line < len(self.script):
            self.agent_selection = self.script[self.line][0]
        else:
            (self.truncations if self.truncates else self.terminations).update(dict.fromkeys(self.agents, True))
        return self._deads_step_first()


class Relay(ParallelEnv):
    """`early` plays steps 0 and 1, and `late` steps 1 to 3, when time runs out. Each step pays its number and 1."""

    metadata = {"name": "relay"}  # noqa: RUF012
    possible_agents = ("early", "late")

    def observation_space(self, agent):
        return Discrete(5)

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.time = ["early"], 0
        return {"early": 0}, {}

    def step(self, actions):
        assert list(actions) == self.agents
        self.time += 1
        named = [*self.agents, "late"] if self.time == 1 else self.agents
        self.agents = [["early", "late"], ["late"], ["late"], []][self.time - 1]
        every = dict.fromkeys
        terminated = {agent: agent == "early" and self.time == 2 for agent in named}
        return every(named, self.time), every(named, self.time), terminated, every(named, self.time == 4), {}


class Matrix(ParallelEnv):
    """One move each. `row` earns the table's entry, and `column` that times `sign`. Each sees its seat."""

    metadata = {"name": "matrix"}  # noqa: RUF012
    possible_agents = ("row", "column")

    def __init__(self, table=((0, -1, 2), (1, 0, -1), (-2, 1, 0)), sign=-1):
        self.table, self.sign = np.array(table, float), sign

    def observation_space(self, agent):
        return Discrete(2)

    def action_space(self, agent):
        return Discrete(len(self.table))

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return {"row": 0, "column": 1}, {}

    def step(self, actions):
        paid, self.agents = self.table[actions["row"], actions["column"]], []
        ended = dict.fromkeys(actions, True)
        return {"row": 0, "column": 1}, {"row": paid, "column": self.sign * paid}, ended, {}, {}


class Aim(ParallelEnv):
    """Each of a team is paid for naming the number that it sees. The world's state is everyone's."""

    metadata = {"name": "aim"}  # noqa: RUF012
    possible_agents = ("one", "two")

    def __init__(self, continuous=False, steps=5, blind=False):
        self.continuous, self.steps, self.blind = continuous, steps, blind

    def observation_space(self, agent):
        return Box(-1, 1, (1,))

    def action_space(self, agent):
        return Box(-1, 1, (1,)) if self.continuous else Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.time, self.rng = list(self.possible_agents), 0, np.random.default_rng(seed)
        return self._drawn(), {}

    def _drawn(self):
        self.numbers = self.rng.choice(np.float32([-0.5, 0.5]), (2, 1))
        return dict(zip(self.possible_agents, self.numbers * (not self.blind)))

    def state(self):
        return self.numbers

    def step(self, actions):
        named = np.array([np.ravel(actions[agent]) - (0 if self.continuous else 0.5) for agent in self.agents])
        rewards = dict.fromkeys(self.agents, 1 - np.abs(named - self.numbers).mean())
        self.time += 1
        cut, self.agents = dict.fromkeys(self.agents, self.time == self.steps), self.agents * (self.time < self.steps)
        return self._drawn(), rewards, {}, cut, {}
