"""Where a new run's settings are settled: the order of their sources, and each rule that suits a default to a task."""

import math
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from gymnasium.spaces import Discrete, flatdim

from tropism.actions import Actions
from tropism.envs.action_range import find_action_range
from tropism.envs.once import without_repeats
from tropism.envs.pixels import image_layout, requested
from tropism.envs.task import Task
from tropism.errors import UsageError
from tropism.experience.hindsight import has_goals
from tropism.learners.a2c import A2CSettings
from tropism.learners.dqn import DQNSettings
from tropism.learners.es import ESSettings
from tropism.learners.gradient_settings import GradientSettings, OffPolicySettings
from tropism.learners.ppo import PPOSettings
from tropism.learners.registry import Algo, find_learner, name_of
from tropism.learners.sac import SACSettings
from tropism.runs import game_plans, gpu_defaults, presets
from tropism.runs.config import ConfigFile, merge
from tropism.runs.opponents import make_task
from tropism.runs.survey import seconds_per_step
from tropism.runs.validation import validate
from tropism.settings import MODULES, UNLIMITED, Settings
from tropism.spaces import Observations

_LONG_RUN = 1_000_000  # steps
_PATIENT = {"num_envs": 8, "rollout_steps": 512, "minibatch_size": 256, "epochs": 10, "lr": 6e-4}
"""Small, quick updates settle for the first skill that they find. A long run can afford larger and slower ones. These
go together, so none applies if one of them is chosen."""
_THOROUGH = {"epochs": 12, "recompute_advantages": True}
_THOROUGH_LAYERS = {"activation": "relu", "layer_norm": True, "critic_hidden": (128, 128)}
"""Where steps cost more than updates, a short run gets more from each with stronger networks, and by leaning on the
critic."""
_LONG_EPISODES = range(501, 2049)  # time limits that the usual rollout covers little of, and a longer one can cover
_FEWEST_ITERATIONS = 25  # that a run must have left, if its rollouts are made longer
_TIMED_ITERATIONS = 40  # that a run of `minutes` has at the least
_SMALL_TASK = 10  # numbers in an observation and an action together
_SHORT_SAC_RUN = 100_000
"""Steps. In more, LunarLanderContinuous scores 232 to 279 with 64 units, and 264 to 280 with 128."""
_FEW_ACTIONS = 6  # dimensions, up to which a falling entropy gains up to 3%. With Ant's 8 it gains nothing
_FEW_COMBINATIONS = 256
_LARGE_TASK = 256  # numbers in an observation
_TYPICAL_ITEMS = 4  # of a Sequence or a Graph, in that count
_LARGEST_BOARD = 32 * 32  # cells
_MOST_SYMBOLS = 32


