- when: {algo: dqn, recurrent: true}
  set: {hidden: [64, 64], minibatch_size: 256, updates_per_step: 0.25}

- when: {algo: dqn, images: true}
  set: {hidden: [], replay_size: 100_000, minibatch_size: 32, updates_per_step: 0.25, lr: 2.5e-4}
