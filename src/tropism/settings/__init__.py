"""The settings that every learner has. A learner's own file extends `Settings` with the rest.

A field's docstring is its help on the command line and its line in the manual.
"""

import os
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from tropism.settings.fields import Count, Fraction, Group, Indices, Natural, NonNegative, Positive, Real, Reals, Sizes
from tropism.settings.policy import PolicySettings

NOT_SAVED = "(an object)"
"""What a file has in place of a wrapper that cannot be imported by name, or of an opponent that is an object."""


class RunSettings(Group):
    steps: Count = 200_000
    """Steps to train for, rounded up to a whole iteration. In a game, moves that are made at once are one."""
    minutes: Positive | None = None
    """Train for this long by the clock, evaluation included. With `steps` too, whichever comes first ends the run."""
    schedule_stages: Indices = ()
    """The step at which a run of `minutes` passed each 32nd of its time. It writes this, so that it repeats."""
    spent_steps: Natural = 0
    """Steps that were spent before this learner began, as on choosing it. They count towards `steps`."""
    skipped_steps: tuple[Natural, Natural] = (0, 0)
    """The first and the last step of a pause, in which other learners were tried. They too count towards `steps`."""
    seed: Natural = 0
    """The seed that every random stream derives from."""
    stop_at: Real | None = None
    """Stop once an evaluation's mean return reaches this."""
    eval_every: Natural | None = None
    """Steps between evaluations. 0: off. None: a tenth of `steps`, or more if they would take a fifth of the run."""
    eval_episodes: Count | None = None
    """Episodes in each evaluation. None: 20, or fewer if they would take a fifth of the run."""
    checkpoint_every: Natural | None = None
    """Steps between checkpoints. 0: only at the end. None: about once a minute."""
    snapshots: bool = False
    """Keep the policy of every iteration, in the run's folder under snapshots/."""
    init_from: str | None = None
    """A run folder or policy file whose weights and statistics the policy starts from."""
    device: str = "cpu"
    """The PyTorch device that the networks live on. With `cuda`, compiled environments step there too."""
    threads: Count | None = None
    """Threads for arithmetic. None: chosen from the network's size."""
    fused: bool = True
    """Record the networks and the loss, and replay them in compiled kernels. False: plain PyTorch, for a debugger."""


UNLIMITED = 10**15
"""The `steps` of a run that only its `minutes` end."""


