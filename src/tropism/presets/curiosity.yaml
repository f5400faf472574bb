# A bonus keeps moving, so a policy that has become certain of itself cannot follow it.
- when: {algo: [ppo, a2c], curiosity: true, continuous: false}
  set: {entropy_weight: 0.01}

# The same with and without a bonus.
- when: {env: tropism/Maze-v0}
  set: {steps: 800_000, curiosity_minibatch_size: 512}
- when: {algo: ppo, env: tropism/Maze-v0}
  set: {num_envs: 32, rollout_steps: 128, minibatch_size: 512, epochs: 4, lr: 1e-3, entropy_weight: 0.01}
