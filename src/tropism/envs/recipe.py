"""How to make one environment, in a form that can be sent to a worker."""

import dataclasses
import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import PurePath
from pkgutil import resolve_name
from typing import Any, cast

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, load_env_creator, parse_env_id
from gymnasium.wrappers import TimeLimit

from tropism.envs.games.finding import adapter_for
from tropism.envs.games.game import Game
from tropism.envs.games.seats import SeatEnv, Seating
from tropism.envs.masks import layer_that_observes_masks, with_masks_in_info
from tropism.envs.narrowing import narrow
from tropism.envs.outside import layers
from tropism.envs.pixels import preprocess, requested
from tropism.errors import MissingExtraError, RunError, TropismError, UsageError, as_it_was_read, require, suggest
from tropism.settings import NOT_SAVED, Settings
from tropism.workers.failures import OLD_API

Factory = Callable[..., gym.Env]

_ADDED = "_tropism_wrappers"


def look_up(env_id: str) -> EnvSpec:
    """Gymnasium's entry for `Id` or `module:Id`. An id with no version means the latest, except for our own tasks."""
    module, _, name = env_id.rpartition(":")
    if name.endswith(".py"):
        raise UsageError(f"{name} is a file. From its folder, name an id in it, as in {PurePath(name).stem}:Robot-v0.")
    if name.endswith((".yaml", ".yml")):
        raise UsageError(f"{name} is not an environment. Name one, and give a file of settings as --config.")
    try:
        if module:
            import_module(module)
    except (ImportError, TypeError, ValueError) as error:
        raise UsageError(
            f"Could not import {module!r} for the environment {env_id!r}: {error}. "
            "Install it, or put its folder on PYTHONPATH."
        ) from error
    except Exception as error:
        raise RunError(f"Importing {module!r} for the environment {env_id!r} raised {error!r}.") from error
    try:
        namespace, base, version = parse_env_id(name)
    except gym.error.Error as error:
        raise UsageError(f"{env_id!r} is not an environment id. One looks like CartPole-v1 or module:Id-v0.") from error
    if version is None:  # runs are stored with the id as it was typed, so ours must go on meaning what they first did
        name = get_env_id(namespace, base, 0 if namespace == "tropism" else find_highest_version(namespace, base))
    if name not in gym.registry:
        pool = ", and one that only EnvPool has needs backend='envpool'" if find_spec("envpool") else ""
        raise UsageError(
            f"There is no environment {name!r}.{suggest(name, gym.registry)} "
            f"An id that a module registers is written module:Id{pool}."
        )
    return gym.registry[name]


def portable(spec: EnvSpec) -> EnvSpec:
    """The same entry for use in another process, where `__main__` is a different module."""
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        creator: Any = load_env_creator(spec.entry_point)
        return dataclasses.replace(spec, entry_point=creator)
    return spec


def registrations(env: gym.Env) -> tuple[EnvSpec, ...]:
    """The entries that a new process may need to make `env` and not have: its own, and those that a script defines."""
    own = env.unwrapped.spec.id if env.unwrapped.spec else None

    def from_script(spec: EnvSpec) -> bool:
        entry: Any = spec.entry_point
        return (entry.partition(":")[0] if isinstance(entry, str) else getattr(entry, "__module__", "")) == "__main__"

    return tuple(portable(spec) for spec in gym.registry.values() if spec.id == own or from_script(spec))


def time_limit(env: Any) -> int | None:
    """The tightest `TimeLimit` among an environment's wrappers."""
    return min((layer._max_episode_steps for layer in layers(env) if isinstance(layer, TimeLimit)), default=None)


def wrap(env: gym.Env, wrappers: Sequence[Any]) -> gym.Env:
    """Apply the `wrappers` setting. The first is innermost. Each is a `module:Name`, a class or a function."""
    inner = len(layers(env))
    for wrapper in wrappers:
        name, make = getattr(wrapper, "__name__", wrapper), _find_wrapper(wrapper)
        try:
            env = make(env)
        except Exception as error:
            raise UsageError(
                f"The wrapper {name} failed on the environment: {error!r}. It is called with the environment alone: "
                "give it any other arguments through functools.partial, or a function of your own."
            ) from error
        if not isinstance(env, gym.Env):
            raise UsageError(f"The wrapper {name} must return a gymnasium.Env, but returned a {type(env).__name__}.")
    if wrappers:
        setattr(env, _ADDED, [type(layer).__name__ for layer in layers(env)[:-inner]])
    return env


