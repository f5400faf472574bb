- when: {algo: ppo, recurrent: true}
  set: {num_envs: 32, rollout_steps: 32, minibatch_size: 256}
