# A muscle task rewards every step, so a short horizon does. The critic keeps its memory: without one it cannot know the
# muscles' activation, and the hand trembles.
- when: {algo: sac, env: ["tropism/Reach-v0", "tropism/Track-v0", "*myoElbowPose1D6M*"]}
  set:
    steps: 40000
    num_envs: 5
    rollout_steps: 10
    hidden: [64, 64]
    critic_hidden: [64, 64]
    layer_norm: false
    critic_batch_norm: false
    actor_every: 1
    target_entropy: null
    normalize_reward: false
    n_step: 1
    gamma: 0.9
    lr: 3e-3
    tau: 0.03
    temperature: 0.05
    minibatch_size: 128
    updates_per_step: 0.25
    sequence_length: 8
    burn_in: 4

# One input layer, the core, and a readout straight from the core: all that the policy does is then in its units.
- when: {algo: sac, env: ["tropism/Reach-v0", "tropism/Track-v0", "*myoElbowPose1D6M*"], recurrent: true}
  set: {hidden: [64], core_skip: false}