def added_layers(env: gym.Env) -> list[str]:
    """The names of the classes that `wrap` has put around an environment. A function may add any."""
    return env.get_wrapper_attr(_ADDED) if env.has_wrapper_attr(_ADDED) else []


def wrap_if_bare(env: gym.Env, wrappers: Sequence[Any], added: Sequence[str]) -> gym.Env:
    """For an environment that a user has made, and so may have wrapped already. In training they `added` these."""
    present = {type(layer).__name__ for layer in layers(env)}
    if added and set(added) <= present:
        return env
    missing = [wrapper for wrapper in wrappers if getattr(_find_wrapper(wrapper), "__name__", "") not in present]
    return wrap(env, missing)


def _find_wrapper(wrapper: Any) -> Any:
    if wrapper == NOT_SAVED:
        raise UsageError(
            "The run was given a wrapper as an object, which is not saved. In Python, give wrappers= again to train, "
            "and elsewhere give as the environment a function that makes one and wraps it."
        )
    if isinstance(wrapper, str) and ":" not in wrapper:
        raise UsageError(f"A wrapper is written module:Name, as gymnasium.wrappers:ClipAction is, not {wrapper!r}.")
    try:
        return wrapper if callable(wrapper) else resolve_name(wrapper)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(
            f"Could not find the wrapper {wrapper!r}: {error}. Install the module or put its folder on PYTHONPATH."
        ) from error


