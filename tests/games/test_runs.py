"""Runs on games, from training to every command."""

import json
from functools import partial

import numpy as np
import pytest
import torch

import tropism as tp
from tests.games.small import SMALL, Aim, Matrix, Scripted
from tests.runs.small import reports, same_weights
from tropism.cli.main import main
from tropism.envs.check import check
from tropism.learners.on_policy.anchor import Anchor
from tropism.runs.opponents import make_task
from tropism.settings import Settings

TIC_TAC_TOE, TALK, KUHN = "classic/tictactoe-v3", "mpe/simple_speaker_listener-v4", "open_spiel/kuhn_poker"


def first_legal(observation, mask):
    return int(np.flatnonzero(mask)[0])


@pytest.mark.parametrize(
    ("game", "kind"),
    [
        (TIC_TAC_TOE, "perfect_information"),
        ("classic/rps-v2", "hidden_information"),
        (lambda: __import__("pettingzoo").make("aec", "classic/rps-v2"), "hidden_information"),
        (Matrix, "hidden_information"),
        (partial(Matrix, sign=1), "cooperative"),
        (Aim, "cooperative"),
    ],
)
def test_random_play_shows_what_kind_of_game_it_is(game, kind):
    with tp.Run("ppo", game, **SMALL) as run:
        assert run.settings.game_kind == kind
        assert ("mixed" in run.policy.notes) == (kind == "hidden_information")


def test_a_move_that_the_other_cannot_see_makes_it_a_game_of_hidden_information():
    class Pennies(Scripted):
        def step(self, action):
            if self.line < 2:
                self.shown = action if self.line == 0 else self.shown
                paid = 0 if self.line == 0 else 1 if action == self.shown else -1
                self.script[self.line] = ("ab"[self.line], {"a": paid, "b": -paid}, "")
            super().step(action)

    class Open(Pennies):
        def observe(self, agent):
            return self.line and 1 + self.shown

    for game, kind in ((Pennies, "hidden_information"), (Open, "perfect_information")):
        with tp.Run("ppo", lambda game=game: game([("a", {}, ""), ("b", {}, "")]), **SMALL) as run:
            assert run.settings.game_kind == kind


def test_agents_that_see_the_same_but_want_different_things_get_a_policy_each():
    class Unseated(Matrix):
        def reset(self, seed=None, options=None):
            return dict.fromkeys(super().reset()[0], 0), {}

    with tp.Run("ppo", Unseated, **SMALL) as fair, tp.Run("ppo", partial(Unseated, ((3, -1), (-2, 0))), **SMALL) as run:
        assert fair.policies["row"] is fair.policies["column"]
        assert run.policies["row"] is not run.policies["column"]


def test_agents_share_a_policy_where_a_move_is_a_sure_win_for_either():
    class Race(Scripted):
        """Action 1 wins at once, and 0 passes the turn. Chance chooses who begins."""

        def __init__(self):
            super().__init__([("a", {}, ""), ("b", {}, "")])

        def reset(self, seed=None, options=None):
            self.script = [(mover, {}, "") for mover in np.random.default_rng(seed).permutation(["a", "b"]).tolist()]
            super().reset()

        def step(self, action):
            if action:
                mover = self.agent_selection
                self.script[self.line :] = [(mover, {"a": -1, "b": -1} | {mover: 1}, "")]
            super().step(action)

    with tp.Run("ppo", Race, **SMALL) as run:
        assert run.policies["a"] is run.policies["b"]


def test_a_card_that_is_seldom_dealt_makes_it_a_game_of_hidden_information():
    class Dealt(Scripted):
        def reset(self, seed=None, options=None):
            self.has_ace = np.random.default_rng(seed).random() > 0.9
            super().reset()

        def observe(self, agent):
            return int(agent == "a" and self.has_ace) if self.line == 0 else 1 + self.shown

        def step(self, action):
            self.shown = action or 0
            super().step(action)

    with tp.Run("ppo", partial(Dealt, [("a", {}, ""), ("b", {"a": 1, "b": -1}, "")]), **SMALL) as run:
        assert run.settings.game_kind == "hidden_information"


class Overhead(Aim):
    """Both see the first one's number, which never repeats, and so neither knows which it is."""

    def _drawn(self):
        self.numbers = self.rng.uniform(-1, 1) * np.float32([[1], [-1]])
        return dict.fromkeys(self.possible_agents, self.numbers[0])


class Split(Matrix):
    """Both see the same, and are paid for choosing differently."""

    def __init__(self):
        super().__init__(((0, 1), (1, 0)), sign=1)

    def reset(self, seed=None, options=None):
        return dict.fromkeys(super().reset()[0], 0), {}


