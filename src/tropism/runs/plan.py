"""Everything that is settled, and can still be refused, before a run starts or goes on."""

import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from gymnasium import Space

from tropism import storage
from tropism.envs.soundness import refuse_unsound
from tropism.envs.task import Task
from tropism.errors import FormatError, UsageError, suggest
from tropism.learners.cem import CEMSettings
from tropism.learners.gradient_settings import OffPolicySettings
from tropism.learners.protocol import BONUS_WEIGHTS, Learner
from tropism.learners.registry import LEARNERS, Algo, find_learner, name_of
from tropism.policy import Policy, check_fit
from tropism.policy.files import MODULE_NAMES
from tropism.policy.fit import Spaces, check_spaces
from tropism.runs import defaults, game_plans, saved
from tropism.runs.config import Config, ConfigFile, Objects
from tropism.runs.counters import RunCounters
from tropism.runs.folder import Folder
from tropism.runs.footprint import check_memory
from tropism.runs.horizon import seconds_used
from tropism.runs.isolation import Sandbox
from tropism.runs.layout import CONFIG, POLICY
from tropism.runs.named_modules import make_module, open_policy
from tropism.runs.opponents import make_task
from tropism.runs.validation import validate
from tropism.seeding import derive
from tropism.settings import MODULES, UNLIMITED, Settings, idle_without_a_bonus
from tropism.settings.policy import PolicySettings
from tropism.spaces import rebuild

MOVABLE = ("checkpoint_every", "device", "threads", "workers", "worker_timeout", "ray_address")
"""The settings, besides `steps`, that `resume` takes: those that belong to a machine."""
_EDITABLE: tuple[str, ...] = (*MOVABLE, "steps", "minutes", "schedule_stages", "stop_at", "eval_every", "eval_episodes")
_EDITABLE += ("skipped_steps",)
_EDITABLE += ("snapshots", "init_from", "target_kl", *MODULES)  # a module's code may move, but its weights must fit


@dataclass(frozen=True)
class Plan:
    config: Config
    learner: type[Learner]
    task: Task
    objects: Objects
    start: Policy | None = None  # the policy that `init_from` names
    checkpoint: dict[str, Any] | None = None
    observation_space: Space | None = None  # that the checkpoint was trained on
    suited: Mapping[str, Any] = field(default_factory=dict)  # the settings that a new run chose for its task

    def evaluation_task(self) -> Task | None:
        """None where there is nothing to evaluate on: a ready vector environment cannot be made again."""
        settings, env = self.config.settings, self.objects.eval_env
        if env is not None:
            task = make_task(env, settings.model_copy(update={"backend": "auto"}))
            if (task.roster and task.roster[:2]) != (self.task.roster and self.task.roster[:2]):
                raise UsageError("eval_env must have the same agents as the environment that is trained on.")
            if task.num_envs is not None:
                raise UsageError("eval_env must be an id or a function that makes one environment.")
            return task
        if self.task.num_envs is None:
            return self.task
        if settings.eval_every or settings.stop_at is not None:
            raise UsageError("To evaluate a run on a vector environment, pass eval_env=, an id or a function.")
        return None


