"""An imported model acts as `predict` does, or is refused by name."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from torch import nn

import tropism as tp
from tests.importing.models import (
    STEERING,
    VECTOR,
    assert_acts_alike,
    make_model,
    noise,
    normalized,
    sb3,
    stacked,
    vec_env,
)

SMALL = Box(-2, 2, (3,))
HWC, CHW = Box(0, 255, (36, 44, 3), np.uint8), Box(0, 255, (2, 44, 36), np.uint8)
MIXED = Dict([("z", SMALL), ("eye", HWC), ("kind", Discrete(3)), ("bits", MultiBinary(2)), ("a", Box(-1, 1, (2, 2)))])
TWO = Dict([("z", VECTOR), ("a", Box(-30, 30, (2,), np.float64))])
NARROW = {"net_arch": [8]}
SDE = {"options": {"use_sde": True}}

CASES = {
    **{
        f"{algo} {name}": (algo, noise(space, Discrete(5) if algo == "DQN" else STEERING), NARROW | options)
        for algo in ("PPO", "A2C", "SAC", "TD3", "DQN")
        for name, space, options in [
            ("mlp", SMALL, {}),
            ("cnn", HWC, {"policy": "CnnPolicy"}),
            ("multi-input", MIXED, {}),
            ("normalised", VECTOR, {"wrappers": [normalized(), stacked(3)]}),
        ]
    },
    "default layers": ("PPO", noise(SMALL), {}),
    "no layers": ("SAC", noise(TWO), {"net_arch": [], "wrappers": [normalized()]}),
    "pi and vf": ("A2C", noise(SMALL), {"net_arch": {"pi": [4] * 6, "vf": [7]}}),
    "pi and qf": ("DDPG", noise(SMALL), {"net_arch": {"pi": [5, 6], "qf": [7]}}),
    **{
        kind.__name__: ("PPO", noise(SMALL), {"activation_fn": kind})
        for kind in (nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU)
    },
    "discrete": ("PPO", noise(Discrete(7), Discrete(4)), {}),
    "multi-discrete": ("PPO", noise(MultiDiscrete([3, 4]), MultiDiscrete([2, 5])), {}),
    "multi-binary": ("A2C", noise(MultiBinary(5), MultiBinary(4)), {}),
    "wide bounds": ("PPO", noise(SMALL, Box(np.float32([0, -1e4, 20]), np.float32([1e6, 1e4, 50]))), {}),
    "table of actions": ("SAC", noise(SMALL, Box(-1, 4, (2, 2))), NARROW),
    "channels first": ("PPO", noise(CHW), {"policy": "CnnPolicy", "wrappers": [stacked(2)]}),
    "stacked channels last": ("DQN", noise(HWC, Discrete(9)), {"policy": "CnnPolicy", "wrappers": [stacked(4)]}),
    "transposed, then stacked": (
        "PPO",
        noise(HWC),
        {"policy": "CnnPolicy", "wrappers": [vec_env.VecTransposeImage, stacked(2)]},
    ),
    "own features": (
        "PPO",
        noise(HWC),
        {"policy": "CnnPolicy", "share_features_extractor": False, "features_extractor_kwargs": {"features_dim": 9}},
    ),
    "shared features": ("SAC", noise(CHW), {"policy": "CnnPolicy", "share_features_extractor": True} | NARROW),
    "float image": ("PPO", noise(Box(-1, 2, (1, 36, 36))), {"policy": "CnnPolicy", "normalize_images": False}),
    "flattened image": ("PPO", noise(Box(0, 255, (6, 5, 2), np.uint8)), {"wrappers": [stacked(2)]}),
    "flattened table": ("PPO", noise(Box(0, 1, (16, 16))), {}),
    "normalised pixels": ("PPO", noise(Dict(eye=HWC, z=VECTOR)), {"wrappers": [normalized()]}),
    "image and statistics": (
        "PPO",
        noise(Dict(eye=HWC, z=VECTOR)),
        {"wrappers": [normalized(norm_obs_keys=["z"]), stacked(2)]},
    ),
    "clip and epsilon": ("PPO", noise(), {"wrappers": [normalized(clip_obs=0.7, epsilon=50.0)]}),
    "no clip": ("PPO", noise(), {"wrappers": [normalized(clip_obs=np.inf)]}),
    "rewards only": ("PPO", noise(SMALL), {"wrappers": [normalized(norm_obs=False)]}),
    "some keys": ("PPO", noise(TWO), {"wrappers": [normalized(norm_obs_keys=["z"], clip_obs=1.0)]}),
    "some keys, stacked": ("PPO", noise(TWO), {"wrappers": [normalized(norm_obs_keys=["z"]), stacked(2)]}),
    "stacked, then normalised": ("TD3", noise(), {"wrappers": [stacked(3), normalized()]} | NARROW),
    "gSDE": ("PPO", noise(SMALL), SDE),
    "gSDE, squashed": ("PPO", noise(SMALL), SDE | {"squash_output": True, "full_std": False, "use_expln": True}),
    "gSDE, clipped means": ("SAC", noise(SMALL), SDE | NARROW | {"clip_mean": 0.3}),
    "TRPO": ("TRPO", noise(SMALL), {}),
    "TQC": ("TQC", noise(SMALL), NARROW),
    "QR-DQN": ("QRDQN", noise(SMALL, Discrete(5)), {"n_quantiles": 7}),
    "ARS": ("ARS", noise(SMALL), {}),
    "linear ARS": ("ARS", noise(SMALL), {"policy": "LinearPolicy"}),
}


@pytest.mark.filterwarnings("ignore:.*gSDE")
@pytest.mark.parametrize("case", CASES)
def test_it_acts_as_predict_does(case, tmp_path):
    algo, env, options = CASES[case]
    model, statistics = make_model(tmp_path, algo, env, **options)
    tp.import_sb3(tmp_path / "model.zip", env, vec_normalize=statistics, out=tmp_path / "moved")
    assert_acts_alike(model, tp.load(tmp_path / "moved"), tp.make_env(tmp_path / "moved", env=env))


@pytest.mark.parametrize("algo", ["PPO", "SAC"])
def test_its_noise_is_the_models(algo, tmp_path):
    model, _ = make_model(tmp_path, algo, noise(SMALL), **NARROW)
    policy, obs = tp.import_sb3(tmp_path / "model", noise(SMALL)), np.float32([0.3, -1, 0.5])
    with torch.no_grad():
        if algo == "PPO":
            wanted = model.policy.log_std.exp().numpy()
        else:
            mean, log_std, _ = model.actor.get_action_dist_params(torch.tensor(obs[None]))
            low, high = (model.policy.unscale_action((mean + side * log_std.exp()).tanh().numpy()) for side in (-1, 1))
            wanted = (high - low)[0] / 2
    np.testing.assert_allclose(policy.distribution(obs)[1], wanted, atol=1e-5)


def test_masks_are_kept_and_needed(tmp_path):
    model, _ = make_model(tmp_path, "MaskablePPO", taxi := next(name for name in gym.registry if "Taxi" in name))
    policy, env = tp.import_sb3(tmp_path / "model.zip", taxi), gym.make(taxi)
    for obs, info in (env.reset(seed=seed) for seed in range(20)):
        wanted = model.predict(obs, action_masks=info["action_mask"], deterministic=True)[0]
        assert policy.act(obs, mask=info["action_mask"])[0] == wanted
    with pytest.raises(tp.UsageError, match="action masks"):
        tp.import_sb3(tmp_path / "model.zip", noise(Discrete(500), Discrete(6)))


def test_an_atari_model_sees_its_own_frames(tmp_path):
    pytest.importorskip("ale_py")
    game, wrappers = "BreakoutNoFrameskip-v4", sb3.common.atari_wrappers

    def wrapped(noop_max=30):
        return wrappers.AtariWrapper(gym.make(f"ale_py:{game}"), noop_max=noop_max, screen_size=40)

    make_model(tmp_path, "PPO", wrapped, [stacked(4)], "CnnPolicy")
    tp.import_sb3(tmp_path / "model.zip", game, out=tmp_path / "moved")
    env = tp.make_env(tmp_path / "moved")
    first, info = env.reset(seed=0)
    assert first[..., -1].any() and not first[..., :-1].any()

    theirs = vec_env.VecFrameStack(vec_env.DummyVecEnv([partial(wrapped, noop_max=0)]), 4)
    theirs.reset()
    theirs.envs[0].unwrapped.restore_state(env.unwrapped.clone_state())
    for action in [2, 3, 3, 0, 2]:
        wanted, (obs, *_) = theirs.step([action])[0][0], env.step(action)
    np.testing.assert_array_equal(obs, wanted)

    for _ in range(300):  # with no FIRE the ball would never come, and no life would be lost
        *_, terminated, _, info = env.step(0)
        if terminated:
            break
    assert info["lives"] == 0
    with pytest.raises(tp.UsageError, match="does not say which of them"):
        tp.import_sb3(tmp_path / "model.zip", "ALE/Breakout-v5")


class Halving(sb3.common.torch_layers.FlattenExtractor):
    def forward(self, observations):
        return observations / 2


class OwnPolicy(sb3.common.policies.ActorCriticPolicy):
    pass


REFUSED = {
    "Halving": ("PPO", noise(), {"features_extractor_class": Halving}),
    "OwnPolicy": ("PPO", noise(), {"policy": OwnPolicy}),
    "Mish": ("PPO", noise(), {"activation_fn": nn.Mish}),
    "activation_fn is a function": ("PPO", noise(), {"activation_fn": lambda: nn.LeakyReLU(0.2)}),
    "RecurrentActorCriticPolicy": ("RecurrentPPO", noise(), {"policy": "MlpLstmPolicy", "lstm_hidden_size": 4}),
    "CrossQPolicy": ("CrossQ", noise(), NARROW),
    "clip_mean": ("SAC", noise(), SDE | NARROW | {"activation_fn": nn.Tanh}),
    "1,500 values": ("PPO", noise(Discrete(1500)), NARROW),
    "start at 0": ("PPO", noise(VECTOR, Discrete(3, start=-1)), {}),
    "whole numbers": ("PPO", noise(VECTOR, Box(0, 9, (1,), np.int64)), {}),
    "each pixel": ("PPO", noise(CHW), {"policy": "CnnPolicy", "normalize_images": False, "wrappers": [normalized()]}),
    "images and tables": ("PPO", noise(Dict(eye=HWC, map=Box(0, 1, (16, 16)))), {}),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_exact_is_refused_by_name(cause, tmp_path):
    algo, env, options = REFUSED[cause]
    _, statistics = make_model(tmp_path, algo, env, **options)
    with pytest.raises(tp.UsageError, match=cause):
        tp.import_sb3(tmp_path / "model.zip", env, vec_normalize=statistics, out=tmp_path / "moved")
    assert not (tmp_path / "moved").exists()


def test_another_task_is_refused_even_where_it_could_be_a_stack(tmp_path):
    make_model(tmp_path, "PPO", "Acrobot-v1")
    with pytest.raises(tp.UsageError, match="no frame stack"):
        tp.import_sb3(tmp_path / "model.zip", "MountainCar-v0")
    make_model(tmp_path, "PPO", noise())
    with pytest.warns(UserWarning, match="other bounds"):
        tp.import_sb3(tmp_path / "model.zip", noise(SMALL))
    with pytest.raises(tp.UsageError, match="acts in"):
        tp.import_sb3(tmp_path / "model.zip", noise(VECTOR, Box(-1, 1, (2,))))


@pytest.mark.parametrize(
    ("algo", "space", "wrappers"),
    [
        ("A2C", SMALL, [normalized()]),
        ("SAC", Box(-np.inf, np.inf, (3,), np.float64), [normalized()]),
        ("TD3", Box(5, 6, (3,)), [normalized()]),
        ("SAC", Box(5, 6, (3,)), [stacked(2), normalized()]),
    ],
)
def test_missing_statistics_are_noticed(algo, space, wrappers, tmp_path):
    make_model(tmp_path, algo, noise(space), wrappers, learn=10, **NARROW)
    with pytest.raises(tp.UsageError, match="behind VecNormalize"):
        tp.import_sb3(tmp_path / "model.zip", noise(space))
    assert not tp.import_sb3(tmp_path / "model.zip", noise(space), vec_normalize=False).settings.normalize_obs
    model, _ = make_model(tmp_path, algo, noise(space), wrappers[:-1], learn=10, **NARROW)
    tp.import_sb3(tmp_path / "model.zip", noise(space), out=tmp_path / "moved")
    assert_acts_alike(model, tp.load(tmp_path / "moved"), tp.make_env(tmp_path / "moved", env=noise(space)))


def test_an_on_policy_file_shows_whether_it_had_statistics(tmp_path):
    env, brief = noise(Box(-np.inf, np.inf, (3,))), {"learn": 10, "options": {"n_delta": 2}}
    _, statistics = make_model(tmp_path, "ARS", env, [normalized()], **brief)
    with pytest.raises(tp.UsageError, match="behind VecNormalize"):
        tp.import_sb3(tmp_path / "model.zip", env)
    make_model(tmp_path, "ARS", env, **brief)
    with pytest.raises(tp.UsageError, match="without VecNormalize"):
        tp.import_sb3(tmp_path / "model.zip", env, vec_normalize=statistics)


def test_a_model_that_was_loaded_and_saved_again_is_read(tmp_path):
    make_model(tmp_path, "SAC", env := noise(SMALL), learn=3, **NARROW)
    (model := sb3.SAC.load(tmp_path / "model.zip", env())).save(tmp_path / "model.zip")
    assert_acts_alike(model, tp.import_sb3(tmp_path / "model.zip", env), env())


def test_gymnasiums_stack_is_not_taken_for_one_that_starts_with_zeros(tmp_path):
    def env():
        return gym.wrappers.FlattenObservation(gym.wrappers.FrameStackObservation(gym.make("Pendulum-v1"), 2))

    make_model(tmp_path, "PPO", env)
    with pytest.raises(tp.UsageError, match="Give the wrappers"):
        tp.import_sb3(tmp_path / "model.zip", "Pendulum-v1")


def test_a_score_below_that_of_training_is_pointed_out(tmp_path):
    model, _ = make_model(tmp_path, "SAC", "Pendulum-v1", learn=5, **NARROW)
    model.ep_info_buffer.extend({"r": -150.0 - n, "l": 200} for n in range(10))
    model.save(tmp_path / "model.zip")
    with pytest.warns(UserWarning, match=r"scored -154\.5 .* VecNormalize"):
        tp.import_sb3(tmp_path / "model.zip", "Pendulum-v1")


def test_another_models_statistics_are_refused(tmp_path):
    _, statistics = make_model(tmp_path, "PPO", noise(Box(-1, 1, (2,))), [normalized()])
    make_model(tmp_path, "PPO", noise(Box(-1, 1, (4,))))
    with pytest.raises(tp.UsageError, match="another model's"):
        tp.import_sb3(tmp_path / "model.zip", noise(Box(-1, 1, (4,)), STEERING), vec_normalize=statistics)
