# Games get the pipeline of Mnih et al. (2015). Any other environment's images are left as they are.
- when: {env: ["ALE/*", "*NoFrameskip-v?", "SuperMarioBros*"]}
  set: {action_repeat: 4, greyscale: true, image_size: 84, frame_stack: 4}

- when: {algo: [ppo, a2c], env: ["ALE/*", "*NoFrameskip-v?", "SuperMarioBros*"]}
  set: {num_envs: 8, hidden: [], activation: relu, lr: 2.5e-4, entropy_weight: 0.01}
- when: {algo: ppo, env: ["ALE/*", "*NoFrameskip-v?"]}
  set: {steps: 10_000_000, rollout_steps: 128, minibatch_size: 256, epochs: 4, clip: 0.1, eval_episodes: 10}

# These games can be played at half the size, for a fifth of the arithmetic. The strides fit 44 pixels exactly.
# A user's own module is built for one size of frame, so that size stays.
- when: {algo: ppo, env: ["ALE/Pong-v5", "SuperMarioBros*"], own_modules: false}
  set: {image_size: 44, normalize_images: true}
- when: {algo: ppo, env: "SuperMarioBros*", curiosity: true, own_modules: true}
  set: {image_size: 42}
- when: {algo: ppo, env: "SuperMarioBros*"}
  set: {num_envs: 16, rollout_steps: 64, minibatch_size: 256}
- when: {algo: ppo, env: ALE/Pong-v5}
  set: {steps: 3_000_000, num_envs: 32, rollout_steps: 32, lr: 6e-4}

# The emulator is deterministic, so one greedy episode says all. It is also slow, so the network can afford epochs.
- when: {env: "SuperMarioBros*"}
  set: {eval_episodes: 1}
- when: {algo: ppo, env: "SuperMarioBros*"}
  set: {steps: 750_000, epochs: 4, lr: 5e-4, gamma: 0.95}

# Curiosity alone is judged by sampled episodes.
- when: {algo: [ppo, a2c], env: "SuperMarioBros*", curiosity: true}
  set: {steps: 1_000_000, epochs: 3, lr: 5e-4, intrinsic_gamma: 0.95, eval_episodes: 5}
# At the usual rate, ICM soon predicts the scrolling, and then pays more for fidgeting at the start than for going on.
- when: {algo: ppo, env: "SuperMarioBros*", curiosity: icm}
  set: {curiosity_lr: 1e-4}
# As in Pathak et al. (2017): half the size, and the small encoder.
- when: {algo: a2c, env: "SuperMarioBros*", curiosity: true}
  set: {image_size: 42, cnn: small, hidden: [256]}
