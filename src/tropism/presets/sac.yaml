- when: {algo: sac, recurrent: true}
  set: {hidden: [64, 64], minibatch_size: 256, updates_per_step: 0.25, lr: 2e-3, tau: 0.02, replay_size: 200000}

- when: {algo: sac, images: true}
  set: {replay_size: 100000, minibatch_size: 64, updates_per_step: 0.25, lr: 3e-4}
