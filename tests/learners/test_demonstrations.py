from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import tropism as tp
from tests.conformance import tiny
from tests.conformance.tasks import Aim
from tests.probes import Noise, Probe
from tests.sign import Sign
from tropism.cli.main import main
from tropism.envs.task import Task
from tropism.experience.demonstrations import as_rollouts
from tropism.settings import Settings
from tropism.spaces import MASK

BC = {"steps": 8192, "minibatch_size": 64, "hidden": (16,), "eval_every": 0}


def demonstrate(env, choose, episodes=10):
    """`choose` is given an episode's observations so far."""
    found = []
    for seed in range(episodes):
        episode, over = (
            {"observations": [env.reset(seed=seed)[0]], "actions": [], "rewards": [], "terminations": []},
            False,
        )
        while not over:
            action = choose(episode["observations"])
            obs, reward, terminated, truncated, _ = env.step(action)
            for name, value in zip(episode, (obs, action, reward, terminated)):
                episode[name].append(value)
            over = terminated or truncated
        found.append(episode)
    return found


def signs():
    return demonstrate(Sign(), lambda seen: int(seen[-1][0] > 0))


def test_a_clone_plays_as_its_teacher_and_another_learner_goes_on_from_it(tmp_path):
    run = tp.train("bc", Sign, demonstrations=signs(), out=tmp_path, **BC)
    assert (run.steps, tp.evaluate(run.policy, Sign, 10).mean_return) == (8192, 8)
    assert run.history[-1]["held_out_loss"] < 0.5  # as it was half way
    assert tp.train("ppo", Sign, init_from=tmp_path, steps=1024).eval_return == 8


def test_the_held_out_loss_shows_what_was_only_memorised():
    rng, env = np.random.default_rng(0), partial(Noise, observation_space=Box(-1, 1, (20,)))
    episodes = demonstrate(env(), lambda _: rng.integers(2), episodes=20)
    history = tp.train(
        "bc", env, demonstrations=episodes, held_out=0.3, **BC | {"hidden": (256,), "steps": 16384}
    ).history
    halfway = next(row for row in history if row["steps"] == 8192)
    assert halfway["loss"] < 0.1 and history[-1]["held_out_loss"] == halfway["held_out_loss"] > 0.7


def test_a_clone_with_a_core_learns_to_remember():
    env = gym.make("tropism/DelayedCue-v0", delay=4)
    episodes = demonstrate(env, lambda seen: np.float32([seen[0][0] * (len(seen) == 5)]))
    run = tp.train("bc", "tropism/DelayedCue-v0", env_args={"delay": 4}, demonstrations=episodes, core="gru", **BC)
    assert tp.evaluate(run.policy, env, 20).mean_return == 1


@pytest.mark.parametrize(
    ("space", "action"),
    [
        (Box(np.float32([0, 10]), np.float32([1, 15])), [0.9, 11]),
        (Discrete(3, start=4), 6),
        (MultiDiscrete([[2, 3]], start=[[0, -2]]), [[1, -1]]),
        (MultiBinary(2), [1, 0]),
    ],
    ids=str,
)
def test_actions_are_cloned_in_their_own_units_from_nested_observations(space, action):
    seen = Dict(a=Box(-1, 1, (2,)), b=Tuple([Discrete(3, start=1), MultiBinary(2)]))
    env, action = partial(Noise, action_space=space, observation_space=seen), np.array(action, space.dtype)
    run = tp.train("bc", env, demonstrations=demonstrate(env(), lambda _: action), **BC)
    np.testing.assert_allclose(run.policy.act(env().reset(seed=0)[0])[0], action, atol=0.2)


def test_a_recordings_file_serves_from_the_command_line_and_the_run_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    teacher = tp.train("ppo", "CartPole-v1", steps=10_000, eval_every=0).policy
    tp.analysis.record(teacher, gym.make("CartPole-v1"), 4).save("shown.npz")
    assert (
        main(["train", "bc", "CartPole-v1", "--demonstrations", "shown.npz", "--steps", "20000", "--out", "run"]) == 0
    )
    monkeypatch.chdir(tmp_path / "..")
    assert (
        tp.resume(tmp_path / "run", steps=30_000).eval_return
        > 0.7 * tp.evaluate(teacher, "CartPole-v1", 20).mean_return
    )


