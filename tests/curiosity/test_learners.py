import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict

import tropism as tp
from tests.probes import Probe
from tropism.cli.main import main
from tropism.seeding import derive

EVOLUTION = {"steps": 400, "population": 8}
SMALL = {
    "ppo": {"steps": 128, "num_envs": 2, "rollout_steps": 16, "epochs": 2},
    "a2c": {"steps": 128, "num_envs": 2, "rollout_steps": 16},
    "sac": {"steps": 64, "rollout_steps": 16, "warmup_steps": 16, "minibatch_size": 16, "updates_per_step": 0.25},
    "es": EVOLUTION,
    "ars": EVOLUTION,
    "cem": EVOLUTION,
}
PAIRS = [(algo, method) for algo in SMALL for method in ("icm", "rnd", "e3b") if (algo, method) != ("sac", "e3b")]


class Drift(Probe):
    """A point that the action moves. Whatever it does, each of the 13 steps pays 1."""

    def __init__(self):
        super().__init__(13, action_space=Box(-1, 1, (2,)))

    def observe(self, t):
        self.place = self.place if t else self.np_random.normal(size=2).astype(np.float32)
        return self.place.copy()

    def pay(self, t, action):
        self.place += action
        return 1.0


def start(algo, env=Drift, **settings):
    return tp.Run(algo, env, **{"hidden": 8, "curiosity_features": 8, "eval_every": 0, **SMALL[algo], **settings})


def weights(run):
    return torch.cat([tensor.double().flatten() for tensor in run.policy.state_dict().values()])


@pytest.mark.parametrize(("algo", "method"), PAIRS)
def test_a_bonus_changes_the_update_and_never_a_reported_return(algo, method):
    curious = start(algo, curiosity=method, eval_every=32, eval_episodes=2)
    reports = [report.metrics for report in curious]
    assert {metrics["return"] for metrics in reports} == {curious.eval_return} == {13}
    assert all(metrics["intrinsic_reward"] > 0 for metrics in reports)
    assert not weights(curious).equal(weights(start(algo, curiosity=method, intrinsic_weight=0).finish()))


@pytest.mark.parametrize(("algo", "method"), [pair for pair in PAIRS if pair[0] in ("ppo", "sac", "es")])
def test_resume_is_bit_exact(algo, method, tmp_path):
    whole = start(algo, curiosity=method)
    *_, last = whole
    with start(algo, curiosity=method, out=tmp_path) as first_half:
        next(first_half), next(first_half)
    resumed = tp.Run.resume(tmp_path, env=Drift)
    *_, resumed_last = resumed
    assert weights(resumed).equal(weights(whole))
    assert resumed_last.metrics == last.metrics


class Cliff(Probe):
    """Noise to look at, and two actions: stay, or end the episode."""

    def observe(self, t):
        return self.np_random.normal(size=2).astype(np.float32)

    def pay(self, t, action):
        self.length = 0 if action else np.inf
        return 0.0


@pytest.mark.parametrize("hide_death", [False, True])
def test_curiosity_fears_an_ending_unless_it_is_hidden(hide_death):
    settings = {"curiosity": "rnd", "curiosity_lr": 1e-9, "intrinsic_gamma": 0.9, "hide_death": hide_death}
    run = tp.train("ppo", Cliff, steps=6000, rollout_steps=32, entropy_weight=0.1, eval_every=0, **settings)
    looks = np.random.default_rng(0).normal(size=(200, 2)).astype(np.float32)
    torch.manual_seed(0)
    jumps = np.mean([run.policy.act(obs, None, greedy=False)[0] for obs in looks])
    assert 0.3 < jumps < 0.7 if hide_death else jumps < 0.1


def test_curiosity_takes_an_agent_far_deeper_into_the_maze():
    def furthest(curiosity):
        *_, last = tp.Run("ppo", "tropism/Maze-v0", curiosity=curiosity, steps=60_000, eval_every=0)
        return last.metrics["furthest"]

    assert furthest("e3b") > 1.5 * furthest(None)


def test_stacked_pictures_in_a_dict_train_a_curious_recurrent_policy_that_loads(tmp_path):
    def camera():
        maze = gym.make("tropism/Maze-v0", size=5, pixels=True, max_episode_steps=6)
        space = Dict(view=maze.observation_space, bias=Box(0, 1, (1,)))
        return gym.wrappers.TransformObservation(maze, lambda view: {"view": view, "bias": np.ones(1, "f")}, space)

    pipeline = {"greyscale": True, "image_size": 12, "frame_stack": 2, "cnn": "small"}
    start("ppo", camera, curiosity="icm", core="gru", out=tmp_path, **pipeline).finish()
    obs = {"view": np.zeros((2, 12, 12), np.uint8), "bias": np.ones(2, np.float32)}
    assert tp.load(tmp_path).act(obs, None)[0] in range(4)


@pytest.mark.parametrize(
    ("algo", "settings", "reason"),
    [
        ("sac", {"curiosity": "e3b"}, "episode so far"),
        ("sac", {"curiosity": "icm", "hide_death": True}, "separate value"),
        ("ppo", {"extrinsic_weight": 0}, "needs curiosity"),
        ("es", {"curiosity": "rnd", "extrinsic_weight": 0, "intrinsic_weight": 0}, "needs an intrinsic_weight"),
    ],
)
def test_a_pairing_that_cannot_be_right_is_refused_with_the_reason(algo, settings, reason):
    with pytest.raises(tp.UsageError, match=reason):
        start(algo, **settings)


@pytest.mark.parametrize(("algo", "weight", "greedy"), [("ppo", 0, False), ("ppo", 1, True), ("es", 0, True)])
def test_a_policy_that_curiosity_alone_trained_is_judged_by_its_samples(algo, weight, greedy, tmp_path, capsys):
    run = tp.train(algo, "CartPole-v1", curiosity="rnd", extrinsic_weight=weight, out=tmp_path, **SMALL[algo])
    policy = tp.load(tmp_path)
    returns = {asked: tp.evaluate(policy, tmp_path, 20, greedy=asked).returns for asked in (None, True, False)}
    assert returns[None] == returns[greedy] != returns[not greedy]

    seed = derive(run.settings.seed, "evaluation")
    assert run.eval_return == tp.evaluate(policy, tmp_path, 20, seed, greedy=greedy).mean_return

    capsys.readouterr()
    main(["eval", str(tmp_path), "--episodes", "20", "--json"])
    assert json.loads(capsys.readouterr().out)["returns"] == returns[greedy]


def test_settings_of_a_bonus_that_is_not_there_are_named():
    with pytest.warns(UserWarning, match="Without curiosity.*intrinsic_weight, hide_death has no effect"):
        tp.Run("ppo", "tropism/Maze-v0", intrinsic_weight=5, hide_death=True, curiosity_lr=1e-3).close()


@pytest.mark.filterwarnings("error:Without curiosity")
@pytest.mark.parametrize("given", [{"extrinsic_weight": 2}, {"curiosity": "rnd", "intrinsic_weight": 5}])
def test_settings_that_have_an_effect_or_come_from_a_preset_are_not(given):
    with tp.Run("ppo", "tropism/Maze-v0", **given) as run:
        assert run.settings.curiosity_minibatch_size == 512
