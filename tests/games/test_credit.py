"""An agent's step runs from one of its turns to the next."""

from functools import partial

import numpy as np
import pytest
from gymnasium.spaces import Box

import tropism as tp
from tests.games.small import SMALL, Aim, Relay, Scripted
from tropism.spaces import WORLD

# b is paid before its first turn, a moves twice in a row, and b's move ends the game.
TURNS = [("a", {"a": 1, "b": 64}, ""), ("b", {"a": 2, "b": 1}, ""), ("a", {"b": 2}, ""), ("a", {"a": 4}, "")]
TURNS += [("b", {"a": 8, "b": 4}, "")]
LEAVES = [("a", {"a": 1}, ""), ("b", {"a": 2, "b": 1}, "a"), ("b", {"a": 64, "b": 2}, ""), ("b", {"b": 4}, "")]
CASES = {  # each step is an observation, a reward, what follows it, and how it ends
    "turns": (
        partial(Scripted, TURNS),
        {},
        {"a": [(0, 3, 2, ""), (2, 0, 3, ""), (3, 12, 5, "end")], "b": [(1, 3, 4, ""), (4, 4, 5, "end")]},
    ),
    "leaves": (
        partial(Scripted, LEAVES, truncates=True),
        {},
        {"a": [(0, 3, 2, "end")], "b": [(1, 1, 2, ""), (2, 2, 3, ""), (3, 4, 4, "cut")]},
    ),
    "our limit": (
        partial(Scripted, TURNS),
        {"max_episode_steps": 3},
        {"a": [(0, 3, 2, ""), (2, 0, 3, "cut")], "b": [(1, 3, 3, "cut")]},
    ),
    "joins late": (
        Relay,
        {},
        {"early": [(0, 1, 1, ""), (1, 2, 2, "end")], "late": [(1, 2, 2, ""), (2, 3, 3, ""), (3, 4, 4, "cut")]},
    ),
}


def steps_of(rollout, column):
    seen, endings = (
        rollout.transitions(),
        np.where(rollout.ends.terminated, "end", np.where(rollout.ends.truncated, "cut", "")),
    )
    fields = seen.obs["obs"], rollout.rewards, seen.next_obs["obs"], endings
    return list(zip(*(field[rollout.live[:, column], column].tolist() for field in fields)))


@pytest.mark.parametrize(("game", "settings", "expected"), CASES.values(), ids=CASES)
def test_rollouts_hold_each_agents_own_steps_however_they_are_cut(game, settings, expected):
    with tp.Run("ppo", game, **SMALL, **settings) as run:
        (team,) = run._agent._collector.teams
        rollouts = [team.collect(steps) for steps in (1, 2, 7, 3, 1, 11)]
    for column, steps in enumerate([*expected.values()] * 3):
        found = [step for rollout in rollouts for step in steps_of(rollout, column)]
        assert len(found) >= 4 * len(steps) and found == (steps * 25)[: len(found)]


@pytest.mark.parametrize(("game", "settings", "expected"), CASES.values(), ids=CASES)
def test_one_agent_against_opponents_has_the_same_steps(game, settings, expected):
    for agent, steps in expected.items():
        opponents = dict.fromkeys(expected.keys() - {agent}, "random")
        with tp.Run("ppo", game, opponents=opponents, **SMALL, **settings) as run:
            assert steps_of(run._agent.learner.collector.collect(2 * len(steps)), 0) == 2 * steps


@pytest.mark.parametrize("core", ["none", "gru"])
def test_the_critic_learns_the_values_that_are_worked_out_by_hand(core):
    sizes = {"num_envs": 8, "rollout_steps": 7, "minibatch_size": 56, "hidden": (16,), "core_size": 8, "lr": 0.02}
    run = tp.train("ppo", partial(Scripted, TURNS), steps=5000, gamma=0.5, core=core, eval_every=0, threads=1, **sizes)
    assert [run.value(0), run.value(1)] == pytest.approx([3 + 0 / 2 + 12 / 4, 3 + 4 / 2], abs=0.15)


def test_a_time_limit_is_not_an_ending():
    class Endless(Scripted):
        def observe(self, agent):
            return self.possible_agents.index(agent)

    game = partial(Endless, [("a", {"a": 1}, ""), ("b", {"b": 2}, "")], truncates=True)
    sizes = {"num_envs": 8, "rollout_steps": 7, "minibatch_size": 56, "hidden": (16,), "lr": 0.02}
    run = tp.train("ppo", game, steps=5000, gamma=0.5, share_policy=False, eval_every=0, threads=1, **sizes)
    assert [run.value(0, "a"), run.value(1, "b")] == pytest.approx([2, 4], abs=0.1)


