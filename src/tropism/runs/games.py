"""Runs on games: what is refused, a learner for each team, and evaluation against opponents and earlier selves."""

import copy
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from statistics import pstdev
from typing import Any

from tropism.envs.games.game import Game
from tropism.envs.games.seats import RANDOM, Player
from tropism.envs.stale import own_changes
from tropism.envs.task import Task
from tropism.errors import UsageError
from tropism.experience.matches import GameEvaluation, PolicyPlayer, lineups, play_matches
from tropism.experience.teams import GameCollector
from tropism.learners.evolution.settings import EvolutionSettings
from tropism.learners.gradient_settings import OnPolicySettings
from tropism.learners.protocol import Iteration
from tropism.nets.weights import load_weights, weights_of
from tropism.policy import Policy
from tropism.policy.files import AGENTS, OTHER_AGENTS
from tropism.policy.policy import MIXED
from tropism.runs.agent import Agent
from tropism.runs.counters import RunCounters
from tropism.runs.evaluations import Evaluations
from tropism.runs.plan import Plan
from tropism.seeding import derive


def make_agent(plan: Plan) -> "Agent | Teams":
    """What learns in a run, whether or not its task is a game."""
    task, settings = plan.task, plan.config.settings
    if task.roster is None:
        return Agent(plan)
    agent: Agent | Teams
    if task.roster.is_joint and not isinstance(settings, EvolutionSettings):
        agent = Teams(plan)
    else:
        agent = Agent(replace(plan, task=task.seated(together=True)))
    for team, policy in enumerate(agent.policies):
        names = task.roster.names(team)
        policy.notes |= {AGENTS: names, OTHER_AGENTS: [name for name in task.roster.agents if name not in names]}
        policy.notes |= {MIXED: True, "greedy": False} if settings.game_kind == "hidden_information" else {}
    return agent


class Teams:
    """In an `Agent`'s place: one for each policy, which all learn from the same episodes."""

    def __init__(self, plan: Plan) -> None:
        settings = plan.config.settings
        with_state = isinstance(settings, OnPolicySettings) and plan.objects.critic is None
        self._collector, self._agents = GameCollector(plan.task, settings, with_state), list[Agent]()
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            for k, team in enumerate(self._collector.teams):
                own = plan
                if k:
                    seeded = settings.model_copy(update={"seed": derive(settings.seed, "team", k) >> 32})
                    config, task = replace(plan.config, settings=seeded), plan.task.seated(team=k)
                    own = replace(plan, config=config, task=task, observation_space=None)
                self._agents.append(Agent(own, team))
            on_failure.pop_all()
        first = self._agents[0]
        self.policy, self.learner, self.threads = first.policy, first.learner, first.threads
        self.policies = [agent.policy for agent in self._agents]

    def step(self, steps: int, remaining: float) -> tuple[Iteration, float]:
        """With several policies, each one's metrics end with the name of its first agent."""
        metrics, seconds = dict[str, float](), 0.0
        for agent in self._agents:
            iteration, own_seconds = agent.step(steps, remaining)
            suffix = f"_{agent.policy.notes[AGENTS][0]}" if len(self._agents) > 1 else ""
            metrics |= {name + suffix: value for name, value in iteration.metrics.items()}
            seconds += own_seconds
        return Iteration(self._collector.steps, self._collector.episodes, metrics), seconds

    def before_iteration(self) -> None:
        for agent in self._agents:
            agent.before_iteration()

    def retune(self, values: dict[str, Any]) -> None:
        for agent in self._agents:
            agent.retune(values)

    @property
    def is_finite(self) -> bool:
        return all(agent.is_finite for agent in self._agents)

    def value(self, obs: Any, eval_task: Task | None, policy: Policy) -> float:
        if self._collector.state_size:
            raise UsageError("This run's critic also sees the world's state, so an observation alone has no value.")
        return self._agents[self.policies.index(policy)].value(obs, eval_task, policy)

    def state(self) -> dict[str, Any]:
        """The first team's is where an `Agent` has it."""
        first, *others = (agent.state() for agent in self._agents)
        return first | {"other_teams": others, "game": self._collector.state()}

    def restore(self, state: dict[str, Any]) -> None:
        self._collector.restore(state["game"])
        for agent, own in zip(self._agents, [state, *state["other_teams"]], strict=True):
            agent.restore(own)

    def close(self) -> None:
        for agent in self._agents:
            agent.close()
        self._collector.close()


class GameEvaluations(Evaluations):
    """A team is scored as it is. Rivals' returns cancel, so each in turn is scored against random play.

    Beating random play soon says little, and with hidden information it rewards reckless play. So among rivals, the
    best policy is the latest that has not clearly lost to the best before it.
    """

    _game: Game | None = None
    _best: list[Policy] | None = None

    @property
    def _usual_episodes(self) -> int:
        assert self.task.roster
        return 200 if self.task.roster.rival or self.task.roster.fixed or self._settings.is_competitive else 50

    def _score(
        self, policies: Sequence[Policy], budget: float, limit: int, after_step: Callable[[int], None]
    ) -> GameEvaluation:
        def play(own: Player, rival: Player | None, budget: float, episodes: int) -> GameEvaluation:
            assert self.task.roster
            with own_changes():
                self._game = game = self._game or self.task.recipe.game()
                tables = lineups(game, own, self.task.roster._replace(rival=rival or self.task.roster.rival))
                return play_matches(game, self.task.name, tables, episodes, self.seed, budget, after_step, limit)

        episodes = self._episodes
        if not self._settings.is_competitive:
            return play(PolicyPlayer(policies), None, budget, episodes)
        result = play(PolicyPlayer(policies), RANDOM, budget / 2, episodes)
        self._has_lost = False
        if self._best:  # they sample, since greedy policies would play the same game over and over
            latest, best = PolicyPlayer(policies, greedy=False), PolicyPlayer(self._best, greedy=False)
            ours = play(latest, best, budget / 4, -(-episodes // 2))
            theirs = play(best, latest, math.inf, len(ours.returns))
            lead = (ours.mean_return - theirs.mean_return) / 2
            self._has_lost = lead < -2 * pstdev(ours.returns) / len(ours.returns) ** 0.5
            result.metrics["lead_over_best"] = lead
            self._extra_steps = sum(ours.lengths + theirs.lengths)
        self._latest = policies
        return result

    def is_best(self, result: Any, counters: RunCounters) -> bool:
        if not self._settings.is_competitive:
            return super().is_best(result, counters)
        counters.evaluation_steps += self._extra_steps if self._best else 0
        if not self._has_lost:
            self._best = copy.deepcopy(list(self._latest))
        return not self._has_lost

    def state(self) -> dict[str, Any]:
        return {"best_policies": [weights_of(policy) for policy in self._best or ()]}

    def restore(self, checkpoint: dict[str, Any], policies: Sequence[Policy]) -> None:
        self._best = copy.deepcopy(list(policies)) if checkpoint.get("best_policies") else None
        for policy, weights in zip(self._best or (), checkpoint.get("best_policies", ())):
            load_weights(policy, weights)

    def close(self) -> None:
        if self._game:
            self._game.close()


def among_its_own(task: Task, policy: Policy, policies: Sequence[Policy], greedy: bool | None = None) -> Task:
    """A task as one of a run's policies meets it, with the run's policies in the other learners' seats."""
    if task.roster is None:
        return task
    agent = (policy.notes.get(AGENTS) or [None])[0]
    team = next((k for k in range(len(task.roster.teams)) if agent in task.roster.names(k)), 0)
    return task.seated(team=team, partners=PolicyPlayer(policies, greedy))
