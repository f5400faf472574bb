"""Stable-Baselines3 and sb3-contrib."""

import math
from collections.abc import Iterator
from functools import partial

import gymnasium as gym
import sb3_contrib
import stable_baselines3 as sb3
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn

from benchmarks.speed.referee import Referee, make_env
from benchmarks.speed.workloads import PPO, RACES, SAC, Acting, Quadrotor


def ppo(work: PPO) -> Iterator[int]:
    model = sb3.PPO(
        "MlpPolicy",
        DummyVecEnv([partial(gym.make, work.env)] * work.num_envs),
        n_steps=work.rollout_steps,
        batch_size=work.minibatch_size,
        n_epochs=work.epochs,
        learning_rate=work.lr,
        max_grad_norm=work.max_grad_norm,
        policy_kwargs={"net_arch": list(work.hidden), "activation_fn": nn.Tanh},
        seed=0,
        device="cpu",
    )
    return _train(model, work.rollout_size, work.rollout_size)


def sac(work: SAC, device: str = "cpu") -> Iterator[int]:
    model = sb3.SAC(
        "MlpPolicy",
        DummyVecEnv([partial(gym.make, work.env)]),
        batch_size=work.minibatch_size,
        learning_rate=work.lr,
        learning_starts=work.warmup_steps,
        buffer_size=work.replay_size,
        train_freq=work.rollout_steps,
        gradient_steps=work.rollout_steps,
        policy_kwargs={"net_arch": list(work.hidden)},
        seed=0,
        device=device,
    )
    return _train(model, work.warmup_steps + work.rollout_steps, work.rollout_steps)


def quadrotor(work: Quadrotor) -> Iterator[int]:
    """With the settings that Tropism's run resolves to."""
    from benchmarks.speed.libraries.tropism import quadrotor_run  # not above, to keep Tropism out of other start-ups
    from examples.quadrotor import Quadrotor

    with quadrotor_run() as run:
        ours = run.settings
    envs = DummyVecEnv([lambda: gym.wrappers.TimeLimit(Quadrotor(), ours.max_episode_steps)] * ours.num_envs)
    if ours.normalize_obs or ours.normalize_reward:
        envs = VecNormalize(envs, norm_obs=ours.normalize_obs, norm_reward=ours.normalize_reward, gamma=ours.gamma)
    network = {
        "net_arch": {"pi": list(ours.hidden), "vf": list(ours.critic_hidden or ours.hidden)},
        "activation_fn": {"tanh": nn.Tanh, "relu": nn.ReLU, "leaky_relu": nn.LeakyReLU}[ours.activation],
        "log_std_init": math.log(ours.initial_std),
    }
    model = sb3.PPO(
        "MlpPolicy",
        envs,
        n_steps=ours.rollout_steps,
        batch_size=ours.minibatch_size,
        n_epochs=ours.epochs,
        learning_rate=ours.lr,
        gamma=ours.gamma,
        gae_lambda=ours.gae_lambda,
        ent_coef=ours.entropy_weight,
        policy_kwargs=network,
        seed=0,
        device="cpu",
    )
    rollout_size = ours.num_envs * ours.rollout_steps
    return _train(model, rollout_size, rollout_size)


def acting(work: Acting) -> Iterator[int]:
    model = sb3.PPO("MlpPolicy", work.env, seed=0, device="cpu")
    obs = work.observation()
    while True:
        for _ in range(work.calls):
            model.predict(obs, deterministic=True)
        yield work.calls


def _train(model, first: int, later: int) -> Iterator[int]:
    model.set_logger(Logger(None, []))
    model.learn(first)
    yield first
    while True:
        model.learn(later, reset_num_timesteps=False)
        yield later


# The settings of RL Baselines3 Zoo 2.9.2 (hyperparams/ppo.yml, sac.yml and ppo_lstm.yml), less those left at default.
_PENDULUM = {"n_envs": 4, "n_timesteps": 100_000, "n_steps": 1024, "gamma": 0.9, "learning_rate": 1e-3}
_PENDULUM |= {"use_sde": True, "sde_sample_freq": 4}
ZOO = {
    "ppo-cartpole": {
        "n_envs": 8,
        "n_timesteps": 100_000,
        "n_steps": 32,
        "batch_size": 256,
        "gae_lambda": 0.8,
        "gamma": 0.98,
        "n_epochs": 20,
        "learning_rate": lambda remaining: 1e-3 * remaining,
        "clip_range": lambda remaining: 0.2 * remaining,
    },
    "ppo-acrobot": {
        "normalize": True,
        "n_envs": 16,
        "n_timesteps": 1_000_000,
        "n_steps": 256,
        "gae_lambda": 0.94,
        "n_epochs": 4,
    },
    "ppo-pendulum": _PENDULUM,
    "sac-pendulum": {"n_envs": 1, "n_timesteps": 20_000, "learning_rate": 1e-3},
    "lstm-pendulum": {
        **_PENDULUM,
        "normalize": True,
        "policy_kwargs": {"ortho_init": False, "activation_fn": nn.ReLU, "lstm_hidden_size": 64, "net_arch": [64]},
    },
}
STEP_CAPS = {"sac-pendulum": 8000, "lstm-pendulum": 61_440}  # about four CPU minutes at most; else the Zoo's horizon


def race(name: str, seed: int, referee: Referee) -> None:
    task, settings = RACES[name], dict(ZOO[name])
    horizon, normalize = settings.pop("n_timesteps"), settings.pop("normalize", False)
    envs = DummyVecEnv([partial(make_env, task)] * settings.pop("n_envs"))
    if normalize:
        envs = VecNormalize(envs, gamma=settings.get("gamma", 0.99))
    algorithm = sb3_contrib.RecurrentPPO if task.hide_velocity else {"ppo": sb3.PPO, "sac": sb3.SAC}[task.algo]
    model = algorithm("MlpLstmPolicy" if task.hide_velocity else "MlpPolicy", envs, seed=seed, device="cpu", **settings)
    model.set_logger(Logger(None, []))

    def act(obs, state):
        return model.predict(envs.normalize_obs(obs) if normalize else obs, state, deterministic=True)

    class Check(BaseCallback):
        over = False

        def _on_training_start(self) -> None:
            referee.start()

        def _on_rollout_start(self) -> None:  # the first hook after an update
            self.over = referee.check(model.num_timesteps, act, model.num_timesteps >= STEP_CAPS.get(name, horizon))

        def _on_step(self) -> bool:
            return not self.over

    model.learn(horizon, check := Check())
    if not check.over:
        referee.check(model.num_timesteps, act, last=True)