@contextmanager
def _mujoco_warnings() -> Iterator[None]:
    """Pass MuJoCo's remarks on a model to Python, or it prints them for every copy and writes a log file."""
    mujoco, remarks = require("mujoco", "mujoco"), list[str]()
    handler = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(handler or remarks.append)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(handler)
    for remark in remarks:
        warnings.warn(f"MuJoCo: {remark}", DeprecationWarning if "deprecated" in remark else UserWarning, stacklevel=1)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Calling it makes one environment as training sees it: built, wrapped, preprocessed and given its time limit."""

    source: EnvSpec | Factory
    settings: Settings
    name: str
    registered: tuple[EnvSpec, ...] = ()  # ids to register wherever it is unpickled
    pin: Callable[[gym.Env], None] | None = None  # gives a compiled environment the functions that the run began with
    for_training: bool = False  # the muscle tasks then play shorter episodes, which teach more
    from_start: bool = False  # but none that starts late, since rates are fitted by an episode's age
    seating: Seating = dataclasses.field(default_factory=Seating)  # if the source makes a game
    has_warned: bool = False  # a copy has been made, and the rest would only repeat its warnings

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        gym.registry.update({spec.id: spec for spec in self.registered})

    @property
    def max_items(self) -> int | None:
        return self.settings.max_items

    def __call__(self, render_mode: str | None = None) -> gym.Env:
        try:
            with as_it_was_read(self.settings.old_readings):
                if isinstance(self.source, EnvSpec):
                    env = self._from_spec(self.source, render_mode)
                else:
                    env = self._from_factory(self.source, render_mode)
                if adapter := adapter_for(env):
                    env = self._seated(adapter(env), render_mode)
        except TropismError:
            raise
        except Exception as error:
            raise self._explain(error) from error
        self._check(env)
        if self.pin:
            self.pin(env)
        if self.for_training and hasattr(env.unwrapped, "_practise"):
            env.unwrapped._practise(anywhere=not self.from_start)
        settings, limit = self.settings, None if isinstance(env, SeatEnv) else self.settings.max_episode_steps
        if limit and settings.wrappers and settings.action_repeat == 1:  # they see it, as they would an id's own
            env, limit = TimeLimit(env, limit), None
        env = wrap(env, settings.wrappers)
        if layer_that_observes_masks(env):  # before `obs_keys` can leave the mask out
            env = preprocess(narrow(with_masks_in_info(env), settings.obs_keys, settings.max_items), settings)
        else:
            env = with_masks_in_info(preprocess(narrow(env, settings.obs_keys, settings.max_items), settings))
        return TimeLimit(env, limit) if limit else env

    def game(self) -> Game:
        """The whole game, of which a call gives one seat."""
        return cast(SeatEnv, self().unwrapped).game

    def _seated(self, game: Game, render_mode: str | None) -> SeatEnv:
        settings, game.limit = self.settings, self.settings.max_episode_steps
        if given := ["wrappers"] * bool(settings.wrappers) + requested(settings):
            raise UsageError(f"{', '.join(given)} cannot apply to a game. Pass a function that makes it and wraps it.")
        return self.seating.env(game, settings.share_policy, render_mode)

    def _from_spec(self, spec: EnvSpec, render_mode: str | None) -> gym.Env:
        entry = str(spec.entry_point)
        if entry.startswith("gymnasium.envs.box2d"):
            require("Box2D", "box2d")
        limit = None if self.settings.max_episode_steps else spec.max_episode_steps
        lean = dataclasses.replace(spec, max_episode_steps=limit, order_enforce=False, disable_env_checker=True)
        keywords: dict[str, Any] = self.settings.env_args | ({"render_mode": render_mode} if render_mode else {})
        mujoco = entry.startswith("gymnasium.envs.mujoco")
        with _mujoco_warnings() if mujoco else nullcontext(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*not in the possible render_modes")  # the caller says so more plainly
            if self.has_warned and not render_mode:
                warnings.simplefilter("ignore", UserWarning)
            return gym.make(lean, **keywords)

    def _from_factory(self, factory: Factory, render_mode: str | None) -> gym.Env:
        if render_mode is None:
            return factory(**self.settings.env_args)
        if "render_mode" in inspect.signature(factory).parameters:
            return factory(**self.settings.env_args | {"render_mode": render_mode})
        env = factory(**self.settings.env_args)
        if isinstance(env, gym.Env) and render_mode in env.metadata.get("render_modes", ()):
            env.unwrapped.render_mode = render_mode
        elif adapter_for(env) and hasattr(env, "unwrapped"):  # PettingZoo's functions take any keyword
            with suppress(TypeError):
                return factory(**self.settings.env_args | {"render_mode": render_mode})
            env.unwrapped.render_mode = render_mode
        return env

    def _check(self, env: Any) -> None:
        if isinstance(env, gym.vector.VectorEnv):
            raise UsageError(f"{self.name} makes a vector environment. Pass that itself, or make a single one.")
        if any(base.__module__ == "gym.core" for base in type(env).__mro__):
            raise UsageError(f"{self.name} is built on `gym`, not `gymnasium`. {OLD_API}")
        if not isinstance(env, gym.Env):
            raise UsageError(f"{self.name} must return a gymnasium.Env or a game, but returned a {type(env).__name__}.")
        for space in ("observation_space", "action_space"):
            if not isinstance(getattr(env, space, None), gym.Space):
                raise UsageError(f"{self.name} must set `{space}` to a space from gymnasium.spaces when it is made.")

    def _explain(self, error: Exception) -> TropismError:
        cause = error.__cause__ if "raised from the environment creator" in str(error) else error
        arguments = self.settings.env_args
        if isinstance(error, gym.error.DependencyNotInstalled | ImportError):
            return MissingExtraError(f"{self.name} needs a package that is missing: {error}")
        if "Gym is incompatible with Gymnasium" in str(error):
            return UsageError(f"{self.name} is built on `gym`, not `gymnasium`. {OLD_API}")
        if isinstance(error, TypeError) and "unexpected keyword argument 'render_mode'" in str(error):
            return UsageError(f"{self.name} cannot render: its constructor takes no render_mode.")
        if isinstance(error, TypeError) and "required" in str(error) and "argument" in str(error):
            return UsageError(f"{self.name} needs more env_args (--env-arg key=value): {cause}.")
        if arguments and isinstance(error, TypeError | ValueError | KeyError | AssertionError | OSError):
            return UsageError(f"{self.name} does not take env_args={arguments}: {cause}.{self._nearest(str(cause))}")
        return RunError(f"Making {self.name} raised {type(error).__name__}: {cause}")

    def _nearest(self, complaint: str) -> str:
        """A suggestion for the argument that the constructor complained of."""
        creator: Any = self.source.entry_point if isinstance(self.source, EnvSpec) else self.source
        wrong = [name for name in self.settings.env_args if f"keyword argument '{name}'" in complaint]
        if not wrong:
            return ""
        creator = load_env_creator(creator) if isinstance(creator, str) else creator
        return suggest(wrong[0], inspect.signature(creator).parameters)
