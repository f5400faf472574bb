# LayerNorm and longer returns each speed up learning what to remember.
- when: {algo: sac, recurrent: true}
  set: {hidden: [64, 64, 64], layer_norm: true, n_step: 3, updates_per_step: 0.25, lr: 2e-3, tau: 0.02}

- when: {algo: sac, images: true}
  set: {replay_size: 100_000, minibatch_size: 64, updates_per_step: 0.25, lr: 3e-4}

- when: {algo: sac, env: Pendulum-v1}
  set: {steps: 10_000, hidden: [64, 64], gamma: 0.98, n_step: 3, lr: 2e-3, tau: 0.02}

- when: {algo: sac, env: tropism/PendulumNoVel-v0}
  set:
    steps: 25_000
    hidden: [32, 64, 64]
    layer_norm: true
    core_size: 32
    sequence_length: 16
    burn_in: 4
    n_step: 3
    updates_per_step: 0.25
    gamma: 0.97
    lr: 3e-3
    lr_schedule: linear
    tau: 0.02

- when: {algo: sac, env: "HalfCheetah-v?"}
  set: {steps: 300_000, critic_layer_norm: true, gamma: 0.98, tau: 0.02, updates_per_step: 0.5, warmup_steps: 2000}