def resolve(
    algo: Algo,
    env: Any,
    given: Mapping[str, Any],
    path: Path | None = None,
    inherited: Mapping[str, Any] | None = None,
    objects: tuple[str, ...] = (),
    own_memory: bool = False,
    by_name: bool = True,
) -> tuple[Settings, Task]:
    """A new run's settings and task.

    Later wins: the defaults that suit the task, presets, what `init_from` brings, the file at `path`, `given`.
    `objects` are the keywords that hold the user's own modules and the like, and with `own_memory` its network has one.
    Unless `by_name`, no preset for one task applies.
    """
    env_id = env if isinstance(env, str) else None
    arguments = given.get("env_args")
    if env_id and "tropism/Track" in env_id and isinstance(arguments, dict) and "xml" in arguments:
        from tropism.muscles.tasks.models import as_text  # an `MjSpec` can be neither stored nor sent to a worker

        given = {**given, "env_args": arguments | {"xml": as_text(arguments["xml"])}}
    file = ConfigFile.read(path) if path else ConfigFile()
    if "format" in file.header and (file.header.get("env") != env_id or "env_args" in given):
        for name in (
            "backend",
            "action_range",
            "joint_actions",
            "old_readings",
            "max_items",
            "game_kind",
        ):  # they were chosen for another task
            file.values.pop(name, None)
    if "format" not in file.header and file.values.get("normalize_obs"):
        file.values.setdefault("normalize_module_obs", True)
    if given.get("normalize_obs"):
        given = {"normalize_module_obs": True, **given}
    if "format" in file.header and "init_from" in given and not file.values.get("critic_warmup"):
        file.values.pop("critic_warmup", None)  # that run had no trained policy to protect
    if "format" in file.header and {"steps", "minutes"} & set(given):  # a budget of its own
        for name in ("schedule_stages", "spent_steps", "skipped_steps", *["steps"] * ("minutes" in given)):
            file.values.pop(name, None)
    origins = {name: origin for name, origin in file.origins.items() if name not in given}
    model, done_once = find_learner(algo).Settings, dict[str, Any]()

    def settle(facts: Mapping[str, Any], suited: Mapping[str, Any]) -> Settings:
        tuned = [{name: v for name, v in it.items() if name in model.model_fields} for it in presets.matching(facts)]
        return validate(algo, merge([suited, *tuned, done_once, inherited or {}, file.values, given]), origins)

    # Defaults and presets depend on traits, and traits on settings: first drafts are enough to find them.
    stated = merge([inherited or {}, file.values, given])
    objects += tuple(keyword for keyword in MODULES if stated.get(keyword) not in (None, "none", "None"))
    own_modules = bool(set(MODULES) & set(objects))
    facts = {
        "algo": name_of(algo),
        "env": env_id.rpartition(":")[2] if env_id and by_name else None,
        "own_modules": own_modules,
    }
    draft = settle(facts, {})
    done_once |= without_repeats(env, draft, stated={*(inherited or ()), *file.values, *given})
    if done_once:
        draft = settle(facts, {})
    task = make_task(env, draft)
    says_how_to_read = own_modules or "cnn" in {*given, *file.values}
    suited = {} if says_how_to_read else _board_layout(task)
    second_draft = settle(facts, suited)
    found = Traits(second_draft, task, frozenset(), objects)
    facts |= {"recurrent": own_memory or second_draft.core != "none", "curiosity": second_draft.curiosity}
    facts |= {"images": found.images, "continuous": found.continuous, **(task.facts if by_name else {})}
    fixed = {} if task.num_envs is None else {"num_envs": task.num_envs}  # a vector environment has its own size
    chosen = frozenset(merge([*presets.matching(facts), file.values, fixed, given]))
    usual = merge([{name: field.default for name, field in model.model_fields.items()}, *presets.matching(facts)])
    on_gpu = gpu_defaults.grown(settle(facts, suited), usual, task, {*file.values, *given}, own_modules)
    is_timed = second_draft.minutes is not None
    if is_timed:
        chosen -= {"steps"} - {*file.values, *given}  # a preset's steps were for a run with no clock
        timed = settle(facts, suited)
        done_once |= _for_the_time(Traits(timed, task, chosen, objects), timed, task)
    done_once |= on_gpu
    if rules := [rule for kind, rule in _RULES.items() if issubclass(model, kind)]:
        found = Traits(settle(facts, suited), task, chosen, objects, own_memory)
        suited |= merge(rule(found) for rule in rules)
    if task.roster and len(task.roster.learners) > 1:
        suited |= game_plans.suited_to_game(settle(facts, suited), task, found.images)
    has_one_policy = not task.roster or len(task.roster.teams) == 1
    if "action_range" not in chosen and not inherited and has_one_policy and draft.observer_version > 2:
        suited["action_range"] = find_action_range(task)
    settings = settle(facts, suited)
    if settings.spent_steps >= settings.steps and not is_timed:
        raise UsageError(f"spent_steps is {settings.spent_steps:,}, which leaves none of the {settings.steps:,} steps.")
    if fixed and "num_envs" not in given:
        settings = validate(algo, dict(settings) | fixed)
    settings = settings.model_copy(update={"game_kind": settings.game_kind or suited.get("game_kind")})
    settings = settings.model_copy(update={"max_items": task.settings.max_items})  # which a task finds for itself
    if settings != draft:
        task = task.with_settings(env, settings)
    unlimited = {"steps": UNLIMITED} if is_timed and "steps" not in chosen else {}
    return settings.model_copy(update={"backend": task.backend} | unlimited), task