@pytest.mark.parametrize("game", [Overhead, Split])
def test_agents_that_always_see_the_same_as_each_other_get_a_policy_each(game):
    with tp.Run("ppo", game, **SMALL) as run:
        one, other = run.policies.values()
    assert one is not other
    assert check(make_task(game, Settings()), 20).summary["policies"] == "; ".join(game.possible_agents)


def test_an_agent_that_is_named_by_a_number_is_found_by_it():
    with tp.Run("ppo", partial(Scripted, [(0, {}, ()), (1, {0: 1, 1: -1}, ())]), **SMALL) as run:
        assert run.policies[1] is run.policies["1"]
        with pytest.raises(KeyError):
            run.policies[2]


def test_self_play_converges_to_the_mixed_equilibrium_and_plays_by_sampling():
    run = tp.train("ppo", Matrix, steps=60_000, threads=1, eval_every=0)
    for seat in (0, 1):
        assert run.policy.distribution(seat) == pytest.approx([0.25, 0.5, 0.25], abs=0.08)
    torch.manual_seed(0)
    assert {int(run.policy.act(0)[0]) for _ in range(50)} == {0, 1, 2}


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("a2c", {"steps": 8000}),
        ("dqn", {"steps": 700, "hidden": (16,), "gamma": 0.0}),
        ("sac", {"steps": 900, "env_args": {"continuous": True}, "hidden": (16,), "gamma": 0.0, "lr": 0.01}),
        ("es", {"steps": 8000, "hidden": (), "population": 16, "lr": 0.1}),
    ],
)
def test_every_learner_trains_a_team(algo, settings):
    assert tp.train(algo, Aim, threads=1, eval_episodes=4, **settings).eval_return > 4


def test_an_agent_learns_the_best_reply_to_its_opponent():
    run = tp.train("ppo", Matrix, opponents={"row": lambda: 0}, steps=4000, threads=1, eval_episodes=4)
    assert list(run.policies) == ["column"] and run.policy.act(1)[0] == 1 and run.eval_return == 1
    with pytest.raises(tp.UsageError, match="trained for another agent"):
        tp.evaluate(run.policy, Matrix, opponents={"column": "random"})


def test_seats_take_turns_and_the_result_is_by_agent():
    with tp.Run("ppo", Matrix, **SMALL) as run:
        result = tp.evaluate(run.policy, partial(Matrix, np.ones((3, 3))), 10, opponents="random")
    assert result.returns_by_agent == {"row": [1.0] * 5, "column": [-1.0] * 5}
    assert (result.wins, result.draws, result.losses, result.mean_return) == (5, 0, 5, 0.0)


@pytest.mark.parametrize(
    ("algo", "game", "settings"),
    [
        ("ppo", TIC_TAC_TOE, {"core": "gru", "core_size": 4}),
        ("a2c", TALK, {}),
        ("ppo", KUHN, {"share_policy": False, "anchor_average": 0.9}),
        ("sac", partial(Aim, continuous=True), {"warmup_steps": 30, "updates_per_step": 0.1, "minibatch_size": 8}),
        ("dqn", TIC_TAC_TOE, {"opponents": first_legal, "warmup_steps": 30, "updates_per_step": 0.1}),
    ],
)
def test_resume_is_exact(algo, game, settings, tmp_path):
    if game == KUHN:
        pytest.importorskip("pyspiel")
    start = partial(tp.Run, algo, game, steps=126, eval_every=42, **SMALL, **settings)
    whole = start(out=tmp_path / "whole").finish()
    with start(out=tmp_path / "cut") as run:
        for _ in range(3):
            next(run)
    resumed = tp.resume(tmp_path / "cut", env=game, **{k: v for k, v in settings.items() if k == "opponents"})
    assert all(same_weights(whole.policies[agent], policy) for agent, policy in resumed.policies.items())
    assert reports(tmp_path / "whole") == reports(tmp_path / "cut")


def test_results_do_not_depend_on_workers():
    alone, shared = (tp.train("ppo", TALK, steps=105, workers=2, backend=b, **SMALL) for b in ("sync", "process"))
    assert all(same_weights(alone.policies[agent], policy) for agent, policy in shared.policies.items())


