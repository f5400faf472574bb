"""Small Stable-Baselines3 models with shaken weights, and an environment of any spaces for them."""

from copy import deepcopy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict

sb3 = pytest.importorskip("stable_baselines3")
contrib = pytest.importorskip("sb3_contrib")
vec_env = sb3.common.vec_env

VECTOR = Box(-50, 80, (3,))
STEERING = Box(np.float32([-2, 0.5]), np.float32([3, 1.5]))


class Noise(gym.Env):
    """Observations that depend on the seed alone."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = deepcopy(observation_space), deepcopy(action_space)
        self._drawn = deepcopy(observation_space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self._drawn.seed(seed)
        self._steps = 0
        return self._drawn.sample(), {}

    def step(self, action):
        self._steps += 1
        return self._drawn.sample(), 0.0, self._steps == 6, False, {}


def noise(observation_space=VECTOR, action_space=STEERING):
    return partial(Noise, observation_space, action_space)


def normalized(**options):
    return partial(vec_env.VecNormalize, **options)


def stacked(depth):
    return partial(vec_env.VecFrameStack, n_stack=depth)


def make_model(folder, algo, env, wrappers=(), policy=None, learn=0, options=None, **policy_kwargs):
    """The model, which is saved as model.zip, and what to give as `vec_normalize`."""
    envs = vec_env.DummyVecEnv([partial(gym.make, env) if isinstance(env, str) else env])
    policy = policy or ("MultiInputPolicy" if isinstance(envs.observation_space, Dict) else "MlpPolicy")
    for wrapper in wrappers:
        envs = wrapper(envs)
    kind, options = getattr(sb3, algo, None) or getattr(contrib, algo), dict(options or {})
    if issubclass(kind, sb3.common.off_policy_algorithm.OffPolicyAlgorithm):
        options["buffer_size"] = 50
    model = kind(policy, envs, policy_kwargs=policy_kwargs, seed=0, device="cpu", **options)
    if learn:
        model.learn(learn)
    with torch.no_grad():
        for weights in model.policy.parameters():
            weights += torch.randn_like(weights) * (0.5 * weights[0].numel() ** -0.5 if weights.ndim > 1 else 0.1)
    model.save(folder / "model.zip")
    if (normalizer := model.get_vec_normalize_env()) is None:
        return model, None
    envs.reset()
    for _ in range(30):
        envs.step(np.array([envs.action_space.sample()]))
    normalizer.training = False
    normalizer.save(folder / "stats.pkl")
    return model, folder / "stats.pkl"


def assert_acts_alike(model, policy, env, episodes=3, steps=6):
    """Each plays behind its own wrappers, so that stacks and statistics are compared too."""
    envs = model.get_env()
    for seed in range(episodes):
        envs.seed(seed)
        theirs, (ours, _) = envs.reset(), env.reset(seed=seed)
        for _ in range(steps):
            wanted = model.predict(theirs, deterministic=True)[0]
            np.testing.assert_allclose(policy.act(ours)[0], wanted[0], rtol=0, atol=1e-5)
            theirs, ours = envs.step(wanted)[0], env.step(wanted[0])[0]