def plan_new(
    algo: Algo,
    env: Any,
    given: Mapping[str, Any],
    config: saved.PathLike | None,
    objects: Objects,
    by_name: bool = True,
) -> Plan:
    """Unless `by_name`, no preset for one task applies."""
    resolve = partial(defaults.resolve, by_name=by_name)
    path = None if config is None else Path(config).expanduser()
    handed_over, inherited = objects, dict[str, Any]()
    given = {**given, **dict.fromkeys(set(MODULES) & set(objects.given()))}  # a module wins over a file's name for one
    settings, task = resolve(algo, env, given, path, objects=objects.given())
    game_plans.refuse_unfit(name_of(algo), settings, task, objects)
    objects = _with_named_modules(objects, settings, task)
    start = _start(settings, objects)
    if start is not None:  # its architecture and preprocessing come with it, in place of the presets'
        inherited = {name: getattr(start.settings, name) for name in PolicySettings.model_fields}
        if start.observer.items:  # the new task may need more
            del inherited["max_items"]
        elif task.max_items:  # it was trained without them
            inherited["max_items"] = 0
        inherited |= saved.preprocessing(start, env, wrappers_given=bool(settings.wrappers) or "wrappers" in given)
        inherited |= start.notes.get(MODULE_NAMES, {})
        settings, task = resolve(algo, env, given, path, inherited, objects.given(), _has_own_memory(start))
        objects = _with_named_modules(objects, settings, task)
        check_fit(start, task)
        if task.vector is None and "wrappers" not in given:
            saved.refuse_if_unwrapped(start, dict(task.kinds))
    elif objects.network is not None:
        trial = _trial_policy(settings, task, objects)
        if _has_own_memory(trial):
            settings, task = resolve(algo, env, given, path, objects=objects.given(), own_memory=True)
        settings = settings.model_copy(update={"outputs": trial.settings.outputs})
    if task.max_items and given.get("max_items") is None:
        room = defaults.enough_items(settings, task, start.settings.max_items if start else None, objects.eval_env)
        settings, task = settings.model_copy(update={"max_items": room}), task.padded_to(room)
    if settings.stop_at is not None and settings.eval_every == 0:
        raise UsageError("stop_at is judged by evaluation, which eval_every=0 turns off.")
    check_memory(settings, task, objects)
    refuse_unsound(task)
    if note := task.note_on_unread():
        warnings.warn(note, stacklevel=1)
    if idle := idle_without_a_bonus(settings, given):
        warnings.warn(f"Without curiosity (icm, rnd or e3b), setting {', '.join(idle)} has no effect.", stacklevel=1)
    needed = _object_keywords(handed_over, env=not task.env_id, wrappers=any(map(callable, settings.wrappers)))
    needed += ("opponents",) if settings.stored_opponents != settings.opponents else ()
    told = {*given, *inherited, *(ConfigFile.read(path).values if path else ())}
    unusual = settings.model_dump(
        exclude_defaults=True, exclude=told | {"backend", *["steps"] * bool(settings.minutes)}
    )
    suited = {name: getattr(settings, name) for name in unusual}
    planned = Config(name_of(algo), task.env_id, settings, needed)
    return Plan(planned, find_learner(algo), task, objects, start, suited=suited)


def plan_resume(
    folder: Folder, algo: Algo | None, env: Any, steps: Any, changes: Mapping[str, Any], objects: Objects
) -> Plan:
    for name in changes.keys() - {*MOVABLE, *MODULES, "wrappers", "opponents", "max_items", "minutes"}:
        raise UsageError(
            f"A resumed run keeps its settings, so {name} cannot be given.{suggest(name, MOVABLE)} Only steps, "
            f"minutes, max_items, {', '.join(MOVABLE)} can. To train on with others, start a new run with init_from."
        )
    path = folder.path / CONFIG
    before = Config.read(path)
    if before.settings.ray_address and "ray_address" not in changes:
        raise UsageError(
            f"This run used the Ray cluster at {before.settings.ray_address}. A cluster can run code here, so Tropism "
            "joins none that a file names: give ray_address again."
        )
    learner = _same_learner(before.algo, algo, folder.path)
    config = Config.read(path, learner, **changes, **({} if steps is None else {"steps": steps}))
    if config.settings.stored_opponents != before.settings.stored_opponents:
        raise UsageError(f"This run has opponents={before.settings.opponents}. For others, use init_from.")
    _check_objects(config, env, objects, changes)
    if "wrappers" not in changes:
        saved.refuse_code_from(folder.path, *config.settings.wrappers)
    # A replay stays in the file until it has a place to be read into, so that it is never held twice.
    replay = "agent/learner/replay/data/" if isinstance(config.settings, OffPolicySettings) else None
    checkpoint = folder.load_checkpoint(deferred=replay)
    if checkpoint:
        _check_edits(config, checkpoint["config"], path)
    if more := changes.get("minutes") and config.settings.minutes:
        whole = more + seconds_used(checkpoint["horizon"] if checkpoint else None) / 60
        timed = {"minutes": whole, "schedule_stages": ()} | ({"steps": UNLIMITED} if steps is None else {})
        config = replace(config, settings=config.settings.model_copy(update=timed))
    if steps is not None or more:
        counters = RunCounters.restored(checkpoint["tally"]) if checkpoint else RunCounters(before.settings.spent_steps)
        config = _extend(config, before.settings.steps, counters)
    source = saved.trusted(config.env, config.settings.env_args, folder.path) if env is None else env
    task = make_task(source, config.settings)
    saved.refuse_code_from(folder.path, *(getattr(config.settings, name) for name in {*MODULES} - {*objects.given()}))
    objects = _with_named_modules(objects, config.settings, task)
    check_memory(config.settings, task, objects, resumed=True)
    if not checkpoint:
        return Plan(config, learner, task, objects, _start(config.settings, objects))
    trained = _trained_spaces(checkpoint, folder.path) or Spaces(task.observation_space, task.action_space)
    check_spaces(trained, task, config.settings.image_layout)
    return Plan(config, learner, task, objects, None, checkpoint, trained.observation_space)


