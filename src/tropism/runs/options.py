"""Every keyword of `train`, for editors and type checkers. `python -m tests.manual.pages` writes this file."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from torch import nn, optim

PathLike = str | os.PathLike[str]


class Options(TypedDict, total=False):
    out: PathLike | None
    overwrite: bool
    config: PathLike | None
    eval_env: Any
    optimizer: Callable[[Any], optim.Optimizer] | None
    display: bool
    progress: bool

    action_input: bool
    """Give a recurrent policy its previous action."""
    action_range: Sequence[int] | int
    """Where to explore, as a low and a high for each continuous dimension, or one pair for all. None given: the bounds,
    or where one is lacking, a range that a short trial finds."""
    action_repeat: int
    """Frames that each action is held for. The agent sees the brighter of the last two, which hides flicker."""
    activation: Literal["tanh", "relu", "leaky_relu", "elu", "gelu", "silu"]
    """The nonlinearity of the hidden layers."""
    activity_of: Sequence[int] | int
    """Submodules of your own, by name, whose outputs `activity_penalty` is on instead."""
    activity_penalty: float
    """The weight of a recurrent actor's squared hidden and input-layer activity."""
    actor_every: int
    """Updates of the critics for each one of the actor."""
    anchor_average: float
    """With an anchor, the final policy has the mean of the weights over this last share of the run. 0: the copy's."""
    anchor_weight: float
    """The weight of the KL from a slowly following copy of the policy, which keeps self-play from going in circles."""
    backend: Literal["auto", "native", "sync", "process", "envpool", "ale", "ray"]
    """What steps the environments. `auto` picks the fastest that gives the same task and resumes exactly."""
    balance_obs: bool
    """Make features quieter the more others repeat them, so that a few independent ones are not drowned."""
    barrier_weight: float
    """The weight of a log barrier on discrete choices. Unlike entropy, it keeps even a bad one from dying out."""
    bfloat16: bool
    """Run the image encoder in bfloat16, which is faster on processors that support it."""
    blank_frame: Sequence[int] | int
    """Set by `tropism import`: numbers to take the place of those zeros, for all but images, with parts by name."""
    burn_in: int
    """Untrained steps that refresh the state before a window that opens in mid-episode."""
    checkpoint_every: int | None
    """Steps between checkpoints. 0: only at the end. None: about once a minute."""
    clip: float
    """How far an action's probability ratio may move before it stops paying."""
    clip_schedule: Literal["linear", "constant"]
    """`linear` takes `clip` to 0 at the horizon."""
    cnn: Literal["nature", "small"]
    """The image encoder: 32-64-64 and a dense layer, or four 3x3 layers of 32."""
    cnn_features: int
    """Units in that dense layer."""
    core: Literal["none", "rnn", "gru", "lstm"]
    """The policy's memory."""
    core_lr: float | None
    """The learning rate of recurrent cores. None: `lr`."""
    core_size: int
    """Units in the recurrent core."""
    core_skip: bool
    """Also pass the input layer around the core."""
    critic: nn.Module | str | None
    """Your own critic, as module:function."""
    critic_batch_norm: bool
    """Put a BatchNorm before each of the critics' nonlinearities, in place of any LayerNorm that the policy has. Unless
    given, it is off where an encoder learns: with images, sets or `encoder=`."""
    critic_hidden: Sequence[int] | int | None
    """The critic's layer sizes. None: the same as `hidden`."""
    critic_layer_norm: bool
    """Put LayerNorms in the critics, even if the policy has none, in place of BatchNorms."""
    critic_memory: bool
    """Give a recurrent policy's critic a core of its own. Otherwise it sees only the present (not for DQN)."""
    critic_warmup: int
    """Steps in which only the critic learns. The policy gathers pace over as many again. Set by `init_from`."""
    crop: Sequence[int] | int | None
    """Pixels to cut from the top, bottom, left and right, before resizing."""
    curiosity: Literal["icm", "rnd", "e3b"] | None
    """The curiosity bonus, if any."""
    curiosity_features: int
    """The size of the bonus's embedding of an observation."""
    curiosity_lr: float
    """Adam's step size for the bonus's own networks."""
    curiosity_minibatch_size: int
    """Transitions in each of the bonus's gradient steps. It passes once over what a learner gives it."""
    demonstrations: Any
    """A Minari dataset's id, or a recording's file. In Python, also either itself, or a list of episodes."""
    device: str
    """The PyTorch device that the networks live on. With `cuda`, compiled environments step there too."""
    dynamics_penalty: float
    """The weight of the squared Frobenius norm of its recurrent Jacobian."""
    elite_fraction: float
    """The share of the directions, each a mirrored pair of members, that the step is taken along."""
    encoder: nn.Module | str | None
    """Your own encoder, as module:function."""
    entropy_fall: float
    """How far the target falls for each action dimension, between half and nine tenths of the run. The policy then
    learns for the noiseless actions by which it is judged. Unless it or `target_entropy` is given, it is 1.5 in a run
    of over 100k steps, with up to 6 action dimensions and no core, images, sets or goals."""
    entropy_weight: float
    """The weight of the entropy bonus. Unless given, it is 0.03 where observations and actions are all discrete."""
    env_args: Mapping[str, Any] | None
    """Keywords for the environment's constructor."""
    episodes_per_member: int
    """Episodes that each member's fitness is the mean of."""
    epochs: int
    """Passes over each rollout."""
    epsilon: float
    """The chance of a random choice, in each group of actions. Unless given, it is 0.01 for large observations, and 0.2
    with `init_from`."""
    epsilon_decay: float
    """The share of the run over which that chance first falls from 1. With `init_from` it starts at `epsilon`."""
    epsilon_schedule: Literal["linear", "constant"]
    """`linear` takes `epsilon` to 0 at the horizon. Unless given, it is `constant` with `init_from`."""
    eval_episodes: int | None
    """Episodes in each evaluation. None: 20, or fewer if they would take a fifth of the run."""
    eval_every: int | None
    """Steps between evaluations. 0: off. None: a tenth of `steps`, or more if they would take a fifth of the run."""
    extra_noise: float
    """Noise added at each refit, as a share of `sigma`. It decays to 0 at the horizon."""
    extrinsic_weight: float
    """The weight of the environment's reward."""
    fit_penalty: float
    """The weight of the squared distance of `fit_units` from `fit_rates`."""
    fit_rates: PathLike | None
    """A file of firing rates for the conditions of a Reach or Track task."""
    fit_reading: Mapping[str, Any] | None | None
    """How that file is laid out, such as {transpose: true}. The manual's page on files lists the keys."""
    fit_sample_rate: float | None
    """Their sampling rate in Hz. None: as the file says, or a sample for each step."""
    fit_units: Sequence[int] | int | None
    """The unit that each neuron is fitted to. None: the first units."""
    fixed_obs_clip: float | None
    """Set by `tropism import`: the observation statistics never move, and what they standardise is clipped here."""
    frame_fill: Literal["first", "zeros"]
    """What stands for the frames before an episode's start: its first frame, or zeros as in Stable-Baselines3."""
    frame_stack: int
    """How many of the latest frames make up an observation, of images or of vectors."""
    fused: bool
    """Record the networks and the loss, and replay them in compiled kernels. False: plain PyTorch, for a debugger."""
    gae_lambda: float
    """Trades the bias of the advantages (0) against their variance (1)."""
    game_kind: Literal["cooperative", "perfect_information", "hidden_information"] | None
    """Whether agents that learn together are a team, or rivals who see everything, or rivals who must mix their play.
    None: some random play decides."""
    gamma: float
    """The discount of future rewards."""
    greedy: bool
    """Members take their most likely action. False: they sample."""
    greyscale: bool
    """Turn colour pictures grey."""
    held_out: float
    """The share of the episodes kept back for the first half of the run, to give `held_out_loss`."""
    hidden: Sequence[int] | int
    """Layer sizes; none gives a linear policy. A recurrent core sits after the first."""
    hide_death: bool
    """Let the intrinsic return run on into the next episode, so that an ending neither pays nor costs."""
    hindsight: bool
    """Where the environment has Gymnasium-Robotics' goal interface, also learn from the goals that were reached."""
    hold_noise: bool | None
    """Explore by keeping each draw of the actions' noise for up to 16 steps. None: whenever it is not `pessimistic`."""
    image_layout: Literal["auto", "chw", "hwc", "flat"]
    """Where an image's channels are. `flat` treats it as a vector."""
    image_size: Sequence[int] | int | None
    """The height and width to resize pictures to, or one number for both."""
    init_from: PathLike | None
    """A run folder or policy file whose weights and statistics the policy starts from."""
    initial_std: float
    """The starting deviation of continuous actions, where 1 is half their range. SAC learns its own."""
    intrinsic_gamma: float
    """The discount of the intrinsic return."""
    intrinsic_weight: float
    """The weight of the scaled bonus."""
    joint_actions: bool
    """Score each combination of several discrete choices, and not each choice alone. DQN does, for up to 256."""
    layer_norm: bool
    """Put a LayerNorm before each nonlinearity."""
    learn_temperature: bool
    """Adjust the temperature to hold the entropy at `target_entropy`."""
    lr: float
    """The learning rate."""
    lr_schedule: Literal["linear", "constant"]
    """`linear` takes the learning rates to 0 at the horizon."""
    max_episode_steps: int | None
    """A time limit in agent steps. None: the environment's own."""
    max_grad_norm: float | None
    """Gradients longer than this are scaled down to it."""
    max_items: int | None
    """Room for the items of a Sequence or the nodes of a Graph, and for four times as many edges. None: at least four
    times the most that some random play meets. 0: such parts of an observation are left out."""
    minibatch_size: int
    """Steps in a minibatch. A recurrent policy takes whole sequences of `rollout_steps`, at least one."""
    minutes: float | None
    """Train for this long by the clock, evaluation included. With `steps` too, whichever comes first ends the run."""
    n_step: int
    """Rewards in a return before it bootstraps."""
    network: nn.Module | str | None
    """Your own network, as module:function."""
    noise_rank: int | None
    """The rank of the noise on each weight matrix. None: full."""
    normalize_advantages: bool
    """Standardise each rollout's advantages."""
    normalize_images: bool
    """For the built-in encoder, take each pixel's running mean from images, and scale what is left."""
    normalize_module_obs: bool
    """Standardise them for your own modules too. Giving `normalize_obs=True` turns this on."""
    normalize_obs: bool
    """Standardise observations by running statistics, for the built-in layers. Images of bytes are only scaled."""
    normalize_reward: bool
    """Divide rewards by the running size of their discounted sum."""
    num_envs: int
    """Environments stepped side by side."""
    obs_keys: Sequence[str] | str
    """The parts of a Dict observation that the policy sees, with dots for nested ones. None given: all."""
    observer_version: int
    """The format whose rules the policy reads its inputs and scales its actions by. A stored policy keeps its own."""
    old_readings: bool
    """Set for a run from before format 3, whose kinematics and rates are still read by the rules of its day."""
    opponents: str | Callable | Mapping[str, Any] | None | None
    """Who plays a game's other agents: `random` or a run's folder, or in Python a policy or a function. Give one for
    every seat but the learner's, which takes each in turn, or a dict by agent, as in `first=random`. None: all the
    agents learn."""
    outputs: Sequence[int] | int
    """What each part of the tuple that your `network` returns is. None given: by their names, types and shapes."""
    pessimistic: bool | None
    """Value an action by the lower of the two critics, and not by their mean. None: only with a plain critic, or while
    most episodes have terminated. Unless given, it is None, except for a small task, a core, images, `init_from` or
    `critic=`."""
    policy_lr_share: float
    """The share of `lr` at which the policy's own layers learn. Unless given, it is 0.03 for such layers."""
    population: int
    """Members in each generation."""
    ray_address: str | None
    """The Ray cluster to join. None: start a local one."""
    recompute_advantages: bool
    """Estimate the advantages again before each epoch (Andrychowicz et al. 2021)."""
    replay_size: int
    """Steps that the replay holds."""
    reward_input: bool
    """Give a recurrent policy its previous reward."""
    rollout_steps: int
    """Steps that each environment takes in an iteration."""
    schedule_stages: Sequence[int] | int
    """The step at which a run of `minutes` passed each 32nd of its time. It writes this, so that it repeats."""
    seed: int
    """The seed that every random stream derives from."""
    separate_value: bool
    """Give the state's value a network of its own, with LayerNorms. Unless given, it is on where `init_from` brings
    layers with neither LayerNorm nor tanh, as an imported DQN has, except with images or memory."""
    sequence_length: int | None
    """Trained steps in a recurrent policy's replayed window. None: whole episodes."""
    shaping: Literal["ranks", "z_scores"]
    """How fitness becomes each member's weight in the update."""
    share_policy: bool
    """Agents whose spaces are equal share a policy."""
    sigma: float
    """The standard deviation of the noise on each weight."""
    skipped_steps: Sequence[int] | int
    """The first and the last step of a pause, in which other learners were tried. They too count towards `steps`."""
    snapshots: bool
    """Keep the policy of every iteration, in the run's folder under snapshots/."""
    spent_steps: int
    """Steps that were spent before this learner began, as on choosing it. They count towards `steps`."""
    steps: float
    """Steps to train for, rounded up to a whole iteration. In a game, moves that are made at once are one."""
    stop_at: float | None
    """Stop once an evaluation's mean return reaches this."""
    target_entropy: float | None
    """For actions scaled to [-1, 1]. Unless given, it is -0.5 for each action dimension. None stands for -1 each."""
    target_kl: float | None
    """End an update once a minibatch's KL from the collecting policy passes 1.5 times this. None: off."""
    tau: float
    """How far the target critics move towards the critics at each update."""
    temperature: float
    """The starting weight of the entropy. Unless given, it is a tenth of this with `init_from`."""
    threads: int | None
    """Threads for arithmetic. None: chosen from the network's size."""
    unit_weights: bool
    """Hold each normalised unit's weights at length 1, except in a policy from `init_from`."""
    updates_per_step: float
    """Gradient steps for each agent step. Unless given, it is 1 for a small task: one with no images, and at most 10
    numbers in an observation and an action together."""
    value_bins: int
    """The critic gives the probabilities of this many returns. 1: it gives the return itself, as `critic=` does."""
    value_loss: Literal["squared", "huber"]
    """The form of the value loss."""
    value_weight: float
    """The weight of the value loss, which is half the squared error."""
    warmup_steps: int
    """Steps before learning starts. Their actions are uniformly random, or with `init_from` the policy's own. Unless
    given, it is a tenth of `steps`, from 500 to 5,000, except for a small task, `init_from` or `critic=`."""
    weight_decay: float
    """Each step also shrinks the weights by `lr` times this."""
    weight_penalty: float
    """The weight of its squared input and readout weights."""
    worker_timeout: float
    """Seconds that a worker may stay silent before it counts as hung."""
    workers: int | None
    """Worker processes. None: one for each core. Results do not depend on it."""
    wrappers: Sequence[str | Callable[..., Any]] | str | Callable[..., Any]
    """Wrappers for every copy, innermost first, each as module:Name. In Python, also classes or functions."""
