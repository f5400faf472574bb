import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from tropism import UsageError
from tropism.errors import RunError

pytest.importorskip("mujoco")

TIMES = np.linspace(0, 0.4, 5)
LINE = np.stack([0.05 + 0.1 * TIMES, np.full(5, 0.4)], axis=1)


def play(env, condition, seed=0):
    """Observations, rewards and infos under fixed random controls."""
    obs, info = env.reset(seed=seed, options={"condition": condition})
    rng, steps, over = np.random.default_rng(0), [(obs, 0.0, info)], False
    while not over:
        obs, reward, terminated, over, info = env.step(rng.random(env.action_space.shape, np.float32))
        assert not terminated
        steps.append((obs, reward, info))
    observations, rewards, infos = zip(*steps)
    return np.array(observations), np.array(rewards), infos


@pytest.mark.filterwarnings("ignore:.*Box (observation|action) space")
@pytest.mark.parametrize("name", ["Reach-v0", "Track-v0", "Reach-v1", "Track-v1"])
def test_the_tasks_pass_gymnasiums_checks_and_draw_with_no_screen(name):
    env = gym.make(f"tropism/{name}", render_mode="rgb_array").unwrapped
    check_env(env)
    env.reset(seed=0)
    first = env.render()
    play(env, 0)
    assert first.shape == (480, 480, 3) and (env.render() != first).any()


def test_each_muscle_turns_its_own_joints_its_own_way():
    limb = gym.make("tropism/Reach-v0").unwrapped.limb
    pulls = []
    for nudge in 1e-3 * np.eye(2):
        limb.place(limb.rest)
        before = limb.lengths()
        limb.place(limb.rest, nudge)
        pulls.append(np.sign((before - limb.lengths()).round(9)).tolist())
    assert pulls == [[1, -1, 0, 0, 1, -1], [0, 0, 1, -1, 1, -1]]


def test_reach_has_eight_targets_at_least_ten_centimetres_away():
    env = gym.make("tropism/Reach-v0")
    starts = [env.reset(seed=seed)[1] for seed in range(100)]
    assert len({tuple(info["target"][0, :2].round(6)) for info in starts}) == 8
    assert min(info["error"] for info in starts) > 0.1


def test_the_reward_falls_with_error_and_effort():
    _, rewards, infos = play(gym.make("tropism/Reach-v0"), "90")
    errors = np.array([np.linalg.norm(info["target"] - info["position"]) for info in infos[1:]])
    effort = np.mean(np.random.default_rng(0).random((40, 6), np.float32) ** 2, axis=1)
    np.testing.assert_allclose(rewards[1:], 1 / (1 + errors / 0.05) - effort, atol=1e-6)
    still = np.linalg.norm(infos[0]["target"] - infos[0]["position"])
    expected = {"mean_error": errors.mean(), "final_error": errors[-1], "still_error": still}
    assert infos[-1]["episode_metrics"] == pytest.approx(expected)


def test_cycling_turns_at_its_speed_and_training_never_draws_a_held_out_one():
    env = gym.make("tropism/Track-v0")
    signals = {float(env.reset(seed=seed)[0][-1]) for seed in range(100)}
    observations, _, infos = play(env, "0.8")
    assert len(signals) == 5 and min(signals) < observations[0, -1] < max(signals)
    assert float(observations[0, -1]) not in signals
    path = np.array([info["target"][0, :2] for info in infos])
    np.testing.assert_allclose(np.ptp(path, axis=0), 0.2, atol=1e-3)
    assert np.linalg.norm(path[-1] - path[-2]) / 0.02 == pytest.approx(2 * np.pi * 0.8 * 0.1, rel=1e-3)


def test_a_delay_shifts_the_feedback_and_nothing_else():
    prompt, late = (play(gym.make("tropism/Track-v0", delay=delay), 0) for delay in (0, 3))
    np.testing.assert_array_equal(late[0], prompt[0][np.maximum(np.arange(101) - 3, 0)])
    np.testing.assert_array_equal(late[1], prompt[1])


