# Longer returns speed up learning what to remember. A minibatch is a few sequences, too few for batch statistics.
- when: {algo: sac, recurrent: true}
  set:
    hidden: [64, 64, 64]
    critic_batch_norm: false
    pessimistic: true
    actor_every: 1
    minibatch_size: 256
    n_step: 3
    updates_per_step: 0.25
    lr: 2e-3
    tau: 0.02

- when: {algo: sac, images: true}
  set: {replay_size: 100_000, minibatch_size: 64, updates_per_step: 0.25, lr: 3e-4, pessimistic: true}

- when: {algo: sac, env: Pendulum-v1}
  set: {steps: 10_000, hidden: [64, 64], minibatch_size: 64, actor_every: 1, n_step: 3, lr: 4e-3, tau: 0.05}

- when: {algo: sac, env: tropism/PendulumNoVel-v0}
  set:
    steps: 25_000
    hidden: [32, 64, 64]
    core_size: 32
    sequence_length: 16
    burn_in: 4
    n_step: 3
    updates_per_step: 0.25
    gamma: 0.97
    lr: 3e-3
    tau: 0.02
