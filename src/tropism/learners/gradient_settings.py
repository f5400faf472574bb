"""The settings that the gradient learners have in common: all of them, then PPO and A2C, and then SAC and DQN."""

from typing import Annotated, Literal

from pydantic import Field

from tropism.settings import Settings
from tropism.settings.demonstrations import DemonstrationSettings
from tropism.settings.fields import Count, Fraction, Natural, NonNegative, Positive, Sizes
from tropism.settings.policy import Activation


class OptimizerSettings(Settings):
    lr: Positive = 1e-3
    """The learning rate."""
    core_lr: Positive | None = None
    """The learning rate of recurrent cores. None: `lr`."""
    lr_schedule: Literal["linear", "constant"] = "linear"
    """`linear` takes the learning rates to 0 at the horizon."""
    max_grad_norm: Positive | None = 0.5
    """Gradients longer than this are scaled down to it."""


class GradientSettings(OptimizerSettings):
    rollout_steps: Count = 128
    """Steps that each environment takes in an iteration."""
    gamma: Fraction = 0.99
    """The discount of future rewards."""
    normalize_reward: bool = True
    """Divide rewards by the running size of their discounted sum."""
    critic_hidden: Sizes | None = None
    """The critic's layer sizes. None: the same as `hidden`."""
    critic_memory: bool = True
    """Give a recurrent policy's critic a core of its own. Otherwise it sees only the present (not for DQN)."""
    critic_warmup: Natural = 0
    """Steps in which only the critic learns. The policy gathers pace over as many again. Set by `init_from`."""

    def for_critic(self, recurrent: bool = False) -> "GradientSettings":
        """These settings, with the critic's architecture in place of that of a policy, which may be `recurrent`."""
        hidden = self.hidden if self.critic_hidden is None else self.critic_hidden
        core = "gru" if recurrent and self.core == "none" else self.core  # beside a network's own memory
        return self.model_copy(update={"hidden": hidden, "core": core if self.critic_memory else "none"})


class OnPolicySettings(GradientSettings):
    gae_lambda: Fraction = 0.95
    """Trades the bias of the advantages (0) against their variance (1)."""
    entropy_weight: NonNegative = 0.0
    """The weight of the entropy bonus."""
    barrier_weight: NonNegative = 0.0
    """The weight of a log barrier on discrete choices. Unlike entropy, it keeps even a bad one from dying out."""
    anchor_weight: NonNegative = 0.0
    """The weight of the KL from a slowly following copy of the policy, which keeps self-play from going in circles."""
    anchor_average: Fraction = 0.0
    """With an anchor, the final policy has the mean of the weights over this last share of the run. 0: the copy's."""
    value_weight: NonNegative = 0.5
    """The weight of the value loss, which is half the squared error."""
    value_loss: Literal["squared", "huber"] = "squared"
    """The form of the value loss."""
    normalize_advantages: bool = True
    """Standardise each rollout's advantages."""


class OffPolicySettings(DemonstrationSettings, GradientSettings):
    steps: Count = 50_000
    num_envs: Count = 1
    rollout_steps: Count = 50
    gamma: Fraction = 0.99
    """The discount of future rewards. Unless given, it is lower, down to 0.95, for time limits under 400 steps."""
    normalize_reward: bool = True
    """Scale rewards by the size of their discounted sum. Without it the critic is a plain one, with no bins."""
    hidden: Sizes = (128, 128)
    activation: Activation = "relu"
    layer_norm: bool = True
    max_grad_norm: Positive | None = None
    value_bins: Annotated[Count, Field(le=4096)] = 64
    """The critic gives the probabilities of this many returns. 1: it gives the return itself, as `critic=` does."""
    minibatch_size: Count = 128
    """Steps in a minibatch. A recurrent policy takes them in whole sequences, at least one."""
    replay_size: Count = 1_000_000
    """Steps that the replay holds."""
    warmup_steps: Natural = 500
    """Steps before learning starts. Their actions are uniformly random, or with `init_from` the policy's own."""
    updates_per_step: Positive = 0.5
    """Gradient steps for each agent step."""
    n_step: Count = 3
    """Rewards in a return before it bootstraps."""
    tau: Fraction = 0.02
    """How far the target critics move towards the critics at each update."""
    hindsight: bool = True
    """Where the environment has Gymnasium-Robotics' goal interface, also learn from the goals that were reached."""
    sequence_length: Count | None = 32
    """Trained steps in a recurrent policy's replayed window. None: whole episodes."""
    burn_in: Natural = 8
    """Untrained steps that refresh the state before a window that opens in mid-episode."""