@pytest.mark.filterwarnings("ignore::UserWarning")  # Minari's, about a dataset with no author
def test_a_minari_dataset_is_read_as_the_same_episodes(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    episodes = signs()
    buffers = [EpisodeBuffer(**episode, truncations=[False] * 8, infos={}) for episode in episodes]
    spaces = {"observation_space": Sign().observation_space, "action_space": Discrete(2)}
    dataset = minari.create_dataset_from_buffers("sign/expert-v0", buffers, **spaces)
    runs = [
        tp.train("bc", Sign, demonstrations=d, **BC | {"steps": 128}) for d in (episodes, dataset, "sign/expert-v0")
    ]
    assert [tiny.differences(*(tiny.weights(run.policy) for run in (runs[0], other))) for other in runs[1:]] == [[], []]
    with pytest.raises(tp.UsageError, match="neither a recording's file nor a Minari dataset"):
        tp.train("bc", Sign, demonstrations="sign/novice-v0")


class Combination(Probe):
    """Pays only for an action in a corner that random play does not find."""

    def pay(self, t, action):
        return float(np.all(action > 0.7))


@pytest.mark.parametrize("settings", [{}, {"fused": False, "steps": 350}], ids=str)
def test_sac_learns_from_demonstrations_what_it_does_not_find_alone(settings):
    env = partial(Combination, action_space=Box(-1, 1, (6,)))
    rng = np.random.default_rng(0)
    episodes = demonstrate(env(), lambda _: rng.uniform(0.8, 1, 6).astype(np.float32))
    settings = {"steps": 500, "warmup_steps": 100, "hidden": (32,), "minibatch_size": 64, "lr": 0.01} | settings
    assert tp.train("sac", env, demonstrations=episodes, **settings).eval_return == 1
    assert tp.train("sac", env, **settings).eval_return == 0


def test_demonstrations_are_half_of_a_minibatch_only_until_the_agent_is_as_good():
    for paid, expected in (9.0, 4), (1.0, 0):
        shown = [episode | {"rewards": [paid]} for episode in demonstrate(Probe(), lambda _: 0, episodes=2)]
        assert tiny.train("dqn", Probe, demonstrations=shown)._agent.learner.loop._shares()[1] == expected


@pytest.mark.parametrize(("algo", "core"), [("bc", "none"), ("bc", "lstm"), ("sac", "none"), ("sac", "gru")])
def test_resume_is_exact_and_needs_the_same_demonstrations(algo, core, tmp_path):
    env = partial(Noise, action_space=Box(-1, 1, (1,)))
    shown, others = (demonstrate(env(), lambda _, a=a: np.float32([a])) for a in (0.5, 0.4))
    settings = (tiny.SETTINGS["sac"] | {"n_step": 3} if algo == "sac" else BC | {"steps": 4096}) | {
        "core": core,
        "core_size": 4,
    }
    tp.train(algo, env, demonstrations=shown, out=tmp_path / "whole", **settings)
    with tp.Run(algo, env, demonstrations=shown, out=tmp_path / "halves", **settings) as run:
        while run.steps < run.settings.steps / 2 - 100 * (algo == "bc"):
            next(run)
    for given, message in [({}, "demonstrations="), ({"demonstrations": others}, "not the demonstrations")]:
        with pytest.raises(tp.UsageError, match=message):
            tp.resume(tmp_path / "halves", env=env, **given)
    tp.resume(tmp_path / "halves", env=env, demonstrations=shown)
    assert tiny.differences(tiny.learned(tmp_path / "whole"), tiny.learned(tmp_path / "halves")) == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"actions": None}, "`actions` is missing"),
        ({"actions": [0] * 7 + [2]}, "`actions` has 2 at step 7, which is outside"),
        ({"actions": [0.5] * 8}, "`actions` has 0.5 at step 0"),
        ({"observations": np.zeros((9, 3))}, r"`observations` has entries of shape \(3,\)"),
        ({"observations": np.zeros((5, 2))}, "`observations` has 5 entries for 8 actions"),
        ({"observations": np.full((9, 2), np.nan)}, "`observations` has nan at step 0"),
        ({"observations": np.full((9, 2), 1e60)}, r"`observations` has 1e\+60 at step 0, which is too large"),
        ({"observations": [[0, 0]] * 4 + [[0]] * 5}, r"`observations` does not have the shape \(2,\) at step 4"),
        ({"rewards": [1]}, "`rewards` has 1 entries"),
        ({"terminations": [False, True] * 4}, "`terminations` or `truncations` ends it at step 1"),
    ],
)
def test_data_that_do_not_fit_are_refused_with_the_episode_and_the_field(change, message):
    episodes = signs()
    episodes[3] |= change
    with pytest.raises(tp.UsageError, match=f"episode 3 of the demonstrations, {message}"):
        tp.train("bc", Sign, demonstrations=episodes)


