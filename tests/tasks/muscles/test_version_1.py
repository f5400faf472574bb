"""What version 1 of the muscle tasks adds, so that a large model can be learnt on the defaults."""

import gymnasium as gym
import numpy as np
import pytest

import tropism as tp
from tropism import UsageError
from tropism.cli.main import main
from tropism.muscles.tasks.models import ARM
from tropism.runs.defaults import resolve

mujoco = pytest.importorskip("mujoco")

TRACK, SLACK = "tropism/Track-v1", -np.ones(6, np.float32)
WAVE = {"speeds": [1], "radius": 0.005, "markers": "tip", "duration": 0.2, "pose_tolerance": 0.05}


def lengths(env, episodes=12):
    found = []
    for seed in range(episodes):
        env.reset(seed=seed)
        found.append(next(n for n in range(1, 999) if any(env.step(SLACK)[2:4])))
    return found


def test_only_trainings_episodes_start_late_and_stop_when_they_stray():
    run = tp.train("sac", TRACK, steps=600, warmup_steps=600, eval_episodes=3)
    assert run.history[-1]["length"] < 50 and run.history[-1]["eval_length"] == 100
    assert set(tp.evaluate(run.policy, TRACK, episodes=4).lengths) == {100}
    assert set(tp.analysis.record(run.policy, gym.make(TRACK)).lengths) == {100}


def test_a_late_start_is_on_the_target_and_moving_with_it():
    env = gym.make(TRACK, start_noise=0).unwrapped
    env._practise(anywhere=True)
    openings = [env.reset(seed=seed, options={"condition": "1"}) for seed in range(20)]
    assert len({info["phase"] for _, info in openings}) > 8
    assert max(info["error"] for _, info in openings) < 1e-3
    assert max(np.abs(obs[env.channels["error_rate"]]).max() for obs, _ in openings) < 0.05  # at rest it is 1.26


def test_a_stray_is_a_termination_and_can_be_turned_off():
    strict, lenient = (gym.make(TRACK, spread_starts=False, stray=stray).unwrapped for stray in (1.0, None))
    for env in strict, lenient:
        env._practise(anywhere=True)
    assert max(lengths(strict)) < 25 and set(lengths(lenient)) == {100}
    assert strict.step(SLACK)[2]


def test_fitting_rates_keeps_every_start_at_the_beginning(tmp_path):
    np.savez(tmp_path / "rates.npz", m1=np.random.default_rng(0).random((7, 100, 2)), conditions=np.arange(6, 13) / 10)
    fit = {"core": "rnn", "fit_rates": str(tmp_path / "rates.npz"), "fit_penalty": 0.1}
    for settings, spread in (fit, False), ({}, True):
        batch = resolve("sac", TRACK, settings)[1].open(1)
        assert any(batch.envs[0].reset(seed=seed)[1]["phase"] for seed in range(8)) == spread


def test_the_observation_scales_with_the_movement_and_not_with_error_scale():
    def error_read(**arguments):
        env = gym.make(TRACK, start_noise=0, speeds=[1], **arguments).unwrapped
        env.reset(seed=0)
        return [env.step(SLACK) for _ in range(10)][-1][0][env.channels["error"]]

    assert error_read(error_scale=0.001) == pytest.approx(error_read())
    assert error_read(radius=0.01) == pytest.approx(error_read(), abs=0.02)


def test_an_action_of_zero_leaves_muscles_nearly_slack_and_the_ends_span_their_range():
    env = gym.make(TRACK).unwrapped
    env.reset(seed=0)
    env.step(np.array([-1, 0, 1, 0, 0, 0], np.float32))
    assert env.limb.data.ctrl[:3] == pytest.approx([0, 0.125, 1])


def test_the_look_ahead_is_where_the_target_will_have_gone():
    env = gym.make(TRACK, delay=2).unwrapped
    env.reset(seed=0)
    steps = [env.step(SLACK) for _ in range(24)]
    gone = steps[23][4]["target"] - steps[20][4]["target"]
    assert steps[20][0][env.channels["ahead"]][:2] * env.size == pytest.approx(gone[0, :2], abs=1e-6)


def test_feedback_can_be_chosen_and_comes_in_one_order():
    env = gym.make(TRACK, feedback=["joint_velocity", "force", "joint_angle"], look_ahead=None).unwrapped
    env.reset(seed=0)
    obs = [env.step(np.array([1, -1, -1, -1, -1, -1], np.float32)) for _ in range(3)][-1][0]
    assert list(env.channels) == ["force", "joint_angle", "joint_velocity", "condition"]
    assert obs[env.channels["joint_angle"]] == pytest.approx(env.limb.data.qpos)
    assert 0.2 < obs[env.channels["force"]][0] < 1.3 and obs[env.channels["force"]][2] < 0.1
    with pytest.raises(UsageError, match=r"feedback.*joint_angle"):
        gym.make(TRACK, feedback="angles")