def test_every_command_takes_a_run_with_two_policies(tmp_path, capsys):
    out = str(tmp_path / "run")
    assert main(["check", TALK, "--steps", "50"]) == 0 and "speaker_0; listener_0" in capsys.readouterr().out
    assert (
        main(["train", TALK, "--steps=42", "--num-envs=3", "--rollout-steps=7", "--eval-episodes=2", "--out", out]) == 0
    )
    capsys.readouterr()
    assert main(["eval", out, "--episodes", "2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["metrics"].keys() == {"return_speaker_0", "return_listener_0"}
    assert main(["watch", out, "--video", str(tmp_path / "it.mp4")]) == 0
    assert main(["report", out, "--no-clips", "--out", str(tmp_path / "it.html")]) == 0
    assert main(["export", out, "--c", str(tmp_path / "it.h")]) == 2 and "--agent" in capsys.readouterr().err
    assert main(["export", out, "--agent", "listener_0", "--c", str(tmp_path / "it.h")]) == 0
    listener = tp.load(out, agent="listener_0")
    assert tp.analysis.record(listener, tp.make_env(out, agent="listener_0"), 1).actions.shape == (1, 25)
    assert tp.evaluate(listener, out, 2).returns_by_agent.keys() == {"listener_0"}


def test_a_runs_folder_is_an_opponent(tmp_path):
    first = tp.train("ppo", TIC_TAC_TOE, steps=21, out=tmp_path / "first", **SMALL)
    second = tp.train("ppo", TIC_TAC_TOE, steps=21, opponents=tmp_path / "first", out=tmp_path / "second", **SMALL)
    by_folder = tp.evaluate(second.policy, tmp_path / "second", 4)
    assert by_folder == tp.evaluate(second.policy, TIC_TAC_TOE, 4, opponents=first.policy)


def test_an_exported_policy_that_must_mix_its_play_samples(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    with tp.Run("ppo", Matrix, **SMALL) as run, torch.no_grad():
        run.policy.mlp[-1].bias.copy_(torch.tensor([0.2, 0.7, 0.1]).log())
    tp.export(run.policy, tmp_path / "it.onnx")
    inputs = {"obs": np.zeros(4000, np.int64), "noise": np.random.default_rng(0).random((4000, 3), np.float32)}
    (actions,) = runtime.InferenceSession(tmp_path / "it.onnx").run(None, inputs)
    assert np.bincount(actions) / 4000 == pytest.approx(run.policy.distribution(0), abs=0.03)
    with pytest.raises(tp.UsageError, match="must mix its play"):
        tp.export(run.policy, tmp_path / "it.h")


@pytest.mark.parametrize(
    ("algo", "game", "settings", "cause"),
    [
        ("dqn", Matrix, {}, "they compete"),
        ("dqn", Aim, {"share_policy": False}, "need several policies"),
        ("es", Aim, {"core": "gru"}, "es with a core"),
        ("ppo", Aim, {"curiosity": "rnd"}, "curiosity does not work"),
        ("ppo", Aim, {"frame_stack": 2}, "frame_stack cannot apply to a game"),
        ("ppo", Aim, {"share_policy": False, "network": torch.nn.Linear(1, 2)}, "network needs a game with one policy"),
        ("ppo", Aim, {"opponents": {"three": "random"}}, "no agent 'three'"),
        ("ppo", Aim, {"opponents": "nowhere"}, "not 'random', a run's folder"),
        ("ppo", Aim, {"opponents": 3}, "an opponent should be"),
        ("ppo", Aim, {"opponents": lambda: 7}, "chose 7, which is not legal"),
        ("ppo", Aim(), {}, "already made"),
        ("ppo", TALK, {"opponents": "random"}, "Name the opponents by agent"),
        ("ppo", Overhead, {"opponents": "random"}, "observations that tell apart"),
        ("ppo", "classic/tictactoo-v3", {}, "Did you mean 'classic/tictactoe-v3'"),
        ("ppo", "CartPole-v1", {"opponents": "random"}, "has one agent"),
    ],
)
def test_what_would_not_work_is_refused_by_name(algo, game, settings, cause):
    with pytest.raises(tp.UsageError, match=cause):
        tp.train(algo, game, steps=50, **settings)


def test_a_partner_is_not_scored_as_a_rival_and_flags_name_opponents_by_agent(tmp_path, capsys):
    team = tp.train("ppo", Aim, steps=21, **SMALL)
    result = tp.evaluate(team.policy, Aim, 4, opponents={"two": "random"})
    assert result.wins + result.draws + result.losses == 0 and "draws" not in result.metrics
    tp.train("ppo", KUHN, steps=21, out=tmp_path, **SMALL)
    for typed in "player_1=random", "{'player_1': 'random'}":
        assert main(["eval", str(tmp_path), "--episodes", "2", "--opponents", typed]) == 0
        shown = capsys.readouterr().out
        assert "Its opponents: {'player_1': 'random'}" in shown and "return_player_1" not in shown


def test_the_final_policy_is_the_mean_over_the_runs_last_share():
    policy = torch.nn.Linear(1, 1, bias=False)
    anchor = Anchor(policy, averaged=0.5)
    for k in range(100):
        policy.weight.data.fill_(k)
        anchor.follow(remaining=1 - k / 100)
        anchor.settle()
        if k == 70:
            state, anchor = anchor.state(), Anchor(policy, averaged=0.5)
            anchor.restore(state)
    assert policy.weight.item() == pytest.approx(np.mean(range(51, 100)))
