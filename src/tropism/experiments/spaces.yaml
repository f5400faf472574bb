# What `tropism tune` searches unless --space is given. Each learner's part is in the form that --space takes.
ppo:
  lr: {low: 3e-5, high: 5e-3, log: true}
  gamma: [0.9, 0.95, 0.98, 0.99, 0.995, 0.999]
  gae_lambda: {low: 0.8, high: 1}
  rollout_steps: [32, 64, 128, 256, 512]
  minibatch_size: [64, 128, 256, 512]
  epochs: {low: 3, high: 20, log: true}
  clip: {low: 0.1, high: 0.4}
  entropy_weight: {low: 1e-5, high: 0.05, log: true}
a2c:
  lr: {low: 1e-4, high: 1e-2, log: true}
  gamma: [0.9, 0.95, 0.98, 0.99, 0.995, 0.999]
  gae_lambda: {low: 0.8, high: 1}
  rollout_steps: [4, 8, 16, 32, 64]
  entropy_weight: {low: 1e-5, high: 0.05, log: true}
sac:
  lr: {low: 1e-4, high: 5e-3, log: true}
  gamma: [0.9, 0.95, 0.98, 0.99, 0.995]
  tau: {low: 0.002, high: 0.05, log: true}
  minibatch_size: [64, 128, 256]
dqn:
  lr: {low: 1e-4, high: 5e-3, log: true}
  gamma: [0.9, 0.95, 0.98, 0.99, 0.995]
  n_step: [1, 3, 5, 10]
  epsilon: {low: 0.003, high: 0.2, log: true}
  epsilon_decay: {low: 0.02, high: 0.6, log: true}
bc:
  lr: {low: 1e-4, high: 1e-2, log: true}
  minibatch_size: [64, 128, 256, 512]
  activation: [tanh, relu]
  hidden: [[64, 64], [128, 128], [256, 256]]
es:
  lr: {low: 0.003, high: 0.3, log: true}
  sigma: {low: 0.01, high: 0.5, log: true}
  population: [16, 32, 64, 128, 256]
  weight_decay: {low: 1e-4, high: 0.1, log: true}
ars:
  lr: {low: 0.003, high: 0.3, log: true}
  sigma: {low: 0.005, high: 0.5, log: true}
  population: [8, 16, 32, 64, 128]
  elite_fraction: {low: 0.25, high: 1}
cem:
  sigma: {low: 0.05, high: 2, log: true}
  population: [32, 64, 128, 256]
  elite_fraction: {low: 0.08, high: 0.5, log: true}
  extra_noise: {low: 0, high: 0.5}
# For a user's own learner: whichever of these it has.
other:
  lr: {low: 3e-5, high: 1e-2, log: true}
  gamma: [0.9, 0.95, 0.98, 0.99, 0.995]
  gae_lambda: {low: 0.5, high: 1}
  minibatch_size: [64, 128, 256, 512]
  sigma: {low: 0.01, high: 0.5, log: true}
