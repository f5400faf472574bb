# A muscle task rewards every step, so a short horizon does. The critic keeps its memory: without one it cannot know the
# muscles' activation, and the hand trembles.
- when: {algo: sac, env: ["tropism/Reach-v0", "tropism/Track-v0", "*myoElbowPose1D6M*"]}
  set:
    steps: 40000
    num_envs: 5
    rollout_steps: 10
    warmup_steps: 500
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

# From version 1 on, the entries follow the model, however the task was made. The entropy is low because a muscle's
# pull is not linear in the noise, so a noisy policy's greedy action is biased. Bins are too coarse for one millimetre.
- when: {algo: sac, muscles: 1}
  set:
    steps: 70_000
    eval_episodes: 10
    num_envs: 5
    rollout_steps: 10
    warmup_steps: 500
    hidden: [64, 64]
    critic_hidden: [64, 64]
    critic_batch_norm: false
    actor_every: 1
    normalize_reward: false
    n_step: 1
    gamma: 0.9
    lr: 3e-3
    tau: 0.03
    temperature: 0.01
    minibatch_size: 128
    updates_per_step: 0.25
    sequence_length: 8
    burn_in: 4
  per: {target_entropy: [-2, muscles]}

# Without the penalty, half of the units' samples are pinned at their bounds.
- when: {algo: sac, muscles: 1, recurrent: true}
  set: {hidden: [64], core_skip: false, activity_penalty: 1e-3}

# A large model. It looks further ahead, since its hand moves slowly in some directions.
- when: {algo: sac, muscles: 12}
  set:
    steps: 130_000
    gamma: 0.95
    n_step: 2
    num_envs: 2
    rollout_steps: 25 # long enough to repay a worker for each arm
    hidden: [128, 128]
    critic_hidden: [128, 128]
    actor_every: 2
    normalize_reward: true
    pessimistic: true
    lr: 1.5e-3
    updates_per_step: 0.5
  per: {target_entropy: [-1.3, muscles]}

# The muscles' forces tell the critic their activations, so it can do without memory, which makes an update cheaper.
# With BatchNorm it also bears a higher rate, and one-step returns keep the noise of later actions out of its targets.
# The senses are then nearly the whole state, so many short windows teach more than a few long ones.
- when: {algo: sac, muscles: 12, senses_force: true}
  set:
    critic_memory: false
    critic_batch_norm: true
    balance_obs: true
    steps: 66_000
    eval_every: 22_000
    gamma: 0.9
    n_step: 1
    lr: 5e-3
    tau: 0.05
    actor_every: 1
    critic_hidden: [96, 96]
    value_bins: 32
    sequence_length: 4
    burn_in: 0
  per: {target_entropy: [-1.6, muscles]}

- when: {algo: sac, muscles: 12, recurrent: true}
  set: {hidden: [128], core_size: 128}

# At the higher rate, the usual penalty leaves a third of a hand's units pinned.
- when: {algo: sac, muscles: 12, recurrent: true, senses_force: true}
  set: {activity_penalty: 2e-3}