def enough_items(settings: Settings, task: Task, start: int | None, eval_env: Any) -> int:
    """The `max_items` that also suits the policy that a run starts from, and any `eval_env`."""
    if not task.max_items:
        return 0
    unsettled = settings.model_copy(update={"max_items": None, "backend": "auto"})
    return max(task.max_items, start or 0, 0 if eval_env is None else Task(eval_env, unsettled).max_items)


class Traits:
    """What defaults may depend on: what a task is, and never what it is called."""

    def __init__(
        self, settings: Settings, task: Task, chosen: frozenset[str], objects: tuple[str, ...], own_memory: bool = False
    ) -> None:
        observations, actions = Observations(task.observation_space, _TYPICAL_ITEMS), Actions(task.action_space)
        leaves = observations.leaves.values()
        images = [path for path, leaf in observations.plain.items() if image_layout(leaf, settings.image_layout)]
        vectors = [leaf for path, leaf in observations.leaves.items() if path not in images]
        self.observations = sum(map(flatdim, vectors))  # the numbers in one, without any images
        self.actions = actions.width  # Box dimensions, or logits
        self.combinations = math.prod(actions.groups) if actions.choices > 1 and not actions.dimensions else 0
        self.continuous = actions.continuous  # whether the actions are all Box dimensions
        self.is_bounded = bool(actions.bounded.all())  # in every one of those
        self.discrete = not actions.dimensions
        self.has_goals = has_goals(task.observation_space)
        self.time_limit = task.max_episode_steps
        self.images = bool(images)
        photos = [] if task.num_envs or task.roster else [observations.plain[path] for path in images]
        self.photo_side = max((_photo_side(each, settings) for each in photos), default=0)
        self.sets = bool(observations.sets)  # whether there is a Sequence or a Graph
        # Observations and actions are all whole numbers or categories, with no pictures.
        self.symbolic = not (self.images or actions.dimensions or any(leaf.dtype.kind == "f" for leaf in leaves))
        self.tabular = isinstance(task.observation_space, Discrete) and settings.core == "none"
        self.looks_far = getattr(settings, "gamma", 0) > 0.99
        self.warm_start = settings.init_from is not None
        self.is_small = self.observations + self.actions <= _SMALL_TASK and not self.images
        self.steps = settings.steps - settings.spent_steps  # of the run. With `minutes`, it is an estimate
        self.unbounded_layers = settings.activation != "tanh" and not settings.layer_norm and settings.core == "none"
        self.is_compiled = task.is_compiled
        # One agent learns from the reward alone, and the policy reads the present as a vector.
        remembers = own_memory or settings.core != "none"
        self.is_plain = not (task.roster or settings.curiosity or self.images or self.sets or remembers)
        self.chosen = chosen  # the settings that the user or a preset gave
        self.objects = objects  # the keywords that hold the user's own modules and the like


def _photo_side(image: Any, settings: Settings) -> int:
    """The longer side of one grey or colour picture that a pipeline could still work on. 0 for any other image."""
    layout = image_layout(image, settings.image_layout)
    channels = {"hw": 1, "chw": image.shape[0], "hwc": image.shape[-1]}[layout or "hw"]
    return max(image.shape) if channels in (1, 3) and image.dtype.name == "uint8" and not requested(settings) else 0


def off_policy_step_seconds(task: Traits) -> float:
    """What SAC's or DQN's updates add to a step, roughly."""
    return 1e-2 if task.images else 1.5e-4 if task.discrete else 5e-4 if task.is_small else 2e-3