def _trained_spaces(checkpoint: dict[str, Any], folder: Path) -> Spaces | None:
    """A checkpoint of format 1 does not hold them, but the policy beside it does."""
    described = checkpoint["agent"]["spaces"]
    if described is None and (folder / POLICY).is_file():
        with suppress(FormatError):  # resuming writes a damaged policy again
            policy = storage.load(folder / POLICY, "policy")
            described = policy["observation_space"], policy["action_space"]
    return Spaces(*map(rebuild, described)) if described else None


def _same_learner(name: str, given: Algo | None, folder: Path) -> type[Learner]:
    """The learner that a run was started with: handed over again, perhaps from another module, or found by its name."""
    if given is not None:
        if re.split("[:.]", name_of(given))[-1] != re.split("[:.]", name)[-1]:
            raise UsageError(f"This run was trained by {name}, and cannot go on with {name_of(given)}. Use init_from.")
        return find_learner(given)
    saved.refuse_code_from(folder, name)
    try:
        return find_learner(name)
    except UsageError as error:
        raise UsageError(f"{error} In Python, you can hand the class over again: resume(..., algo=...).") from None


def _start(settings: Settings, objects: Objects) -> Policy | None:
    if settings.init_from is None:
        return None
    return open_policy(saved.policy_file(settings.init_from), objects.encoder, objects.network)


def _with_named_modules(objects: Objects, settings: Settings, task: Task) -> Objects:
    spaces = task.observation_space, task.action_space
    names = {keyword: getattr(settings, keyword) for keyword in MODULES if getattr(objects, keyword) is None}
    made: Any = {keyword: make_module(keyword, name, spaces, settings.seed) for keyword, name in names.items() if name}
    return replace(objects, **made)


def _trial_policy(settings: Settings, task: Task, objects: Objects) -> Policy:
    """It shows what a user's network returns, and whether it has a memory, on which defaults depend."""
    sandbox = Sandbox(derive(settings.seed, "trial"), torch.device("cpu"))
    sandbox.expect(True, objects.modules())
    with sandbox.entered(threads=1):
        return Policy(
            task.observation_space, task.action_space, settings, encoder=objects.encoder, network=objects.network
        )


def _has_own_memory(policy: Policy) -> bool:
    return policy.recurrent and policy.memory.core is None


def _object_keywords(objects: Objects, env: bool, wrappers: bool) -> tuple[str, ...]:
    names = ["env"] if env else []
    names += objects.given()
    if wrappers:
        names.append("wrappers")
    return tuple(names)


def _check_objects(config: Config, env: Any, objects: Objects, changes: Mapping[str, Any]) -> None:
    given = _object_keywords(objects, env=env is not None, wrappers="wrappers" in changes)
    given += ("opponents",) if "opponents" in changes and "opponents" in config.objects else ()
    named = [keyword for keyword in MODULES if getattr(config.settings, keyword)]
    if missing := [f"{name}=" for name in config.objects if name not in (*given, *named)]:
        raise UsageError(
            f"This run was given {', '.join(missing)} in Python, and objects are not saved. "
            "Hand them over again to tropism.resume."
        )
    if extra := [f"{name}=" for name in given if name not in (*config.objects, *named, "env", "eval_env", "wrappers")]:
        raise UsageError(f"This run was started without {', '.join(extra)}, so it cannot go on with it.")


