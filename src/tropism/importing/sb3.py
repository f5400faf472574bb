"""`import_sb3`: a Stable-Baselines3 model as an ordinary policy."""

import warnings
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any, Literal

import numpy as np
from gymnasium.spaces import Box

from tropism.envs.task import Task
from tropism.errors import UsageError, suggest
from tropism.experience.evaluation import evaluate
from tropism.importing.sb3_actor import Actor, read_actor, refuse
from tropism.importing.sb3_files import NO_STATISTICS, Model, Statistics, read_model, read_statistics, reading
from tropism.importing.sb3_policy import architecture, build_policy
from tropism.importing.sb3_task import blank_frame, find_task, is_image, was_converted
from tropism.policy import Policy, save_policy
from tropism.runs import saved
from tropism.runs.config import Config
from tropism.runs.folder import Folder
from tropism.runs.isolation import Sandbox
from tropism.runs.layout import POLICY
from tropism.runs.paths import RelativePaths
from tropism.runs.validation import validate_common
from tropism.spaces import Observations

_TASK_SETTINGS: tuple[str, ...] = ("env_args", "wrappers", "obs_keys", "max_episode_steps")
_TASK_SETTINGS += ("action_repeat", "greyscale", "crop", "image_size")
_KIND = "a Stable-Baselines3 model"
_EPISODES = 10
_ON_POLICY = ("ppo", "ars")  # whose files always show whether there was a VecNormalize
_SAY_WHICH = (
    "Give the file from `VecNormalize.save` as --vec-normalize (in Python, vec_normalize=), or --no-vec-normalize "
    "(vec_normalize=False) if observations were not normalised"
)


def import_sb3(
    model: saved.PathLike,
    env: Any,
    *,
    out: saved.PathLike | None = None,
    vec_normalize: saved.PathLike | Literal[False] | None = None,
    **settings: Any,
) -> Policy:
    """The policy that acts as a Stable-Baselines3 model's `predict(deterministic=True)` does, on raw observations.

    `model` is the zip, from which no code is run. `env` is an id or a function, without Stable-Baselines3's vector
    wrappers: a frame stack is found from the shapes, and `vec_normalize` is the file from `VecNormalize.save`, or False
    if observations were not normalised. Other keywords shape the environment as in training: `env_args`, `wrappers`,
    `obs_keys`, `max_episode_steps` and the pixel settings. `out` names a folder to keep the policy in.
    """
    for name in settings.keys() - _TASK_SETTINGS:
        raise UsageError(
            f"Importing takes no {name}.{suggest(name, _TASK_SETTINGS)} The model brings its network and its frame "
            f"stack, and only the environment's settings can be given: {', '.join(_TASK_SETTINGS)}."
        )
    folder = None if out is None else _unused_folder(_path(out, "out"))
    source = read_model(_path(model, "model"))
    is_file = vec_normalize is not None and vec_normalize is not False
    statistics = read_statistics(_path(vec_normalize, "vec_normalize")) if is_file else NO_STATISTICS
    with reading(source.path, _KIND):
        actor = read_actor(source)
    found, task = find_task(source, actor.cnns, env, settings)
    if actor.masked and not task.masked:
        refuse(source, f"it was trained with action masks, and {task.name} gives none. Give the wrapper that adds them")
    with reading(source.path, _KIND):
        if vec_normalize is None and _shows_vec_normalize(source, actor, task):
            refuse(source, f"it was trained behind VecNormalize, whose statistics it does not hold. {_SAY_WHICH}")
        if statistics.mean and source.last_obs and not source.last_original_obs and actor.learner in _ON_POLICY:
            refuse(source, "it was trained without VecNormalize, so those statistics are another model's")
        _check_statistics(source, actor, statistics, task)
        if blank := blank_frame(source, actor.cnns, statistics, task):
            found["blank_frame"] = blank
        settled = validate_common(found | architecture(source, actor, statistics))
        policy = build_policy(source, actor, statistics, settled, task)
    task = task.with_settings(env, settled)

    relative = RelativePaths.note(env, settled, None)
    saved.note_origin(policy, Config(actor.learner, task.env_id, settled, relative_paths=relative), task)
    policy.notes |= {"steps": source.steps} | ({"masked": True} if actor.masked else {})
    if vec_normalize is None and actor.learner not in _ON_POLICY:
        _warn_if_worse(policy, source, task)
    if actor.sde_std is not None:
        warnings.warn("Greedy actions carry over exactly, but gSDE's noise becomes plain Gaussian noise.", stacklevel=2)
    if folder:
        folder.make()
        save_policy(policy, folder.path / POLICY)
    return policy


