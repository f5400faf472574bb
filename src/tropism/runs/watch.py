"""Seeing a policy act: in a window, or as frames for a video."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from ctypes.util import find_library
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from tropism.envs.backends.sync import BorrowedBatch
from tropism.envs.task import Task
from tropism.errors import RunError, TropismError, UsageError, require
from tropism.experience.episodes import Move, Turn, acting_with, play
from tropism.experience.evaluation import plays_greedily
from tropism.policy import Policy
from tropism.policy.actors import Actor
from tropism.seeding import derive, episode_seeds, stream

LONGEST_EPISODE = 10_000
"""Steps shown of an episode that has no time limit."""
_FASTEST_GIF = 50  # frames a second; browsers slow down anything faster


def has_screen() -> bool:
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER")))


def check_screen(task: Task) -> None:
    if not has_screen():
        raise UsageError("There is no screen to open a window on. `tropism watch DIR --video FILE.mp4` needs none.")
    with _rendering(task, "human"):
        pass


def show(
    policy: Policy,
    task: Task,
    episodes: int = 1,
    seed: int = 0,
    *,
    greedy: bool | None = None,
    stop: Callable[[], bool] = lambda: False,
) -> None:
    """Play episodes in a window."""
    with _rendering(task, "human") as env:
        for _ in _play(policy, task, env, episodes, seed, greedy):
            if stop():
                return


def frames(
    policy: Policy, task: Task, episodes: int = 1, seed: int = 0, *, greedy: bool | None = None, every: int = 1
) -> Iterator[tuple[np.ndarray, float]]:
    """A uint8 [H, W, 3] picture of every `every`-th step of some episodes, and the frames a second it belongs at."""
    with _rendering(task, "rgb_array") as env:
        rate = (env.metadata.get("render_fps") or 30) / every
        filmed = _Filmed(env, every)
        for _ in _play(policy, task, filmed, episodes, seed, greedy):
            if filmed.failure:
                raise filmed.failure
            while filmed.pictures:
                frame = filmed.pictures.popleft()
                if frame.ndim != 3 or frame.shape[2] < 3:
                    raise UsageError(f"{task.name}'s render() must give an array of shape [height, width, 3].")
                yield frame[..., :3].astype(np.uint8), rate


def record(
    policy: Policy, task: Task, path: Path, episodes: int = 1, seed: int = 0, *, greedy: bool | None = None
) -> int:
    """Write an .mp4 or a .gif, and give the number of frames in it."""
    writers = {".mp4": _write_mp4, ".gif": _write_gif}
    if path.suffix.lower() not in writers:
        raise UsageError(f"A video's name must end in .mp4 or .gif, and {path.name} does not.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(frames(policy, task, episodes, seed, greedy=greedy)) as pictures:  # type: ignore[type-var]
            return writers[path.suffix.lower()](pictures, path)
    except OSError as error:
        raise RunError(f"Could not write {path}: {error}") from error


def _write_mp4(pictures: Iterator[tuple[np.ndarray, float]], path: Path) -> int:
    ffmpeg, (first, rate) = require("imageio_ffmpeg", "video"), next(pictures)
    margins = (0, first.shape[0] % 2), (0, first.shape[1] % 2), (0, 0)  # H.264 needs even sides
    first = np.pad(first, margins, "edge")
    path.touch()  # ffmpeg would report an unwritable file only as a broken pipe, if at all
    with closing(ffmpeg.write_frames(str(path.absolute()), first.shape[1::-1], fps=rate, macro_block_size=1)) as writer:
        writer.send(None)
        writer.send(first)
        return 1 + len([writer.send(np.pad(frame, margins, "edge")) for frame, _ in pictures])


def _write_gif(pictures: Iterator[tuple[np.ndarray, float]], path: Path) -> int:
    image, (first, rate) = require("PIL.Image", "video"), next(pictures)
    every = -int(-rate // _FASTEST_GIF)
    kept = [first, *(frame for frame, _ in islice(pictures, every - 1, None, every))]
    head, *rest = [image.fromarray(frame).quantize(method=image.Quantize.FASTOCTREE) for frame in kept]
    head.save(path, save_all=True, append_images=rest, duration=1000 * every / rate, loop=0)
    return len(kept)


def _play(policy: Policy, task: Task, env: gym.Env, episodes: int, seed: int, greedy: bool | None) -> Iterator[Move]:
    actor, seeds = Actor(policy, 1, fused=False), episode_seeds(derive(seed, "watch"), 0, np.arange(episodes))
    act = acting_with(actor, None if plays_greedily(policy, greedy) else stream(seed, "watch"))

    def act_alone(turn: Turn) -> tuple[np.ndarray, np.ndarray]:
        with actor.acting():  # only for the step, since the caller's code runs between steps
            return act(turn)

    limit = task.max_episode_steps or LONGEST_EPISODE
    batch = BorrowedBatch([env], task.name, max_items=policy.observer.observations.max_items)
    return play(batch, task.name, policy, act_alone, seeds, limit)


class _Filmed(gym.Wrapper):
    """Draws every `every`-th state that it passes through, an episode's first and last included."""

    def __init__(self, env: gym.Env, every: int) -> None:
        super().__init__(env)
        self.pictures: deque[np.ndarray] = deque()
        self.failure: Exception | None = None  # held back, or the batch would report it as a failure to step
        self._turns = cycle(range(every))

    def reset(self, **kwargs: Any) -> Any:
        return self._drawn(self.env.reset(**kwargs))

    def step(self, action: Any) -> Any:
        return self._drawn(self.env.step(action))

    def _drawn(self, result: Any) -> Any:
        if next(self._turns) == 0 and not self.failure:
            try:
                self.pictures.append(np.array(self.env.render()))
            except Exception as error:
                self.failure = error
        return result


@contextmanager
def _rendering(task: Task, mode: str) -> Iterator[gym.Env]:
    # Not the driver "dummy", which some environments take as an order to draw nothing.
    offscreen = {} if has_screen() else {"SDL_VIDEODRIVER": "offscreen", **_offscreen_gl()}
    added = {name: value for name, value in {**offscreen, "SDL_AUDIODRIVER": "dummy"}.items() if name not in os.environ}
    os.environ.update(added)
    env = None
    try:
        env = task.make(mode)
        if env.render_mode != mode or mode not in env.metadata.get("render_modes", ()):
            raise UsageError(f"{task.name} cannot be drawn: it has no render_mode {mode!r}.")
        if hasattr(env.unwrapped, "mujoco_renderer") and offscreen and "MUJOCO_GL" not in os.environ:
            raise UsageError(
                "With no screen, MuJoCo draws through OSMesa or EGL, and neither is installed. "
                "On Debian or Ubuntu: apt install libosmesa6."
            )
        yield env
    except gym.error.DependencyNotInstalled as error:
        raise UsageError(f"Drawing {task.name} needs the `video` extra, tropism[video]: {error}") from error
    except TropismError:
        raise
    except Exception as error:
        raise RunError(f"Drawing {task.name} raised {type(error).__name__}: {error}") from error
    finally:
        if env is not None:
            with suppress(Exception):  # a renderer that failed to open often fails to close, and hides the cause
                env.close()
        for name in added:
            del os.environ[name]


def _offscreen_gl() -> dict[str, str]:
    """Software rendering comes first, since EGL can be installed and still have no device."""
    for library in ("OSMesa", "EGL"):
        if find_library(library):
            return {"MUJOCO_GL": library.lower(), "PYOPENGL_PLATFORM": os.environ.get("MUJOCO_GL", library.lower())}
    return {}
