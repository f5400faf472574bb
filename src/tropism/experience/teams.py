"""Collects for several agents at once, and gives each policy an ordinary rollout of its own agents' steps.

A column is one agent of one world. It gains a row only when that agent's next turn or its ending comes, so columns
differ in length, and a step whose outcome is not yet known waits for the next rollout.
"""

import warnings
from contextlib import ExitStack, closing
from functools import cached_property
from typing import Any

import numpy as np
import torch

from tropism import fused
from tropism.envs.games.game import TERMINATED, TRUNCATED, Moves
from tropism.envs.games.trial import state_size
from tropism.envs.games.worlds import News, Seen, WorkerWorlds, Worlds, WorldSpec
from tropism.envs.task import Task
from tropism.errors import UsageError
from tropism.experience.checks import Checker
from tropism.experience.collector import UNLIKELY, HeldNoise
from tropism.experience.episodes import note_masks
from tropism.maths.moments import Moments
from tropism.nets.normalizer import Normalizer, rounding_of
from tropism.nets.weights import load_weights, weights_of
from tropism.policy import Inputs, Policy
from tropism.policy.actors import Actor
from tropism.randomness import callers_own
from tropism.rollout import Ends, Episode, Rollout
from tropism.seeding import derive, episode_seeds, stream
from tropism.settings import Settings
from tropism.spaces import MASK, WORLD, Obs
from tropism.threads import cores


def rounded_up(n: int) -> int:
    """To one of four sizes in each doubling. A tape serves one size."""
    return n + -n % (1 << max((n - 1).bit_length() - 3, 0))


class GameCollector:
    """Steps the worlds with every team's policy. Each team's learner takes its rollout from one of `teams`."""

    def __init__(self, task: Task, settings: Settings, with_state: bool) -> None:
        assert task.roster
        self._task, self._roster, self._settings, self.size = task, task.roster, settings, settings.num_envs
        self.state_size = 0
        if with_state:
            with callers_own(), closing(task.recipe.game()) as game:
                self.state_size = state_size(game)
        self.teams = [
            Team(self, seats, task.name, derive(settings.seed, "team", k)) for k, seats in enumerate(task.roster.teams)
        ]
        self._key, self._begun = derive(settings.seed, "episodes"), np.zeros(self.size, np.int64)
        self._has_begun = False
        self.episodes: list[Episode] = []  # that the latest rollout ended
        self.steps = 0  # that it took

    @cached_property
    def _worlds(self) -> Worlds | WorkerWorlds:
        """Opened once every team has its policy."""
        task, settings = self._task, self._settings
        observations = [team.policy.observer.observations for team in self.teams]
        spec = WorldSpec(task.recipe.game, task.name, self._roster, observations, self.state_size)
        if task.backend == "process":
            return WorkerWorlds(spec, self.size, settings.workers or cores(), settings.worker_timeout)
        with callers_own():
            return Worlds(spec, range(self.size))

    def play(self, steps: int) -> None:
        """Take `steps` steps in every world."""
        self.episodes, self.steps = [], steps * self.size
        with ExitStack() as stack:
            for team in self.teams:
                stack.enter_context(team.actor.acting())
                team.begin(steps)
            if not self._has_begun:
                self._reset(list(range(self.size)))
                self._has_begun = True
            for t in range(steps):
                moves: dict[int, Moves] = {world: {} for world in range(self.size)}
                for team in self.teams:
                    team.act(t, moves)
                with callers_own():
                    news = self._worlds.step(moves)
                self._reset(self._record(news))
        for team in self.teams:
            team.finish()

    def _reset(self, worlds: list[int]) -> None:
        """An episode can be over before any learner has had a turn."""
        for _ in range(1000):
            if not worlds:
                return
            seeds = episode_seeds(self._key, np.array(worlds), self._begun[worlds])
            self._begun[worlds] += 1
            with callers_own():
                news = self._worlds.reset(dict(zip(worlds, seeds.tolist())))
            worlds = self._record(news)
        raise UsageError(f"In 1,000 episodes of {self._task.name}, no agent that learns had a turn.")

    def _record(self, news: News) -> list[int]:
        for team, seen in zip(self.teams, news.seen):
            team.record(seen)
        self.episodes += news.over.values()
        return list(news.over)

    def state(self) -> dict[str, Any]:
        return {"begun": self._begun, "worlds": self._worlds.state() if self._has_begun else None}

    def restore(self, state: dict[str, Any]) -> None:
        """Before the teams."""
        self._begun = state["begun"].copy()
        with callers_own():
            self._has_begun = state["worlds"] is not None and self._worlds.restore(state["worlds"])
        if state["worlds"] is not None and not self._has_begun:
            warnings.warn(
                f"The episodes under way in {self._task.name} could not be restored, because it or an opponent does "
                "not repeat from a seed. Training goes on from fresh episodes, so it will differ from an unbroken run.",
                stacklevel=1,
            )

    @property
    def has_episodes(self) -> bool:
        return self._has_begun

    def close(self) -> None:
        if "_worlds" in vars(self):
            self._worlds.close()