def _for_the_time(traits: Traits, settings: Settings, task: Task) -> dict[str, Any]:
    """The steps that `minutes` will hold, and iterations that are short enough for schedules and for ending on time."""
    learning = (
        off_policy_step_seconds(traits) if isinstance(settings, OffPolicySettings) else 1e-3 * traits.images + 1e-5
    )
    steps = max(int(60 * (settings.minutes or 0) / (seconds_per_step(task) + learning)), 1)
    suited: dict[str, Any] = {"steps": settings.spent_steps + steps}
    most = max(steps // _TIMED_ITERATIONS, 1)
    if isinstance(settings, GradientSettings) and settings.num_envs * settings.rollout_steps > most:
        num_envs = min(settings.num_envs, max(most // 16, 1))
        suited |= {"num_envs": num_envs, "rollout_steps": max(most // num_envs, 1)}
    if isinstance(settings, OffPolicySettings) and steps < 10 * settings.warmup_steps:
        suited["warmup_steps"] = steps // 10
    return suited


def _board_layout(task: Task) -> dict[str, Any]:
    """A small board of symbols is read as a vector.

    As a picture, a code of 5 in a space that goes to 255 would be all but black, and each step would cost far more.
    """
    observations = Observations(task.observation_space)
    images = {path: leaf for path, leaf in observations.plain.items() if image_layout(leaf)}
    if not images or requested(task.settings) or not all(map(_is_small_and_whole, images.values())):
        return {}
    greatest = max(leaf.high.max() for leaf in images.values())
    if greatest >= _MOST_SYMBOLS and task.num_envs is None:  # MiniGrid declares 255, and uses 10
        with suppress(Exception), closing(task.make()) as env:  # training will meet any fault, and say where
            first = observations.flatten_plain(env.reset(seed=0)[0])
            greatest = max(first[path].max() for path in images) or greatest  # all black may yet be a picture
    return {"image_layout": "flat"} if greatest < _MOST_SYMBOLS else {}


def _is_small_and_whole(image: Any) -> bool:
    height, width = image.shape[:2] if image_layout(image) == "hwc" else image.shape[-2:]
    return image.dtype.kind in "biu" and height * width <= _LARGEST_BOARD


def _warm_up(task: Traits, longest: int = 20_000) -> dict[str, Any]:
    """A fresh critic's advice would wreck a trained policy."""
    return {"critic_warmup": min(task.steps // 5, longest)} if task.warm_start else {}


def _off_policy(task: Traits) -> dict[str, Any]:
    return _warm_up(task, longest=5_000) | {"gamma": _discount(task, share=1 / 4)}


def _discount(task: Traits, share: float) -> float:
    """The `gamma` that looks this share of an episode ahead, within 20 to 100 steps. Less is learnt sooner."""
    ahead = share * task.time_limit if task.time_limit else 100
    return round(1 - 1 / min(max(ahead, 20), 100), 3)


def _ppo(task: Traits) -> dict[str, Any]:
    suited: dict[str, Any] = {}
    if task.symbolic:  # where states recur exactly, early luck makes a policy sure before it has seen the rest
        suited["entropy_weight"] = 0.03
    if task.tabular:  # a table of values can be exact, so lean on it, and less on the luck of later steps
        suited["gae_lambda"] = 0.8
    if task.continuous:  # a choice among few can matter only at the very end, but steering shows its worth soon
        suited["gamma"] = _discount(task, share=1 / 2)
    if task.steps >= _LONG_RUN and not task.chosen & _PATIENT.keys():
        if task.continuous and task.steps >= 4 * _LONG_RUN:  # or the noise dies out, and a late slip is never mended
            suited["entropy_weight"] = 0.005
        return suited | _PATIENT
    return _thorough(task) | suited | _whole_episodes(task)


def _thorough(task: Traits) -> dict[str, Any]:
    own_sizes = task.chosen & {"epochs", "hidden", *_THOROUGH_LAYERS}
    if (
        task.is_compiled
        or task.tabular
        or task.warm_start
        or own_sizes
        or "critic" in task.objects
        or not task.is_plain
    ):
        return {}
    lr = min(max(1.5e-3 * math.sqrt(50_000 / max(task.steps, 1)), 6e-4), 1.5e-3)  # few updates must each go further
    leaning = {} if task.looks_far else {"gae_lambda": 0.85}  # Swimmer scores 345 with it, and 359 without
    return _THOROUGH | _THOROUGH_LAYERS | leaning | {"lr": round(lr, 4)}


def _whole_episodes(task: Traits) -> dict[str, int]:
    """Environments that run to their time limit keep in step, so a short rollout shows one phase of the episode.

    Each update would then fit that phase and forget the others.
    """
    limit, num_envs = task.time_limit or 0, 2
    if limit not in _LONG_EPISODES or task.images or task.chosen & {"num_envs", "rollout_steps"}:
        return {}
    long_enough = task.steps >= _FEWEST_ITERATIONS * num_envs * limit
    return {"num_envs": num_envs, "rollout_steps": limit} if long_enough else {}


def _a2c(task: Traits) -> dict[str, Any]:
    """Nothing clips A2C's steps, and at the full rate their noise undoes a policy that is already good."""
    return {"lr": 5e-4} if task.warm_start else {}


def _sac(task: Traits) -> dict[str, Any]:
    suited: dict[str, Any] = {}
    if task.warm_start:  # the usual start would push a trained policy back towards noise
        suited["temperature"] = 0.005
    if task.sets or task.images or "encoder" in task.objects:
        suited["critic_batch_norm"] = False  # half of a batch passes no gradient back, so an encoder's features drift
    if "critic" in task.objects:  # it may have no normalisation, and then many updates make it overestimate
        suited |= {} if "hidden" in task.chosen else {"critic_hidden": (64, 64)}  # of what a memory adds to its values
        return suited | {"value_bins": 1, "updates_per_step": 1.0, "actor_every": 1, "minibatch_size": 256}
    small = task.is_small
    if not task.warm_start and not small:  # it must explore, or the policy commits to the first movement that pays
        suited |= {"warmup_steps": min(max(task.steps // 10, 500), 5_000), "pessimistic": None}
    is_usual = task.is_plain and not task.has_goals and task.actions <= _FEW_ACTIONS
    if is_usual and task.steps > _SHORT_SAC_RUN and not task.chosen & {"target_entropy", "learn_temperature"}:
        suited["entropy_fall"] = 1.5
    width = 64 if small and task.steps <= _SHORT_SAC_RUN else 128
    if "hidden" not in task.chosen:
        suited |= {"hidden": (width, width), "critic_hidden": (width, width, width)}
    return suited | {"target_entropy": -0.5 * task.actions, "updates_per_step": 1.0 if small else 2.0}


def _dqn(task: Traits) -> dict[str, Any]:
    suited: dict[str, Any] = {}
    if task.observations > _LARGE_TASK:  # an update is dear, and the run tends to be long
        suited |= {"updates_per_step": 0.25, "epsilon": 0.01}
    if 0 < task.combinations <= _FEW_COMBINATIONS and "network" not in task.objects:
        suited["joint_actions"] = True  # where advantages add up, no choice can be good only with another
    if task.warm_start:  # a good policy makes too few mistakes for a fresh critic to learn what they cost
        suited |= {"epsilon": 0.2, "epsilon_schedule": "constant"}
    if task.warm_start and task.unbounded_layers and not {"encoder", "network"} & set(task.objects):
        # An advantage is then a small difference between large activities, which a step at the full rate upsets.
        suited["policy_lr_share"] = 0.03
        suited |= {} if task.images else {"separate_value": True, "critic_hidden": (128, 128)}
    return suited


def _es(task: Traits) -> dict[str, Any]:
    """A set's encoder makes the network deep, and the usual noise and steps would scramble it."""
    return {"sigma": 0.05, "lr": 0.01} if task.sets else {}


_RULES: dict[type[Settings], Callable[[Traits], dict[str, Any]]] = {
    GradientSettings: _warm_up,
    OffPolicySettings: _off_policy,
    PPOSettings: _ppo,
    A2CSettings: _a2c,
    SACSettings: _sac,
    DQNSettings: _dqn,
    ESSettings: _es,
}
"""A learner gets the rules of every class that its settings derive from, and later ones win."""
