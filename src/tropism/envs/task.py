"""A task: what environment to train on, and which backend steps it."""

import copy
import dataclasses
from collections.abc import Callable
from contextlib import closing
from functools import cached_property, partial
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from tropism.actions import Actions
from tropism.envs import atari, mario, pixels
from tropism.envs.backends import ale
from tropism.envs.backends.envpool import EVALUATION_ENVS, PoolBatch, Pools
from tropism.envs.backends.process import ProcessBatch
from tropism.envs.backends.sync import SyncBatch
from tropism.envs.backends.trial import workers_pay
from tropism.envs.backends.vector import check_vector_changes, open_vector
from tropism.envs.batch import Batch, unwatched
from tropism.envs.changes import Changes, Values, owners, same, set_on
from tropism.envs.games.finding import find_game, id_of
from tropism.envs.games.seats import Opponents, Roster, SeatEnv, Seating
from tropism.envs.journal import Resumable, resumable
from tropism.envs.masks import gives_masks, observes_masks, vector_method
from tropism.envs.max_items import find_max_items
from tropism.envs.narrowing import Narrowed, narrowed, unreadable
from tropism.envs.outside import Named, kinds, layers
from tropism.envs.recipe import Factory, Recipe, added_layers, look_up, portable, registrations, time_limit
from tropism.envs.sharing import Sharing
from tropism.envs.stale import StaleCopies
from tropism.errors import UsageError, require
from tropism.settings import PixelSettings, Settings
from tropism.spaces import Observations
from tropism.threads import cores

Source = str | Factory | VectorEnv

_SHAPING = ["env_args", "wrappers", "obs_keys", "max_episode_steps", "backend", "image_layout", "max_items"]
_SHAPING += ["share_policy", *PixelSettings.model_fields]
_MAZE = "tropism.tasks.maze:Maze"
_CLASSIC = "gymnasium.envs.classic_control"
_COMPILED = {  # the task in `tasks.classic` that does just what an entry point does: the code counts, not the id
    f"{_CLASSIC}.cartpole:CartPoleEnv": "CARTPOLE",
    f"{_CLASSIC}.acrobot:AcrobotEnv": "ACROBOT",
    f"{_CLASSIC}.pendulum:PendulumEnv": "PENDULUM",
    f"{_CLASSIC}.mountain_car:MountainCarEnv": "MOUNTAIN_CAR",
    f"{_CLASSIC}.continuous_mountain_car:Continuous_MountainCarEnv": "MOUNTAIN_CAR_CONTINUOUS",
    "tropism.tasks.memory:CartPoleNoVel": "CARTPOLE_NO_VEL",
    "tropism.tasks.memory:PendulumNoVel": "PENDULUM_NO_VEL",
}