@pytest.mark.parametrize(
    ("algo", "given", "message"),
    [
        ("bc", None, "bc learns from"),
        ("bc", [], "no steps"),
        ("bc", {"actions": []}, "a list of episodes"),
        ("ppo", [], "no use"),
    ],
)
def test_a_wrong_call_is_refused(algo, given, message):
    with pytest.raises(tp.UsageError, match=message):
        tp.train(algo, Sign, demonstrations=given)


def test_masks_and_endings_are_never_passed_over():
    policy, episode = tp.train("bc", Sign, demonstrations=signs(), **BC | {"steps": 1}).policy, signs()[0]
    infos = [{MASK: [taken == 0 or step % 2 == 0, True]} for step, taken in enumerate([*episode["actions"], 1])]

    def read(**fields):
        return as_rollouts([episode | fields], policy, Task(Sign, Settings()), with_rewards=True)[0]

    assert read(infos=infos).inputs.obs[MASK][:, 0].tolist() == [info[MASK] for info in infos]
    with pytest.raises(tp.UsageError, match="its action mask rules out"):
        read(infos={MASK: np.eye(2)[1 - np.array(episode["actions"])]})
    with pytest.raises(tp.UsageError, match="needs reset's"):
        read(infos=infos[1:])
    with pytest.raises(tp.UsageError, match="`action_masks` is not read"):
        read(infos={"action_masks": np.ones((9, 2))})
    with pytest.raises(tp.UsageError, match=r"`dones` is not read\. Give it as `terminations`"):
        read(terminations=None, dones=[0] * 7 + [1])


@pytest.mark.parametrize(("noise", "deviation"), [(0.0, 0.1), (0.3, 0.316)])
def test_a_clones_deviation_is_its_error_even_after_a_short_run(noise, deviation):
    env, rng = partial(Probe, 50, Box(-1, 1, (1,))), np.random.default_rng(0)
    shown = demonstrate(env(), lambda _: rng.normal(0, noise, 1).clip(-1, 1).astype(np.float32))
    policy = tp.train("bc", env, demonstrations=shown, **BC | {"minibatch_size": 512}).policy
    assert policy.distribution(np.zeros(2, np.float32))[1] == pytest.approx(deviation, rel=0.15)


def test_a_clone_reports_no_success_rate_for_episodes_that_it_never_played():
    class Won(Probe):
        def info(self):
            return {"is_success": True}

    run = tp.train("bc", Won, demonstrations=demonstrate(Won(), lambda _: 0), **BC | {"eval_every": 2048})
    assert run.history[-1]["eval_is_success"] == 1 and "is_success" not in run.history[-1]


def test_the_final_clone_has_learnt_from_every_episode():
    env = partial(Probe, 1, Discrete(4), Box(0, 1, (4,)))
    shown = [{"observations": [row] * 5, "actions": [number] * 5} for number, row in enumerate(np.eye(4))]
    policy = tp.train("bc", env, demonstrations=shown, **BC).policy
    assert policy.act_batch(np.eye(4))[0].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("algo", "wrapper"),
    [
        ("bc", lambda env: gym.wrappers.TransformObservation(env, lambda obs: 5 * obs, env.observation_space)),
        ("bc", lambda env: gym.wrappers.TransformObservation(env, lambda obs: obs + 1, env.observation_space)),
        ("dqn", lambda env: gym.wrappers.TransformReward(env, lambda reward: 10 * reward)),
    ],
)
def test_logs_of_the_bare_environment_are_refused_where_wrappers_change_it(algo, wrapper):
    options = {"wrappers": [wrapper], "steps": 10}
    bare, wrapped = (
        demonstrate(make(gym.make("CartPole-v1")), lambda seen: len(seen) % 2) for make in (lambda x: x, wrapper)
    )
    with pytest.raises(tp.UsageError, match="those of the bare environment"):
        tp.Run(algo, "CartPole-v1", demonstrations=bare, **options)
    tp.Run(algo, "CartPole-v1", demonstrations=wrapped, **options).close()


