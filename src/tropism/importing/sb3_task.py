"""Finds the settings under which an environment gives what a Stable-Baselines3 model saw.

The file does not say which wrappers there were. A frame stack and a transposed image show in the shapes.
"""

import math
import warnings
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NoReturn

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from tropism.actions import DOUBTFUL_BOUND, Actions
from tropism.envs import atari
from tropism.envs.pixels import image_layout
from tropism.envs.task import Task
from tropism.errors import UsageError
from tropism.importing.sb3_actor import refuse
from tropism.importing.sb3_files import Model, Statistics
from tropism.policy.fit import Spaces, check_spaces
from tropism.runs.validation import validate_common
from tropism.spaces import Observations

_ATARI_SKIP = 4


def find_task(model: Model, images: Collection[str], env: Any, given: dict[str, Any]) -> tuple[dict[str, Any], Task]:
    """`given` and the settings that it needs beside it, with their task. `images` are the leaves that a CNN reads."""
    _refuse_unlike_spaces(model)
    seen = Observations(model.observation_space).leaves
    if isinstance(env, str) and atari.matches(env) and images and not given.get("wrappers"):
        given = _atari_wrapper(model, env, given) | {name: value for name, value in given.items() if name != "wrappers"}
    bare = Task(env, validate_common(given))
    leaves = Observations(bare.observation_space).leaves
    if leaves.keys() != seen.keys():
        _refuse_observations(model, bare)
    depth = _depth(seen, leaves)
    stack = {"frame_stack": depth, "frame_fill": "zeros"} if depth > 1 else {}
    is_flat = all(len(leaf.shape) < 2 for leaf in leaves.values())
    for layout in ("hwc", "chw", "auto") if images else ("auto" if is_flat else "flat",):
        with suppress(UsageError):  # a layout that makes no sense of these images
            settings = stack | {"image_layout": layout} | given
            task = bare.with_settings(env, validate_common(settings))
            if _gives(task, seen, images):
                break
    else:
        _refuse_observations(model, bare)
    check_spaces(Spaces(task.observation_space, model.action_space), task, task.settings.image_layout)
    if not all(_repeats_bounds(seen[path], leaves[path], depth) for path in seen):
        warnings.warn(
            f"The model observes {model.observation_space}, and {task.name} has other bounds: "
            f"{bare.observation_space}. If a wrapper rescaled observations in training, give it again.",
            stacklevel=3,
        )
    return settings, task


def _refuse_observations(model: Model, task: Task) -> NoReturn:
    refuse(
        model,
        f"it observes {model.observation_space}, and {task.name} gives {task.observation_space}, which no frame stack "
        "turns into that. Give the wrappers and env_args that it was trained with. If it had none, it mixes images "
        "and tables in a way that the built-in encoder cannot read",
    )


def _refuse_unlike_spaces(model: Model) -> None:
    for space in (model.action_space, *Observations(model.observation_space).leaves.values()):
        if isinstance(space, Discrete | MultiDiscrete) and np.any(space.start):
            refuse(model, f"{space} does not start at 0, which Stable-Baselines3 takes no notice of")
    if Actions(model.action_space).whole.any():
        refuse(model, f"its actions are whole numbers, in {model.action_space}, which `predict` does not round")


def _atari_wrapper(model: Model, env: str, given: dict[str, Any]) -> dict[str, Any]:
    """What `make_atari_env` does to a game, if the model's images are not the console's own."""
    size = (model.observation_space.shape or ())[1:]
    if len(size) != 2 or size[0] != size[1]:
        return {}
    skip = atari.spec(env, validate_common({})).kwargs.get("frameskip", 1)
    if skip != 1 and "action_repeat" not in given and "frameskip" not in given.get("env_args", {}):
        refuse(
            model,
            f"{env} skips frames, as AtariWrapper does, and the file does not say which of them did. Give "
            "--env-arg frameskip=1 if only the wrapper did, --action-repeat 1 if only the game did, or "
            f"--env-arg frameskip={skip} if both did, as they do by default",
        )
    return {"action_repeat": _ATARI_SKIP, "greyscale": True, "image_size": size, "wrappers": [atari.FireToStart]}


