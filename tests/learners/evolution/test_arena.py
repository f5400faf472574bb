import copy
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
import torch

from tropism.envs.task import Task
from tropism.errors import RunError
from tropism.learners.evolution import EvolutionSettings
from tropism.learners.evolution.arena import Generation, Threaded, merged, open_arena
from tropism.learners.evolution.genome import Genome
from tropism.learners.evolution.members import make_networks
from tropism.policy import Policy
from tropism.search import ES


def play(env, **given):
    """One generation of six members."""
    settings = EvolutionSettings(**{"population": 6, "num_envs": 4, "hidden": (8,), "max_episode_steps": 40} | given)
    task = Task(env, settings)
    torch.manual_seed(0)
    policy = Policy(task.observation_space, task.action_space, settings)
    generation = Generation(3, ES(Genome(policy).read(), population=6, sigma=0.5).ask(), key=1)
    with closing(open_arena(policy, make_networks(policy, settings.fused), task, settings)) as arena:
        return list(arena.play(generation)), policy, generation, arena


def joined(chunks, field):
    return np.concatenate([getattr(chunk, field) for chunk in chunks])


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.parametrize(
    "settings", [{}, {"backend": "sync"}, {"fused": False}, {"core": "gru", "core_size": 4, "reward_input": True}]
)
def test_scores_are_what_each_member_gets_alone_on_gymnasiums_environment(env, settings):
    chunks, policy, generation, arena = play(env, episodes_per_member=2, **settings)
    assert isinstance(arena, Threaded) == (not settings)
    alone, env, seen = copy.deepcopy(policy), gym.make(env, max_episode_steps=40), []
    returns, lengths = np.zeros((6, 2)), np.zeros((6, 2), int)
    for index, seed in np.ndenumerate(generation.seeds(slice(0, 6), 2)):
        Genome(alone).write(generation.members[index[0]])
        obs, state, reward, ends = env.reset(seed=int(seed))[0], None, 0.0, []
        while not any(ends):
            seen.append(obs)
            action, state = alone.act(obs, state, reward=reward)
            obs, reward, *ends, _ = env.step(action)
            returns[index] += reward
            lengths[index] += 1
    np.testing.assert_array_equal(joined(chunks, "lengths"), lengths)
    np.testing.assert_allclose(joined(chunks, "returns"), returns, rtol=1e-4)
    moments = merged(chunk.moments for chunk in chunks)["normalizer"]
    assert moments.n == len(seen)
    np.testing.assert_allclose([moments.mean, moments.var], [np.mean(seen, 0), np.var(seen, 0)], atol=1e-3)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_sampled_actions_are_the_same_on_every_path_and_not_the_greedy_ones(env):
    paths = [{}, {"backend": "sync"}, {"fused": False}, {"greedy": True}]
    kernel, *stepped, greedy = (joined(play(env, **{"greedy": False} | path)[0], "returns") for path in paths)
    np.testing.assert_allclose(stepped, [kernel, kernel], rtol=1e-4)
    assert not np.allclose(kernel, greedy)


def test_a_mirrored_pair_shares_its_seeds_and_no_other_episode_does():
    seeds = play("CartPole-v1")[2].seeds(slice(0, 6), 2)
    np.testing.assert_array_equal(seeds[0::2], seeds[1::2])
    assert len(np.unique(seeds)) == 6


@pytest.mark.parametrize(("fault", "message"), [(lambda: np.nan, "NaN in the reward"), (lambda: 1 / 0, "ZeroDivision")])
def test_a_fault_is_reported_with_its_member(fault, message):
    resets = []

    class SixthEpisodeFails(gym.RewardWrapper):
        def reset(self, **keywords):
            resets.append(self)
            self.broken = len(resets) == 6
            return super().reset(**keywords)

        def reward(self, reward):
            return fault() if self.broken else reward

    with pytest.raises(RunError, match=f"Member 5 of generation 3 failed.*{message}"):
        play(lambda: SixthEpisodeFails(gym.make("CartPole-v1")), backend="sync")