def _extend(config: Config, horizon: int, counters: RunCounters) -> Config:
    """A run that has met its mark ended there, so any step beyond is a later horizon, and drops the mark."""
    settings, reached = config.settings, counters.reached(config.settings.stop_at)
    if reached and settings.steps > counters.steps:
        return replace(config, settings=settings.model_copy(update={"stop_at": None}))
    if settings.steps > horizon and settings.schedule_stages:  # its schedules now follow its steps
        return replace(config, settings=settings.model_copy(update={"schedule_stages": ()}))
    if settings.steps < horizon and not settings.minutes:
        raise UsageError(
            f"steps is the whole run's length, and can only grow: {settings.steps:,} is short of the saved horizon, "
            f"{horizon:,}. The run has taken {counters.steps:,}."
        )
    return config


def _check_edits(config: Config, written: dict[str, Any], path: Path) -> None:
    """Each edit of `config.yaml` is either applied or refused, and none is ignored.

    Rates and weights may be edited, say after a divergence. What shapes the state, or is part of it, may not.
    """
    now = {"algo": config.algo, **config.stored()}
    before, room = written.get("max_items", 0), config.settings.max_items
    if (before or 0) > (room or 0) or (before == 0 and room != 0):
        raise UsageError(f"This run has max_items={before}, and cannot go on with {room}: only one above 0 can grow.")
    for name, value in written.items():
        if name in (*_EDITABLE, "max_items") or now.get(name, value) == value:
            continue
        found = f"{path} has {name}: {now[name]}, but the checkpoint was trained with {value}."
        if not (isinstance(value, float) and isinstance(now[name], float)):
            raise FormatError(f"{found} Restore it.")
        if reason := _why_fixed(name, config):
            raise FormatError(f"{found} {reason} Restore it, or start a new run with init_from.")


def checked_changes(config: Config, learner: Learner, now: Settings, given: Mapping[str, Any]) -> dict[str, Any]:
    """What `run.set` is given, as settings hold it. Whatever would not take effect is refused."""
    known = [name for name in getattr(learner, "adjustable", ()) if name in type(now).model_fields]
    for name in given:
        if name not in known:
            can = f"It can set {', '.join(known)}." if known else "Its learner lists none as `adjustable`."
            raise UsageError(f"A run of {config.algo} cannot set {name}.{suggest(name, known)} {can}")
        if config.algo in LEARNERS and (reason := _why_fixed(name, config)):
            raise UsageError(f"{name} cannot be set. {reason}")
    changed = validate(type(learner), dict(now) | dict(given))
    if "core_lr" in given and not learner.policy.recurrent:
        raise UsageError("This policy has no core, so setting core_lr would have no effect.")
    if idle := [] if changed.curiosity else [name for name in given if name in BONUS_WEIGHTS]:
        raise UsageError(f"Without curiosity, setting {', '.join(idle)} would have no effect.")
    return {name: getattr(changed, name) for name in given}


def _why_fixed(name: str, config: Config) -> str | None:
    """Why an edit of this number would not take effect, if it would not."""
    settings = config.settings
    ours = [group for group in type(settings).__mro__ if group.__module__.startswith("tropism.")]
    if not any(name in getattr(group, "model_fields", ()) for group in ours):
        return f"The state that {config.algo} saved may hold the old value, as an optimiser's does."
    if (
        name == "initial_std"
        or (name == "temperature" and getattr(settings, "learn_temperature", False))
        or (name == "sigma" and isinstance(settings, CEMSettings))
    ):
        return "That is only a starting value, and the checkpoint holds what has been learned since."
    if name in ("lr", "core_lr") and "optimizer" in config.objects:
        return "Your optimizer= has a rate of its own, which is the one to change."
    return None
