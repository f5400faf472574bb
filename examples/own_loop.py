"""The loop is yours: log what you like and stop when you like. Then play the policy one step at a time."""

import gymnasium as gym

import tropism as tp

with tp.Run("ppo", "CartPole-v1", steps=100_000) as run:
    for report in run:
        print(f"{report.steps:>7,} steps  return {report.metrics['return']:5.1f}")
        if report.metrics["return"] > 400:
            break

env = gym.make("CartPole-v1")
obs, _ = env.reset(seed=0)
state, score, over = None, 0.0, False  # the state is None at an episode's start
while not over:
    action, state = run.policy.act(obs, state)
    obs, reward, terminated, truncated, _ = env.step(action)
    score, over = score + reward, terminated or truncated
print(f"One episode: {score:.0f}.")