@pytest.mark.parametrize("algo", ["ppo", "a2c"])
def test_memory_goes_on_from_each_agents_own_last_step(algo):
    with tp.Run(algo, partial(Scripted, TURNS), core="gru", core_size=4, **SMALL) as run:
        learner = run._agent.learner
        for _ in range(4):
            rollout = learner.collect()
            targets = learner.estimate(rollout, learner.rewards(rollout, 1.0))
            params = run.policy.outputs(rollout.inputs.select(np.s_[:-1]), rollout.states[0])
            log_probs = params.log_softmax(-1).detach().numpy()
            again = np.take_along_axis(log_probs, rollout.actions.astype(int), -1)[..., 0]
            assert again[rollout.live] == pytest.approx(rollout.log_probs[rollout.live], abs=1e-5)
            for column, length in enumerate(rollout.lengths):
                inputs, before = rollout.inputs.select(np.s_[:length, [column]]), targets.critic_state[[column]]
                state = learner._valuer.in_pytorch(inputs, before)[1]
                assert targets.next_critic_state[column] == pytest.approx(state[0], abs=1e-5)
            learner.finish(targets)


def test_a_replay_holds_the_same_steps():
    game, _, expected = CASES["turns"]
    with tp.Run("dqn", game, game_kind="cooperative", n_step=1, **SMALL) as run:
        for _ in range(5):
            next(run)
        windows = run._agent.learner.loop.replay.transitions(np.random.default_rng(0), 200, 1)
    obs, endings = windows.inputs.obs["obs"], np.where(windows.terminated[0], "end", "")
    assert set(zip(obs[0], windows.inputs.last_reward[1], obs[1], endings)) == {*expected["a"], *expected["b"]}


def test_the_critic_sees_the_worlds_state_and_the_policy_does_not():
    sizes = {"num_envs": 16, "rollout_steps": 8, "minibatch_size": 64, "hidden": (16,), "lr": 0.01, "gamma": 0.0}
    with tp.Run(
        "ppo", partial(Aim, blind=True), steps=6000, share_policy=True, eval_every=0, threads=1, **sizes
    ) as run:
        learner = run._agent.learner
        for _ in range(20):
            next(run)
        rollout = learner.collect()
        values = learner.estimate(rollout, learner.rewards(rollout, 1.0)).values
    assert rollout.obs[WORLD].shape[-1] == 2 + 2 and len(np.unique(values.round(5))) > 2
    assert rollout.rewards.mean() == pytest.approx(0.5, abs=0.12)


def test_making_the_state_does_not_show_one_agent_what_another_sees():
    class OneBuffer(Scripted):
        def __init__(self):
            super().__init__(TURNS)
            self.buffer = np.zeros(1, np.float32)

        def observation_space(self, agent):
            return Box(0, 1, (1,))

        def observe(self, agent):
            self.buffer[0] = agent == "b"
            return self.buffer

        def state(self):
            return np.concatenate([self.observe(agent).copy() for agent in "ab"])

    with tp.Run("ppo", OneBuffer, **SMALL) as run:
        rollout = run._agent.learner.collect()
    assert WORLD in rollout.obs
    assert [set(rollout.obs["obs"][rollout.live[:, seat], seat, 0]) for seat in (0, 1)] == [{0}, {1}]


def test_an_agent_that_never_gets_a_turn_still_has_its_return():
    class Sudden(Relay):
        def step(self, actions):
            self.agents = []
            return {}, {"early": 1, "late": -1}, {"early": True, "late": True}, {}, {}

    with tp.Run("ppo", Relay, **SMALL) as run:
        result = tp.evaluate(run.policies, Sudden, 2, opponents="random")
    assert result.returns_by_agent == {"early": [1], "late": [-1]}


def test_an_environment_whose_two_accounts_of_rewards_differ_is_refused():
    class Forgetful(Scripted):
        def _accumulate_rewards(self):
            pass

    with pytest.raises(tp.UsageError, match=r"last\(\) gave a 0 in all, but its `rewards` came to 15"):
        tp.Run("ppo", partial(Forgetful, TURNS), **SMALL)
