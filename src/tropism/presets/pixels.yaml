# Games get the pipeline of Mnih et al. (2015). Any other environment's images are left as they are.
- when: {env: ["ALE/*", "*NoFrameskip-v?", "SuperMarioBros*"]}
  set: {action_repeat: 4, greyscale: true, image_size: 84, frame_stack: 4}