def _path(given: Any, name: str) -> Path:
    try:
        return Path(given).expanduser()
    except TypeError:
        raise UsageError(f"{name} must be a path, not a {type(given).__name__}. Save it, and give the file.") from None


def _unused_folder(path: Path) -> Folder:
    folder = Folder(path)
    try:
        folder.refuse_if_used()
    except UsageError as error:
        raise UsageError(f"{path} is taken, and nothing is overwritten. Choose a new folder.") from error
    return folder


def _shows_vec_normalize(model: Model, actor: Actor, task: Task) -> bool:
    """A model keeps the last observation that it was given, and behind a VecNormalize the original of one.

    Off-policy algorithms keep an "original" in any case. Without a VecNormalize, it is like the other.
    """
    if actor.learner in _ON_POLICY and model.last_original_obs:
        return True
    leaves, seen = Observations(task.observation_space).leaves, Observations(model.observation_space).leaves
    if any(was_converted(leaf, seen[path]) for path, leaf in leaves.items()):
        return True
    for path in model.last_original_obs.keys() & model.last_obs.keys():  # `load` with an environment drops the latter
        original, last, leaf = model.last_original_obs[path], model.last_obs[path], leaves[path]
        if last.shape != original.shape or last.dtype != original.dtype:
            return True
        if isinstance(leaf, Box) and last.shape[1:] == leaf.shape:
            was_inside, is_inside = (((leaf.low <= obs) & (obs <= leaf.high)).all() for obs in (original, last))
            if was_inside and not is_inside:
                return True
    return False


def _warn_if_worse(policy: Policy, model: Model, task: Task) -> None:
    """Where the file cannot show a VecNormalize, the score may."""
    if len(model.returns) < _EPISODES or policy.observer.images or not policy.observer.numbers:
        return
    if task.max_episode_steps is None or task.vector is not None:  # an episode might never end
        return
    with Sandbox.to_play(policy, 0).entered(threads=1):
        score, before = float(np.median(evaluate(policy, task, _EPISODES, 0).returns)), model.returns[-_EPISODES:]
    if score < min(before) - pstdev(before):
        warnings.warn(
            f"The policy scores {score:.4g} here, and scored {fmean(before):.4g} at the end of its training. It may "
            f"have had other wrappers, or a VecNormalize, which its file cannot show. {_SAY_WHICH}.",
            stacklevel=3,
        )


def _check_statistics(model: Model, actor: Actor, statistics: Statistics, task: Task) -> None:
    seen, leaves = Observations(model.observation_space).leaves, Observations(task.observation_space).leaves
    for path in leaves.keys() - statistics.mean.keys():
        if was_converted(leaves[path], seen[path]):
            refuse(model, f"it took {path} as {seen[path]}, and {task.name} gives bytes. Give the wrapper between them")
    for path, mean in statistics.mean.items():
        if path in actor.cnns or (path in seen and is_image(seen[path])):
            refuse(model, f"VecNormalize standardised each pixel of {path}, and the built-in encoder does not")
        is_of_a_frame = path in seen and np.tile(mean, task.settings.frame_stack).shape == leaves[path].shape
        if not isinstance(seen.get(path), Box) or not (mean.shape == seen[path].shape or is_of_a_frame):
            raise UsageError(
                f"These statistics are another model's: they have the shape {mean.shape} at {path}, and {model.path} "
                f"observes {model.observation_space}."
            )