class EnvSettings(Group):
    env_args: dict[str, Any] = Field(default_factory=dict)
    """Keywords for the environment's constructor."""
    wrappers: tuple[str | Callable[..., Any], ...] = ()
    """Wrappers for every copy, innermost first, each as module:Name. In Python, also classes or functions."""
    old_readings: bool = False
    """Set for a run from before format 3, whose kinematics and rates are still read by the rules of its day."""
    obs_keys: tuple[str, ...] = ()
    """The parts of a Dict observation that the policy sees, with dots for nested ones. None given: all."""
    max_episode_steps: Count | None = None
    """A time limit in agent steps. None: the environment's own."""
    num_envs: Count = 8
    """Environments stepped side by side."""
    backend: Literal["auto", "native", "sync", "process", "envpool", "ale", "ray"] = "auto"
    """What steps the environments. `auto` picks the fastest that gives the same task and resumes exactly."""
    workers: Count | None = None
    """Worker processes. None: one for each core. Results do not depend on it."""
    worker_timeout: Positive = 120.0
    """Seconds that a worker may stay silent before it counts as hung."""
    ray_address: str | None = None
    """The Ray cluster to join. None: start a local one."""

    @field_validator("wrappers", "obs_keys", mode="before")
    @classmethod
    def _one_will_do(cls, value: Any) -> Any:
        return () if value is None else (value,) if isinstance(value, str) or callable(value) else value

    @field_validator("wrappers")
    @classmethod
    def _by_name_where_possible(cls, wrappers: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(map(_importable_name, wrappers))


def _importable_name(wrapper: Any) -> Any:
    """`module:Name` if that finds it in any process, and otherwise the wrapper itself."""
    module, name = getattr(wrapper, "__module__", ""), getattr(wrapper, "__name__", "")
    found = module != "__main__" and getattr(sys.modules.get(module), name, None) is wrapper
    return f"{module}:{name}" if found else wrapper


class GameSettings(Group):
    opponents: str | Callable[..., Any] | dict[str, str | Callable[..., Any]] | None = None
    """Who plays a game's other agents: `random` or a run's folder, or in Python a policy or a function. Give one for
    every seat but the learner's, which takes each in turn, or a dict by agent, as in `first=random`. None: all the
    agents learn."""
    share_policy: bool = True
    """Agents whose spaces are equal share a policy."""
    game_kind: Literal["cooperative", "perfect_information", "hidden_information"] | None = None
    """Whether agents that learn together are a team, or rivals who see everything, or rivals who must mix their play.
    None: some random play decides."""

    @field_validator("opponents", mode="before")
    @classmethod
    def _as_they_are_stored(cls, given: Any) -> Any:
        def plain(one: Any) -> Any:
            if not (isinstance(one, str | os.PathLike) or callable(one)):
                raise ValueError("an opponent should be 'random', a run's folder, a policy or a function")
            return one if callable(one) or one in ("random", NOT_SAVED) else os.path.abspath(os.path.expanduser(one))  # noqa: PTH100, PTH111

        if isinstance(given, Mapping):
            return {str(agent): plain(one) for agent, one in given.items()} or None
        return None if given is None else plain(given)

    @property
    def is_competitive(self) -> bool:
        return self.game_kind not in (None, "cooperative")

    @property
    def stored_opponents(self) -> Any:
        if isinstance(self.opponents, dict):
            return {agent: NOT_SAVED if callable(one) else one for agent, one in self.opponents.items()}
        return NOT_SAVED if callable(self.opponents) else self.opponents


class PixelSettings(Group):
    """The pixel pipeline, in the order it applies them. The defaults leave observations as they are."""

    action_repeat: Count = 1
    """Frames that each action is held for. The agent sees the brighter of the last two, which hides flicker."""
    greyscale: bool = False
    """Turn colour pictures grey."""
    crop: Indices | None = None
    """Pixels to cut from the top, bottom, left and right, before resizing."""
    image_size: Sizes | None = None
    """The height and width to resize pictures to, or one number for both."""
    frame_stack: Count = 1
    """How many of the latest frames make up an observation, of images or of vectors."""
    frame_fill: Literal["first", "zeros"] = "first"
    """What stands for the frames before an episode's start: its first frame, or zeros as in Stable-Baselines3."""
    blank_frame: Reals = ()
    """Set by `tropism import`: numbers to take the place of those zeros, for all but images, with parts by name."""

    @field_validator("crop")
    @classmethod
    def _four_edges(cls, value: tuple[int, ...] | None) -> tuple[int, ...] | None:
        if value is not None and len(value) != 4:
            raise ValueError("it should be four numbers: top, bottom, left and right")
        return value

    @field_validator("image_size")
    @classmethod
    def _two_sides(cls, value: tuple[int, ...] | None) -> tuple[int, ...] | None:
        if value is not None and len(value) not in (1, 2):
            raise ValueError("it should be a height and a width, or one number for both")
        return value and (value[0], value[-1])


class CuriositySettings(Group):
    curiosity: Literal["icm", "rnd", "e3b"] | None = None
    """The curiosity bonus, if any."""
    extrinsic_weight: NonNegative = 1.0
    """The weight of the environment's reward."""
    intrinsic_weight: NonNegative = 1.0
    """The weight of the scaled bonus."""
    intrinsic_gamma: Fraction = 0.99
    """The discount of the intrinsic return."""
    hide_death: bool = False
    """Let the intrinsic return run on into the next episode, so that an ending neither pays nor costs."""
    curiosity_lr: Positive = 1e-3
    """Adam's step size for the bonus's own networks."""
    curiosity_features: Count = 64
    """The size of the bonus's embedding of an observation."""
    curiosity_minibatch_size: Count = 256
    """Transitions in each of the bonus's gradient steps. It passes once over what a learner gives it."""

    @model_validator(mode="after")
    def _leave_a_reward(self) -> Self:
        if self.extrinsic_weight == 0 and not (self.curiosity and self.intrinsic_weight):
            remedy = "an intrinsic_weight above 0" if self.curiosity else "curiosity (icm, rnd or e3b)"
            raise ValueError(f"extrinsic_weight=0 leaves no reward to learn from: it needs {remedy}")
        return self


def idle_without_a_bonus(settings: CuriositySettings, given: Collection[str]) -> list[str]:
    """Those of the `given` settings that would change a bonus, if there is none."""
    of_a_bonus = CuriositySettings.model_fields.keys() - {"extrinsic_weight"}
    changed = settings.model_dump(include=of_a_bonus, exclude_defaults=True)
    return [] if settings.curiosity else [name for name in changed if name in given]


class ModuleSettings(Group):
    """A user's modules by name. In Python, the keywords of these names also take the modules themselves."""

    encoder: str | None = None
    """Your own encoder, as module:function."""
    network: str | None = None
    """Your own network, as module:function."""
    critic: str | None = None
    """Your own critic, as module:function."""


MODULES = tuple(ModuleSettings.model_fields)


class Settings(
    CuriositySettings, PixelSettings, ModuleSettings, PolicySettings, GameSettings, EnvSettings, RunSettings
):
    """One flat namespace: a setting has the same name in Python, in YAML and as a flag."""