def test_a_clone_refuses_logs_whose_rewards_show_that_their_actions_were_not_rescaled():
    env, wrapper = partial(Aim, 0.0, 1.0), partial(gym.wrappers.RescaleAction, min_action=-1, max_action=1)
    bare = demonstrate(env(), lambda seen: 0.5 * seen[-1])
    with pytest.raises(tp.UsageError, match="those of the bare environment"):
        tp.Run("bc", env, demonstrations=bare, wrappers=[wrapper])
    tp.Run("bc", env, demonstrations=demonstrate(wrapper(env()), lambda seen: seen[-1] - 1), wrappers=[wrapper]).close()


def test_wrapped_logs_that_start_in_mid_episode_are_not_taken_for_bare_ones():
    wrapper = partial(gym.wrappers.RescaleObservation, min_obs=np.float32([-1, -1]), max_obs=np.float32([1, 1]))
    whole = demonstrate(wrapper(gym.make("MountainCar-v0")), lambda seen: 2 * int(seen[-1][1] > 0))
    late = [{name: column[70:] for name, column in episode.items()} for episode in whole]
    assert tp.train("bc", "MountainCar-v0", demonstrations=late, wrappers=[wrapper], **BC | {"steps": 64}).finished


def test_the_paid_last_step_is_kept_or_asked_about():
    fields = {"observations": np.zeros((3, 2)), "actions": [0, 0, 1], "rewards": [[0.0], [0.0], [5.0]]}
    recording = tp.analysis.record(tiny.train("ppo", partial(Probe, 3)).policy, Probe(3), 1)
    for shown in [SimpleNamespace(**fields, terminated=True)], [fields | {"terminated": True}], recording:
        with tiny.start("dqn", partial(Probe, 3), demonstrations=shown) as run:
            assert run._agent.learner.loop._demo_steps == 3
    with pytest.raises(tp.UsageError, match="paid 5, unlike any other"):
        tiny.start("dqn", Probe, demonstrations=[fields])


def test_imitations_file_is_read(tmp_path):
    joined = {name: np.concatenate([episode[name] for episode in signs()]) for name in ("observations", "actions")}
    path, ends = tmp_path / "rollouts.npz", np.arange(8, 80, 8)
    np.savez(
        path, obs=joined["observations"], acts=joined["actions"], indices=ends, terminal=[True] * 10, infos=[{}] * 80
    )
    from_file, from_list = (
        tp.train("bc", Sign, demonstrations=given, **BC | {"steps": 500}) for given in (path, signs())
    )
    assert tiny.differences(tiny.weights(from_file.policy), tiny.weights(from_list.policy)) == []
    np.savez(path, states=np.zeros(3))
    with pytest.raises(tp.UsageError, match="holds the arrays states"):
        tp.Run("bc", Sign, demonstrations=path)


def test_sac_starts_from_a_clones_own_actions_and_ppo_from_sacs(tmp_path):
    env, obs = partial(Sign, continuous=True), np.float32([[-0.9, 0.3], [0.9, 0.3]])
    shown = demonstrate(env(), lambda seen: np.float32([1 if seen[-1][0] > 0 else -0.6]))
    clone = tp.train("bc", env, demonstrations=shown, out=tmp_path / "bc", **BC).policy
    options = {"eval_every": 0, "steps": 1}
    with pytest.warns(UserWarning, match="learned nothing"):
        sac = tp.train("sac", env, init_from=tmp_path / "bc", out=tmp_path / "sac", **options).policy
    with tp.Run("ppo", env, init_from=tmp_path / "sac", **options) as run:
        for policy in sac, run.policy:
            np.testing.assert_allclose(policy.act_batch(obs)[0], clone.act_batch(obs)[0], atol=0.04)