def test_a_users_model_follows_two_markers_at_each_conditions_own_rate(tentacle):
    rows = ["Condition;Time (ms);Tip Z (cm);Tip X (cm);Tip Y (cm);link2_x"]
    rows += [f"up;{10 * k};{5 + k};50;10;0,29" for k in range(11)]
    rows += [f"loose;{100 * k};;{55 - k};-5;" for k in range(4)]
    (table := tentacle.with_name("paths.csv")).write_text("\n".join(rows))
    env = gym.make("tropism/Track-v0", xml=str(tentacle), markers="tip,link2", kinematics=table, start_noise=0)
    assert env.action_space.shape == (40,) and env.observation_space.shape == (40 + 40 + 4 + 1,)

    infos = play(env, "up")[2]
    assert infos[0]["error"] < 0.002
    np.testing.assert_allclose([info["target"][0] for info in infos], [[0.5, 0.1, 0.05 + 0.02 * k] for k in range(6)])
    pose = env.unwrapped.conditions["up"].pose
    assert pose[3] == pytest.approx(pose[4], abs=0.002)

    observations, _, infos = play(env, "loose")
    assert len(infos) == 16 and not observations[:, 82:84].any()  # the free axes give no error


def test_a_given_pose_and_signals_are_used():
    env = gym.make(
        "tropism/Track-v0",
        kinematics=[LINE, LINE],
        rate=10,
        pose=[0, np.pi / 2],
        signals=[[1, 0], [0, 1]],
        start_noise=0,
    )
    obs, info = env.reset(options={"condition": 1})
    np.testing.assert_allclose(info["position"], [[0.3, 0.33, 0]], atol=1e-9)
    assert obs[-2:].tolist() == [0, 1]


def test_kinematics_with_time_along_the_rows_are_turned_only_if_asked():
    with pytest.raises(UsageError, match="transpose=true"):
        gym.make("tropism/Track-v0", kinematics=LINE.T, rate=10)
    upright = gym.make("tropism/Track-v0", kinematics=LINE, rate=10)
    turned = gym.make("tropism/Track-v0", kinematics=LINE.T, rate=10, transpose=True)
    np.testing.assert_array_equal(play(upright, 0)[0], play(turned, 0)[0])


def test_an_unstable_model_stops_and_does_not_silently_restart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo writes its log here
    (tmp_path / "stiff.xml").write_text(
        '<mujoco><worldbody><body name="hand"><joint name="j" type="slide" stiffness="1e12"/><geom size=".1"/></body>'
        '</worldbody><actuator><motor joint="j"/></actuator></mujoco>'
    )
    with pytest.raises(RunError, match="unstable"):
        play(gym.make("tropism/Track-v0", xml="stiff.xml", pose=[0.1]), 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dealy": 2}, "Did you mean 'delay'"),
        ({"delay": -1}, "delay=-1 is wrong"),
        ({"markers": "hnad"}, "Did you mean 'hand'"),
        ({"xml": "absent.xml"}, "no MuJoCo model"),
        ({"held_out": [3]}, "conditions are 0.6"),
        ({"speeds": 1, "held_out": 1}, "none to train on"),
        ({"pose": [0, 0, 0]}, "2 joint positions"),
        ({"kinematics": LINE}, "give `rate`"),
        ({"kinematics": LINE, "rate": [10, 20]}, "each of 1 conditions"),
        ({"kinematics": LINE, "rate": 10, "radius": 0.2}, "built-in cycling"),
        ({"kinematics": 1000 * LINE, "rate": 10}, "would move over 40 m"),
        ({"kinematics": np.ones((9, 4)), "rate": 10}, "4 columns"),
    ],
)
def test_wrong_arguments_are_refused_with_their_cause(arguments, message):
    with pytest.raises(UsageError, match=message):
        gym.make("tropism/Track-v0", **arguments)