class Task:
    """An id, a function that makes one environment or a ready vector environment, with the settings that shape it."""

    conditions = 1
    """How many a muscle task trains on. In evaluation, a seed's remainder by this is the episode's condition."""

    def __init__(
        self, source: Source, settings: Settings, opponents: Opponents = None, has_warned: bool = False
    ) -> None:
        """A game is given as one seat sees it. `opponents` are the players that the setting of that name stands for."""
        self.settings = _common(settings)
        self._rollout_steps = _steps_unattended(settings)
        self.env_id = id_of(source)
        self.name = self.env_id or _name(source)
        self.roster: Roster | None = None  # if it is a game
        self.num_envs: int | None = None  # set where a ready vector environment fixes it
        self.max_episode_steps: int | None = None
        self.vector = source if isinstance(source, VectorEnv) else None
        fitted = bool(getattr(settings, "fit_rates", None))
        self.recipe = Recipe(
            self._resolve(source),
            self.settings,
            self.name,
            from_start=fitted,
            has_warned=has_warned,
            seating=Seating(opponents),
        )
        self.facts: dict[str, Any] = {}  # what a built-in task says of itself, for the presets
        self._sharing, self.changes = Sharing(self.name), Changes()
        self._spare: gym.Env | None = None
        self.wrapper_layers: list[str] = []
        self._compiled: Callable[..., Batch] | None = None  # opens a user's compiled environment
        self.compiled: Any = None  # the batch of one inside such an environment, however it is stepped
        self._compiled_from: list[Named] = []  # its functions as the user has them
        if self.vector is None:
            with closing(self.recipe()) as env:
                self.observation_space, self.action_space = env.observation_space, env.action_space
                self.max_episode_steps, self.wrapper_layers = time_limit(env), added_layers(env)
                whole = next((x.env for x in layers(env) if isinstance(x, Narrowed)), env).observation_space
                self.recipe = dataclasses.replace(self.recipe, registered=registrations(env), has_warned=True)
                self.kinds, self._sharing = kinds(env), Sharing(self.name, type(env.unwrapped))
                self.facts = getattr(env.unwrapped, "_preset_facts", {})
                self.roster = env.unwrapped.roster if isinstance(env.unwrapped, SeatEnv) else None
                self.conditions = getattr(env.unwrapped, "_seeded_conditions", 1)
                if hasattr(env.unwrapped, "_definition"):
                    from tropism.envs.compiled.env import native_opener  # Numba is slow to import

                    inner: Any = env.unwrapped
                    self.compiled, self._compiled_from = inner._batch, list(inner._definition.functions.items())
                    self._compiled = native_opener(env, self.recipe)
                    self.recipe = dataclasses.replace(self.recipe, pin=inner._pin())
                pools = self.recipe.source
                # Whether episodes start with masks. Those that first come later are noticed in training.
                self.masked: bool = pools.masked if isinstance(pools, Pools) else gives_masks(env)
        else:
            whole = self.vector.single_observation_space
            self.observation_space = narrowed(whole, settings.obs_keys, settings.max_items)
            self.action_space, self.num_envs = self.vector.single_action_space, self.vector.num_envs
            has_method = not Actions(self.action_space).continuous and vector_method(self.vector) is not None
            self.masked = has_method or observes_masks(whole, self.action_space)
        observations, actions = Observations(self.observation_space), Actions(self.action_space)  # each may refuse
        self._has_sets = bool(observations.sets)
        if self._has_sets and settings.max_items == 0:
            raise UsageError(f"max_items=0 leaves out every Sequence and Graph, and {self.name} observes nothing else.")
        if self._has_sets and settings.max_items is None:
            found = find_max_items(lambda room: self.padded_to(room)._open_for_trial(), observations, actions)
            vars(self).update(vars(self.padded_to(found)))
        self.whole_observation_space = whole  # with what the policy does not see
        self._unread = {} if settings.obs_keys else unreadable(whole, settings.max_items)

    @property
    def max_items(self) -> int:
        """What its batches pad each Sequence and Graph to. 0 if the policy sees none."""
        return (self.settings.max_items or 0) if self._has_sets else 0

    def padded_to(self, max_items: int) -> "Task":
        """The same task, with another `max_items` if it has a use for one."""
        if not (self._has_sets and max_items):
            return self
        return self._under(self.settings.model_copy(update={"max_items": max_items}))

    def seated(self, **changes: Any) -> "Task":
        """The same game, with changes to its `Seating`."""
        task = self._under(self.settings)
        task.recipe = dataclasses.replace(task.recipe, seating=dataclasses.replace(self.recipe.seating, **changes))
        vars(task)["backend"] = self.backend
        if task.recipe.seating.team != self.recipe.seating.team:
            with closing(task.recipe()) as env:
                task.observation_space, task.action_space = env.observation_space, env.action_space
                task.whole_observation_space, task.masked = env.unwrapped.observation_space, gives_masks(env)
        return task

    def _open_for_trial(self) -> Batch:
        if self.vector is not None:
            return open_vector(self.vector, self.name, self.max_items)
        return SyncBatch(self.recipe, 1, self.name)

    def note_on_unread(self) -> str:
        """What to tell the user of any parts of the observation that are left out without their asking."""
        parts = ", ".join(f"{name!r} (a {type(space).__name__})" for name, space in self._unread.items())
        return parts and (
            f"The policy will not see {parts} in the observations of {self.name}, since no network can read that. If "
            "the task depends on it, turn it into numbers with one of `wrappers`. If not, obs_keys chooses the parts "
            "without this warning."
        )

    def make(self, render_mode: str | None = None) -> gym.Env:
        """One environment as training sees it."""
        env = self.recipe(render_mode)
        set_on(env, self.changes.values, self.name)
        return env

    def check_changes(self, values: Values) -> bool:
        """Try what `set_env` is given on a spare, so that a mistake reaches none of the copies in use.

        Gives whether any value is a new one.
        """
        if self.roster:
            raise UsageError("set_env does not reach games. Start another run with other env_args and init_from.")
        if self.vector is not None:
            check_vector_changes(self.vector, values, self.name)
            return True
        if self.backend in ("envpool", "ale"):
            raise UsageError(f"set_env cannot reach environments that backend={self.backend!r} keeps outside Python.")
        if self._spare is None:
            self._spare = self.recipe()
        before = {key: copy.copy(getattr(owners(self._spare, key, self.name)[0], key)) for key in values}
        set_on(self._spare, values, self.name)
        if self._native and {self.backend, self.evaluation_backend} & {"native"}:
            params = getattr(self._native(1), "params", None)
            if fixed := [name for name in values if params is None or name not in params.values()]:
                raise UsageError(
                    f"{self.name} runs as compiled code, in which {fixed[0]!r} is fixed. To set it, start the run "
                    "with backend='sync'."
                )
            params.changed(values)  # type: ignore[union-attr]
        return not all(same(value, self.changes.values.get(key, before[key])) for key, value in values.items())

    def close(self) -> None:
        if self._spare is not None:
            self._spare.close()
            self._spare = None

    @cached_property
    def backend(self) -> str:
        """What steps the training environments. `auto` chooses among backends that give the same task."""
        wanted, source = self.settings.backend, self.recipe.source
        if self.vector is not None:
            return "sync"
        not_ale = ale.obstacle(source, self.settings) if isinstance(source, EnvSpec) else "it needs a game's id"
        not_ale = "it takes no wrappers" if self.settings.wrappers else not_ale
        if wanted == "auto":
            if self._native is not None:
                return "native"
            return "ale" if not not_ale else "process" if workers_pay(self.recipe, self._rollout_steps) else "sync"
        if wanted == "native" and self._native is None:
            raise UsageError(
                f"backend='native' cannot step {self.name}. It has CartPole, Acrobot, Pendulum, both MountainCars and "
                "the two NoVel tasks, by id and with no env_args or wrappers, and the maze. It takes a class from "
                "compiled_env that has no wrappers, no step or reset of its own, and the same params in every copy. "
                "Use backend='auto'."
            )
        if wanted == "ale" and not_ale:
            raise UsageError(f"backend='ale' cannot step {self.name}: {not_ale}. Use backend='auto'.")
        if wanted == "ray":
            require("ray", "ray")
        return wanted

    @property
    def is_compiled(self) -> bool:
        """Whether kernels could step it, whichever backend was asked for."""
        return self._native is not None

    @property
    def evaluation_backend(self) -> str:
        """What steps evaluation's environments, which are too few and too brief to pay for workers."""
        return self.local().backend if self.settings.backend in ("auto", "process", "ray") else self.backend

    def open(self, size: int, evaluation: bool = False) -> Batch:
        """A batch of `size` environments, unless the backend fixes another number: see its `size`.

        One for evaluation starts no workers. It is `independent`, except from EnvPool or a vector environment.
        """
        return self.changes.follow(self._open(size, evaluation), for_training=not evaluation)

    def open_resumable(self, size: int) -> Resumable:
        return self.changes.follow(resumable(self._open(size, evaluation=False)))

    def _open(self, size: int, evaluation: bool) -> Batch:
        source: Any = self.recipe.source
        if self.vector is not None:
            return open_vector(self.vector, self.name, self.max_items)
        recipe = dataclasses.replace(self.recipe, for_training=not evaluation)
        watch = partial(self._sharing.watch, self.recipe) if size > 1 else unwatched
        match self.evaluation_backend if evaluation else self.backend:
            case "native":
                assert self._native is not None
                return self._native(size)
            case "ale":
                return ale.AleBatch(source, self.settings, size)
            case "envpool":
                size = min(size, EVALUATION_ENVS) if evaluation else size
                return PoolBatch(source, size, self.settings.workers or cores())
            case "process":
                return ProcessBatch(recipe, size, self.observation_space, self.action_space, watch)
            case "ray":
                from tropism.envs.backends.ray import RayBatch

                return RayBatch(recipe, size, watch).journal
        return SyncBatch(recipe, size, self.name, watch=watch)

    def stale_copies(self) -> StaleCopies | None:
        """A watch on what the environment reads from the user's program, if training's copies cannot see that."""
        if self.backend not in ("process", "ray"):
            return StaleCopies(self.name, "compiled code", self._compiled_from) if self._compiled_from else None
        source = self.recipe.source
        maker = [source.entry_point, source.kwargs] if isinstance(source, EnvSpec) else source
        roots = [*self.kinds, (self.name, maker), ("env_args", self.settings.env_args), *self._compiled_from]
        return StaleCopies(self.name, f'other processes (backend="{self.backend}")', roots)

    def with_settings(self, source: Source, settings: Settings) -> "Task":
        """The task of the same source under other settings. No environment is built unless they would change it."""
        if any(getattr(settings, name) != getattr(self.settings, name) for name in _SHAPING):
            return Task(source, settings, self.recipe.seating.opponents, settings.env_args == self.settings.env_args)
        task = self._under(_common(settings))
        task._rollout_steps = _steps_unattended(settings)
        return task

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_spare": None, "compiled": None, "_compiled_from": []}

    def local(self) -> "Task":
        """The same task on the fastest backend that starts no workers, for use inside a worker."""
        return self._under(self.settings.model_copy(update={"backend": "auto", "workers": 1}))

    def _under(self, settings: Settings) -> "Task":
        task = copy.copy(self)
        task.settings, task.recipe = settings, dataclasses.replace(self.recipe, settings=settings)
        vars(task).pop("backend", None)
        return task

    def _resolve(self, source: Any) -> EnvSpec | Factory:
        settings = self.settings
        if isinstance(source, VectorEnv):
            given = [name for name in ("env_args", "wrappers", "max_episode_steps") if getattr(settings, name)]
            if settings.backend not in ("auto", "sync"):
                given.append(f"backend={settings.backend!r}")
            self._refuse(given, "a vector environment, which is already made. Pass an id or a function instead")
            return _no_single_environment
        if settings.backend == "envpool":
            if not isinstance(source, str):
                raise UsageError("backend='envpool' has its own environments, so it needs an id.")
            if settings.wrappers:
                raise UsageError("wrappers cannot apply to backend='envpool', whose environments are not Python's.")
            self._refuse([], "backend='envpool', which prepares its own images. Set them through env_args")
            return Pools(source, settings.env_args, settings.max_episode_steps)
        if game := find_game(source):
            return game
        if isinstance(source, str):
            if mario.matches(source):
                return mario.spec(source)
            return atari.spec(source, settings) if atari.matches(source) else portable(look_up(source))
        if isinstance(source, gym.Env):
            raise UsageError(
                "Training needs several environments, and this is one that is already made. Pass its id, or a function "
                f"that makes a new one each time, such as `lambda: {type(source.unwrapped).__name__}()`."
            )
        if not callable(source):
            raise UsageError(
                "The environment must be an id, a function that makes one or a gymnasium.vector.VectorEnv, "
                f"not a {type(source).__name__}."
            )
        return source

    def _refuse(self, given: list[str], target: str) -> None:
        """Refuse the settings named, and any of the pixel pipeline's."""
        if given := given + pixels.requested(self.settings):
            raise UsageError(f"{', '.join(given)} cannot apply to {target}.")

    @property
    def _native(self) -> Callable[[int], Batch] | None:
        """What opens a native batch of a given size, if there is one that is the same as this task."""
        spec, limit = self.recipe.source, self.max_episode_steps
        if self._compiled:
            return partial(self._compiled, limit=limit)
        is_reshaped = self.settings.wrappers or pixels.requested(self.settings)
        if not isinstance(spec, EnvSpec) or spec.additional_wrappers or is_reshaped:
            return None
        if spec.entry_point == _MAZE:
            return lambda size: self.recipe().get_wrapper_attr("batch")(size, limit)
        if spec.kwargs or self.settings.env_args or str(spec.entry_point) not in _COMPILED:
            return None
        from tropism.envs.backends.compiled import open_classic  # Numba is slow to import

        spaces = self.observation_space, self.action_space
        return partial(open_classic, _COMPILED[str(spec.entry_point)], self.name, spaces, limit=limit)


def _common(settings: Settings) -> Settings:
    """Only the common settings are kept: a learner's own class would bring PyTorch into every worker."""
    common = {name: value for name, value in settings if name in Settings.model_fields}
    return Settings.model_construct(**common | {"opponents": settings.stored_opponents})


def _steps_unattended(settings: Settings) -> int:
    """How many steps workers could take by themselves. They can only act for a policy on the fused path."""
    return getattr(settings, "rollout_steps", 1) if settings.fused else 1


def _no_single_environment(**_: Any) -> gym.Env:
    raise UsageError(
        "This needs single environments, which a vector environment cannot give. Pass an id or a function."
    )


def _name(source: Any) -> str:
    source = getattr(source, "func", source)  # of a partial
    name = getattr(source, "__name__", type(source).__name__)
    return "the environment" if name == "<lambda>" else name
