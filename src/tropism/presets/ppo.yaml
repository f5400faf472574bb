# Sequences are replayed whole, so many short ones make for varied minibatches.
- when: {algo: ppo, recurrent: true}
  set: {num_envs: 16, rollout_steps: 64, minibatch_size: 256}

# The defaults learn these three too. The presets do it in fewer seconds.
- when: {algo: ppo, env: [CartPole-v0, CartPole-v1]}
  set: {steps: 100_000, lr: 2e-3}

- when: {algo: ppo, env: Acrobot-v1}
  set: {steps: 200_000, lr: 2e-3, rollout_steps: 64, minibatch_size: 256}

- when: {algo: ppo, env: Pendulum-v1}
  set: {num_envs: 16, gamma: 0.96, lr: 2e-3, minibatch_size: 256, epochs: 10, entropy_weight: 0.01, activation: relu}

- when: {algo: ppo, env: tropism/CartPoleNoVel-v0}
  set: {core_size: 32, hidden: [32, 64], activation: relu}

- when: {algo: ppo, env: tropism/PendulumNoVel-v0}
  set:
    steps: 256_000
    hidden: [32, 64, 64]
    activation: relu
    layer_norm: true
    core_size: 32
    num_envs: 32
    rollout_steps: 100
    minibatch_size: 400
    epochs: 10
    gae_lambda: 0.85
    target_kl: 0.03
    lr: 2e-3
    gamma: 0.95

- when: {algo: ppo, env: ["Ant-v?", "HalfCheetah-v?", "Hopper-v?", "Walker2d-v?"]}
  set: {steps: 1_000_000, num_envs: 16, epochs: 10, lr: 5e-4, initial_std: 0.5, recompute_advantages: true}
- when: {algo: ppo, env: "HalfCheetah-v?"}
  set: {gamma: 0.98, gae_lambda: 0.92}
- when: {algo: ppo, env: "Hopper-v?"}
  set: {entropy_weight: 0.003, initial_std: 0.6}

- when: {algo: ppo, env: LunarLander-v3}
  set: {steps: 1_000_000, num_envs: 16, gamma: 0.999, gae_lambda: 0.98, entropy_weight: 0.01}