class Team:
    """The agents that share a policy. To their learner it is a `Collector`."""

    def __init__(self, game: GameCollector, seats: list[int], name: str, seed: int) -> None:
        self._game, self._seats, self._name, self._rng = game, seats, name, stream(seed, "actions")
        self.size = game.size * len(seats)
        self.world_size = game.state_size and game.state_size + len(seats)  # of a rollout's `WORLD`: state and seat
        self._normalizer = Normalizer(rounding_of(np.float32, game.state_size), True, version=3)
        self._ready: Rollout | None = None
        self._rows = 1  # of a rollout. It only grows, so that few tapes serve
        self._ways: tuple[bool, float | None, bool] = False, None, False  # to explore

    def played_by(self, policy: Policy, fused: bool) -> "Team":
        self.policy, self.actor = policy, Actor(policy, self.size, fused, warn=True)
        self._check, self._held = Checker(self._name, policy.observer), HeldNoise(self.size, policy.actions.size)
        self._start_afresh()
        return self

    def _start_afresh(self) -> None:
        size, policy = self.size, self.policy
        leaves = policy.observer.observations.leaves
        obs = {
            path: np.zeros((size, *x.shape), x.dtype) + getattr(x, "start", x.dtype.type(0))
            for path, x in leaves.items()
        }
        obs |= {} if policy.actions.continuous else {MASK: np.ones((size, policy.actions.logits), bool)}
        obs |= {WORLD: np.zeros((size, self._game.state_size))} if self.world_size else {}
        actions, state = (np.zeros((size, n), np.float32) for n in (policy.actions.size, policy.memory.state_size))
        self._next, self._state = Inputs(obs, np.ones(size, bool), actions, np.zeros(size)), state
        self._agents = {
            "is_due": np.zeros(size, bool),  # it is to move
            "is_waiting": np.zeros(size, bool),  # it has moved, and these four say how
            "action": actions.copy(),
            "log_prob": np.zeros(size, np.float32),
            "state": state.copy(),
            "explored": np.zeros(size, bool),
            "return": np.zeros(size),  # of its episode so far
            "length": np.zeros(size, np.int64),
        }

    def collect(self, steps: int) -> Rollout:
        return self.explore(steps)

    def explore(
        self, steps: int, *, uniform: bool = False, epsilon: float | None = None, hold_noise: bool = False
    ) -> Rollout:
        """As `Collector.explore`. The first team that asks has the game played for all."""
        if self._ready is None:
            is_continuous = self.policy.actions.continuous
            self._ways = uniform and is_continuous, 1.0 if uniform and not is_continuous else epsilon, hold_noise
            self._game.play(steps)
        rollout, self._ready = self._ready, None
        assert rollout
        return rollout

    def begin(self, steps: int) -> None:
        """Make room. Rows that stay empty are padding: they hold a real observation, and every action is legal."""
        shape, (uniform, _, hold_noise) = (steps, self.size), self._ways
        obs = {path: np.repeat(leaf[None], steps + 1, 0) for path, leaf in self._next.obs.items()}
        rest = [np.zeros((steps + 1, *row.shape), row.dtype) for row in (*self._next[1:], self._state)]
        for array, row in zip(rest, (*self._next[1:], self._state)):
            array[0] = row
        if MASK in obs:
            obs[MASK][1:] = True
        ends = Ends(np.zeros(shape, bool), np.zeros(shape, bool))
        self._rollout = Rollout(
            Inputs(obs, *rest[:3]), rest[3], np.zeros(shape, np.float32), ends, np.zeros(shape, bool)
        )
        self._explored, self._lengths = np.zeros(shape, bool), np.zeros(self.size, np.int64)
        self._finals: list[tuple[np.ndarray, Obs]] = []  # last observations, and where in the rollout their steps are
        noise = (
            self._rng.uniform(-1, 1, (*shape, self.policy.actions.size))
            if uniform
            else self.actor.noise(self._rng, *shape)
        )
        self._noise = (self._held(noise, self._rng) if hold_noise and not uniform else noise).astype(np.float32)

    def act(self, t: int, moves: dict[int, Moves]) -> None:
        """Add the moves of those whose turn it is. The policy is given nothing but what each of them has seen."""
        agents, rollout, (uniform, epsilon, _) = self._agents, self._rollout, self._ways
        if not len(due := np.flatnonzero(agents["is_due"])):
            return
        inputs, noise = rollout.inputs.select((self._lengths[None, due], due)), self._noise[t, due]
        inputs.obs.pop(WORLD, None)
        state = rollout.states[self._lengths[due], due]
        choice = self.actor(inputs, state, noise if epsilon is None else fused.epsilon_greedy(noise, epsilon))
        actions = noise if uniform else choice.actions
        agents["action"][due], agents["log_prob"][due], agents["state"][due] = actions, *choice[1:]
        agents["is_due"][due], agents["is_waiting"][due] = False, True
        if uniform or epsilon is not None:
            agents["explored"][due] = uniform or noise.min(-1) < epsilon
        elif not self.policy.actions.dimensions:
            agents["explored"][due] = choice.log_probs < UNLIKELY * self.policy.actions.choices
        worlds, places = np.divmod(due, len(self._seats))
        for world, at, move in zip(worlds.tolist(), places.tolist(), self.policy.actions.decode(actions)):
            moves[world][self._seats[at]] = move

    def record(self, seen: Seen) -> None:
        """Complete the steps that these turns follow, and keep what those who are now to move have seen."""
        agents, rollout, (columns, obs, rewards, endings) = self._agents, self._rollout, seen
        if not len(columns):
            return
        self._check(obs, rewards, columns // len(self._seats), np.repeat(agents["length"].max(), self._game.size))
        is_over = endings > 0
        if is_over.any():
            ended = columns[is_over]
            self._finals.append(
                (self._lengths[ended] * self.size + ended, {k: leaf[is_over] for k, leaf in obs.items()})
            )
            self._complete(ended, rewards[is_over], endings[is_over])
            totals = zip(agents["return"][ended].tolist(), agents["length"][ended].tolist())
            rollout.episodes += [Episode(total, length, {}) for total, length in totals]
            agents["return"][ended], agents["length"][ended] = 0.0, 0
            columns, rewards, obs = columns[~is_over], rewards[~is_over], {k: leaf[~is_over] for k, leaf in obs.items()}
        has_moved = agents["is_waiting"][columns]
        self._complete(columns[has_moved], rewards[has_moved], np.zeros(1))
        for path, leaf in obs.items():
            rollout.inputs.obs[path][self._lengths[columns], columns] = leaf
        agents["is_due"][columns] = True

    def _complete(self, columns: np.ndarray, rewards: np.ndarray, endings: np.ndarray) -> None:
        agents, rollout, t = self._agents, self._rollout, self._lengths[columns]
        step, after = (t, columns), (t + 1, columns)
        rollout.live[step], rollout.log_probs[step] = True, agents["log_prob"][columns]
        rollout.ends.terminated[step], rollout.ends.truncated[step] = endings == TERMINATED, endings == TRUNCATED
        rollout.inputs.last_action[after], rollout.inputs.last_reward[after] = agents["action"][columns], rewards
        rollout.inputs.starts[after], rollout.states[after] = endings > 0, agents["state"][columns]
        self._explored[step], self._lengths[columns], agents["is_waiting"][columns] = (
            agents["explored"][columns],
            t + 1,
            False,
        )
        agents["return"][columns] += rewards
        agents["length"][columns] += 1

    def finish(self) -> None:
        whole, last = self._rollout, (self._lengths, np.arange(self.size))
        self._next, self._state = whole.inputs.select(last), whole.states[last]
        self._rows = max(self._rows, rounded_up(int(self._lengths.max())))
        spare = max(len(whole.live) - self._rows, 0)
        rollout = whole.map(lambda array: array[: len(array) - spare])
        rollout.episodes, rollout.lengths, rollout.explored = (
            whole.episodes,
            self._lengths,
            self._explored[: self._rows],
        )
        order = np.argsort(np.concatenate([np.zeros(0), *(places for places, _ in self._finals)]))
        for path, leaf in rollout.inputs.obs.items():
            rollout.final_obs[path] = np.concatenate([leaf[0, :0], *(obs[path] for _, obs in self._finals)])[order]
        if self.world_size:
            self._normalizer.update(Moments.of(rollout.obs[WORLD][rollout.live]))
            rollout.inputs.obs[WORLD] = self._for_critic(rollout.inputs.obs[WORLD], np.arange(self.size))
            rollout.final_obs[WORLD] = self._for_critic(rollout.final_obs[WORLD], rollout.ended.nonzero()[1])
        note_masks(self.policy, rollout.inputs.obs)
        self._ready = rollout

    def _for_critic(self, states: np.ndarray, columns: np.ndarray) -> np.ndarray:
        seats = np.eye(len(self._seats))[columns % len(self._seats)]
        parts = (
            self._normalizer(torch.from_numpy(states)).numpy(),
            np.broadcast_to(seats, (*states.shape[:-1], len(self._seats))),
        )
        return np.concatenate(parts, -1, dtype=np.float32)

    def state(self) -> dict[str, Any]:
        return {
            "rng": self._rng.bit_generator.state,
            "held_noise": self._held.state(),
            "rows": self._rows,
            "normalizer": (weights_of(self._normalizer), self._normalizer.training_state()),
            "episodes": (tuple(self._next), self._state, self._agents),
        }

    def restore(self, state: dict[str, Any]) -> bool:
        """Returns whether the episodes that were under way go on."""
        self._rng.bit_generator.state, self._rows = state["rng"], state["rows"]
        self._held.restore(state["held_noise"])
        load_weights(self._normalizer, state["normalizer"][0])
        self._normalizer.restore_training_state(state["normalizer"][1])
        if self._game.has_episodes:
            inputs, self._state, agents = state["episodes"]
            self._next, self._agents = Inputs(*inputs), {name: array.copy() for name, array in agents.items()}
        return self._game.has_episodes or not state["episodes"][2]["is_due"].any()

    def close(self) -> None:
        self._game.close()
