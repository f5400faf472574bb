"""A task whose kinematics have gaps: what the policy sees and earns, and what the user is told."""

import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import tropism as tp
from tests.recordings.capture_files import trc
from tropism.analysis import record
from tropism.cli.main import main
from tropism.settings.policy import PolicySettings

pytest.importorskip("mujoco")

TIMES = np.arange(61) / 50
PATH = np.array([0.05, 0.4]) + 0.05 * np.stack([np.cos(3 * TIMES), np.sin(3 * TIMES)], axis=1)
SHORT, LONG = [5, 12, 13], list(range(35, 48))


def holed(lost, path=PATH):
    return np.where(np.isin(np.arange(len(path)), lost)[:, None], np.nan, path)


def track(kinematics, **arguments):
    fixed = {"rate": 50, "start_noise": 0, "error_unit": 0.05, "error_scale": 0.01, "effort_cost": 0}
    return gym.make("tropism/Track-v1", kinematics=kinematics, **fixed | arguments).unwrapped


def play(env):
    """The observations, rewards and infos of steps 1 to 60, with slack muscles."""
    env.reset(seed=0)
    obs, rewards, _, _, infos = zip(*(env.step(-np.ones(6)) for _ in range(60)))
    return np.array(obs), np.array(rewards), infos


def test_a_missing_sample_is_no_target_and_no_error():
    lost = np.isin(np.arange(1, 61), SHORT + LONG)
    env = track(holed(SHORT + LONG))
    (clean_obs, clean_rewards, clean_infos), (obs, rewards, infos) = play(track(PATH)), play(env)
    errors = np.array([info["error"] for info in clean_infos])
    np.testing.assert_allclose([info["error"] for info in infos], np.where(lost, np.nan, errors), atol=1e-6)
    np.testing.assert_allclose([info["target"][0, :2] for info in infos], holed(SHORT + LONG)[1:])
    assert infos[-1]["episode_metrics"]["mean_error"] == pytest.approx(errors[~lost].mean(), abs=1e-6)
    last_known = np.maximum.accumulate(np.arange(60) * ~lost)
    np.testing.assert_allclose(rewards, clean_rewards[last_known], atol=2e-3)

    np.testing.assert_allclose(obs[:25], clean_obs[:25], atol=1e-3)  # a lost frame is no jolt
    np.testing.assert_allclose(obs[~lost], clean_obs[~lost], atol=0.05)
    for channel in ("error", "error_rate", "ahead"):
        assert not obs[34:47, env.channels[channel]].any()


def test_a_hidden_marker_does_not_dilute_the_others_error():
    hand, elbow = PATH, np.tile([0.2, 0.22], (61, 1))
    both = track(np.c_[hand, holed(LONG, elbow)], markers=["hand", "forearm"], pose_tolerance=0.2)
    info = play(both)[2][39]
    assert info["error"] == pytest.approx(np.linalg.norm(info["position"][0, :2] - PATH[40]))


def test_episodes_start_on_the_path_and_never_in_a_long_gap():
    env = track(holed([0, *LONG]))
    assert np.linalg.norm(env.reset(seed=0)[1]["position"][0, :2] - PATH[0]) < 1e-3
    assert [start.step for start in env.conditions["0"].starts] == [0, 5, 10, 15, 20, 25, 30, 50, 55]
    late = track(holed(range(14))).reset(seed=0)[1]
    assert np.linalg.norm(late["position"][0, :2] - PATH[14]) < 1e-3


def test_gaps_do_not_change_a_conditions_signal_and_many_are_warned_of():
    paths = {"slow": PATH, "middle": 1.2 * PATH - 0.2 * PATH[0], "fast": 1.4 * PATH - 0.4 * PATH[0]}
    with pytest.warns(UserWarning, match="33% of the targets of condition fast are missing"):
        env = track(paths | {"fast": holed(range(20, 40), paths["fast"])})
    np.testing.assert_allclose([c.signal[0] for c in env.conditions.values()], [-1, 0, 1], atol=1e-6)


@pytest.mark.parametrize(("offset", "status", "reach"), [("0,0", 0, "yes, within 10 mm"), ("1,0", 2, "no")])
def test_check_shows_what_was_read(tmp_path, capsys, offset, status, reach):
    points = 1000 * holed([0, 1, *LONG], np.c_[PATH, 0 * TIMES])[:, None]
    file = trc(tmp_path / "arc.trc", points, 50, ["RWRA"])
    arguments = ["--steps", "100", "--env-arg", f"kinematics={file}", f"offset={offset}"]
    assert main(["check", "tropism/Track-v1", *arguments]) == status
    printed = capsys.readouterr()
    shown = " ".join(printed.out.split())
    assert not status or "choose them with `columns`: MARKER_x,MARKER_z" in printed.err
    assert "markers hand, read from RWRA conditions arc (1.2 s) rate 50 Hz, followed at 50 Hz unit mm range x" in shown
    assert "y 0.378 to 0.450 m, z 0.000 to 0.000 m missing 24.6% of arc;" in shown
    assert f"the longest gap is 0.26 s, from 0.7 s of arc in reach {reach}" in shown
    assert status or shown.endswith("No problems found.")


def test_many_gaps_are_warned_of_once_however_many_copies_are_made(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("arcs").mkdir()
    np.save("arcs/arc.npy", holed(range(20, 40)))
    arguments = {"kinematics": "arcs", "rate": 50}
    with warnings.catch_warnings(record=True, action="always") as caught:
        tp.Run("sac", "tropism/Track-v1", core="rnn", env_args=arguments, fused=False).close()
    assert sum("are missing" in str(each.message) for each in caught) == 1
    main(["check", "tropism/Track-v1", "--steps", "10", "--env-arg", *(f"{k}={v}" for k, v in arguments.items())])
    warned = capsys.readouterr().err
    assert warned.count("are missing") == 1 and "tropism check" not in warned


@pytest.mark.parametrize(("episodes", "seed"), [(3, 0), (4, 1), (11, 2)])
def test_evaluation_takes_the_trained_conditions_in_turn_and_counts_them_equally(episodes, seed):
    paths = {name: PATH[:steps] for name, steps in {"a": 4, "held": 5, "b": 8, "c": 12}.items()}
    arguments = {"kinematics": paths, "rate": 50, "start_noise": 0, "held_out": "held"}
    env = gym.make("tropism/Track-v1", **arguments)
    policy = tp.Policy(env.observation_space, env.action_space, PolicySettings())
    each = np.nanmean(record(policy, env, conditions=["a", "b", "c"])["error"], axis=1)
    for result in (
        tp.evaluate(policy, "tropism/Track-v1", episodes, seed, env_args=arguments),
        tp.evaluate(policy, env, episodes, seed),
    ):
        assert result.lengths == ([3, 7, 11] * 4)[:episodes]
        assert result.metrics["mean_error"] == pytest.approx(each.mean(), rel=1e-4)