def test_a_path_that_leaves_the_workspace_is_reported_with_the_place(tmp_path):
    (tmp_path / "far.csv").write_text("condition,time_s,x,y\nout,0,0,0.45\nout,1,0,0.95\n")
    with pytest.raises(UsageError, match=r"cannot reach condition out at 0\.[45] s.*`offset`"):
        tp.Run("sac", TRACK, env_args={"kinematics": str(tmp_path / "far.csv")})


def test_a_plan_is_not_reused_for_another_model():
    spec = mujoco.MjSpec.from_file(str(ARM))
    path = {"kinematics": np.array([[0.0, 0.4], [0.1, 0.4], [0.1, 0.42]]), "rate": 5, "start_noise": 0}
    gym.make(TRACK, xml=spec, **path)
    spec.site("hand").pos *= 0.9
    assert gym.make(TRACK, xml=spec, **path).reset(seed=0)[1]["error"] < 1e-4


def test_a_run_on_an_mjspec_with_meshes_is_stored_and_resumed(tentacle, tmp_path, monkeypatch):
    monkeypatch.chdir(tentacle.parent)
    arguments = WAVE | {"xml": mujoco.MjSpec.from_file(tentacle.name)}
    run = tp.train("sac", TRACK, env_args=arguments, steps=20, eval_every=0, out=tmp_path / "run")
    monkeypatch.chdir(run.out)
    assert tp.resume(run.out, steps=100).steps == 100
    assert len(tp.make_env(run.out).unwrapped.muscles) == 40


def test_the_defaults_follow_the_model_however_the_task_is_made(tentacle):
    def defaults(env, **arguments):
        return resolve("sac", env, {"core": "rnn", "workers": 1, "env_args": arguments})[0]

    small, large = defaults(TRACK), defaults(lambda: gym.make(TRACK, xml=tentacle, **WAVE))
    assert large.balance_obs and not small.balance_obs and large.core_size > small.core_size
    assert large.target_entropy < small.target_entropy and not large.core_skip
    assert not large.critic_memory and defaults(TRACK, xml=str(tentacle), delay=2, **WAVE).critic_memory


def test_an_id_with_no_version_still_means_version_0():
    assert resolve("sac", "tropism/Track", {})[1].action_space == gym.make("tropism/Track-v0").action_space


def test_training_says_in_millimetres_that_the_task_was_not_learnt(tmp_path, capsys):
    with pytest.warns(UserWarning, match="holding still misses by 1[0-9.]+ mm. The task was not learnt"):
        tp.train("sac", TRACK, steps=50, eval_episodes=2, out=tmp_path / "run", progress=True)
    assert "mm (still 1" in capsys.readouterr().out
    for command in (
        ["resume", str(tmp_path / "run"), "--steps", "100"],
        ["eval", str(tmp_path / "run"), "--episodes", "2"],
    ):
        main(command)
        assert "mm. The task was not learnt." in capsys.readouterr().out


def test_a_given_pose_anchors_the_path_and_is_checked():
    path = {"kinematics": np.array([[0.0, 0.0], [0.05, 0.0]]), "rate": 5, "start_noise": 0}
    assert gym.make(TRACK, **path, anchor="start", pose=[0.3, 1.9]).reset()[1]["error"] < 1e-9
    with pytest.warns(UserWarning, match="starts the markers 25 mm from their targets"):
        gym.make(TRACK, **path, anchor="centre", pose=[0.3, 1.9])
    with pytest.raises(UsageError, match=r"past its limit. Angles are in radians"):
        gym.make(TRACK, pose=[20, 90])


def test_a_policy_remembers_where_it_was_fitted_to_rates(tmp_path):
    np.savez(tmp_path / "rates.npz", m1=np.random.default_rng(0).random((7, 100, 2)), conditions=np.arange(6, 13) / 10)
    brief = {"core": "rnn", "steps": 50, "eval_every": 0}
    tp.train("sac", TRACK, fit_rates=str(tmp_path / "rates.npz"), fit_penalty=0.1, out=tmp_path / "a", **brief)
    tp.train("sac", TRACK, init_from=str(tmp_path / "a"), out=tmp_path / "b", **brief)
    recording = tp.analysis.record(tp.resume(tmp_path / "b", steps=100).policy, gym.make(TRACK), max_steps=2)
    recording.save(tmp_path / "saved.npz")
    assert tp.analysis.Recording.load(tmp_path / "saved.npz").fitted == ("0.6", "0.7", "0.9", "1", "1.2")