def _depth(seen: dict[str, Any], leaves: dict[str, Any]) -> int:
    """How many frames were stacked. A stack repeats the bounds, which another task's larger observations do not."""
    path = next(iter(seen))
    depth = math.prod(seen[path].shape) // math.prod(leaves[path].shape)
    return depth if all(_repeats_bounds(seen[path], leaves[path], depth) for path in seen) else 1


def _repeats_bounds(theirs: Any, leaf: Any, depth: int) -> bool:
    """As `VecFrameStack` does, each in turn, however "no bound" is written. Other stacks repeat a whole frame's."""
    if not isinstance(leaf, Box) or not isinstance(theirs, Box):
        return depth == 1
    if was_converted(leaf, theirs):
        return True
    own, other = (np.reshape([box.low, box.high], (2, -1)).astype(float) for box in (leaf, theirs))
    own, other = (bounds.clip(-DOUBTFUL_BOUND, DOUBTFUL_BOUND) for bounds in (np.repeat(own, depth, 1), other))
    return own.shape == other.shape and np.allclose(own, other)


def was_converted(leaf: Any, theirs: Any) -> bool:
    """Whether an image of bytes reached the model as floats, as it does through a VecNormalize."""
    return is_image(leaf) and theirs.dtype != leaf.dtype


def _gives(task: Task, seen: dict[str, Any], images: Collection[str]) -> bool:
    """Whether each leaf is the model's, or that with its channels last, and will be read as the model read it."""
    for path, leaf in Observations(task.observation_space).leaves.items():
        theirs, layout = seen[path], image_layout(leaf, task.settings.image_layout)
        if isinstance(leaf, Box) and isinstance(theirs, Box):
            is_transposed = leaf.shape != theirs.shape
            if is_transposed and not (is_image(leaf) and (leaf.shape[2], *leaf.shape[:2]) == theirs.shape):
                return False
            if is_image(theirs) and leaf.dtype != np.uint8:
                return False
            if layout != (("hwc" if is_transposed else "chw") if path in images else None):
                return False
        elif not _same_categories(leaf, theirs):
            return False
    return True


def _same_categories(first: Any, second: Any) -> bool:
    if isinstance(first, MultiBinary) and isinstance(second, MultiBinary):
        return first.shape == second.shape
    if isinstance(first, MultiDiscrete) and isinstance(second, MultiDiscrete):
        return np.array_equal(first.nvec, second.nvec) and not first.start.any()
    return isinstance(first, Discrete) and isinstance(second, Discrete) and (first.n, first.start) == (second.n, 0)


def is_image(space: Space) -> bool:
    """By Stable-Baselines3's rule, for what it transposes and divides by 255."""
    if not isinstance(space, Box) or len(space.shape) != 3 or space.dtype != np.uint8:
        return False
    return bool((space.low == 0).all() and (space.high == 255).all())


def blank_frame(model: Model, images: Collection[str], statistics: Statistics, task: Task) -> tuple[float, ...]:
    """A stack around a `VecNormalize` starts with standardised zeros, which are the means. Empty if it was inside."""
    seen, depth = Observations(model.observation_space).leaves, task.settings.frame_stack
    if depth == 1 or all(mean.shape == seen[path].shape for path, mean in statistics.mean.items()):
        return ()
    parts = []
    for path, leaf in Observations(task.observation_space).by_name().items():
        if path in statistics.mean and leaf.dtype.kind != "f":
            refuse(model, f"its stack of {path} held standardised values as {leaf.dtype}")
        if path not in images:
            parts.append(np.ravel(statistics.mean.get(path, np.zeros(math.prod(leaf.shape) // depth))))
    return tuple(np.concatenate(parts).tolist())
