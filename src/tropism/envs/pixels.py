"""Which observations are images, and the pipeline that prepares them (Mnih et al. 2015) where the environment runs."""

from typing import Any, Literal, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Tuple

from tropism import headroom
from tropism.actions import MASK_KEYS
from tropism.envs.batch import flatten_exactly
from tropism.envs.stacks import VectorFrames
from tropism.errors import UsageError, require
from tropism.settings import PixelSettings
from tropism.spaces import Obs, Observations

Layout = Literal["chw", "hwc", "hw"]

_SMALLEST_GRID = 5  # a smaller board gains nothing from convolution
_SMALLEST_PLANE = 16  # a smaller matrix is more often a table of features than a picture
_PICTURE_CHANNELS = 4  # more channels than RGBA hold symbols, which blending would corrupt
_NEVER_STACKED = (*MASK_KEYS, "achieved_goal", "desired_goal")  # masks and hindsight read these as they are


def image_layout(space: gym.Space, setting: str = "auto") -> Layout | None:
    """Where one observation leaf has its channels, or None if it should be treated as a vector."""
    if not isinstance(space, Box) or setting == "flat":
        return None
    if len(space.shape) == 2:
        intensities = space.low.min() >= 0 and space.high.max() <= 255
        return "hw" if intensities and min(space.shape) >= _SMALLEST_PLANE else None
    if len(space.shape) != 3:
        return None
    if setting != "auto":
        return "chw" if setting == "chw" else "hwc"
    if space.dtype is not None and space.dtype.kind == "f" and not space.is_bounded():
        return None  # measurements in unknown units, which need the vector normaliser
    first, middle, last = space.shape
    square = middle >= _SMALLEST_GRID and middle in (first, last)
    channels_last = first == middle if square else last <= first
    if min(middle, first if channels_last else last) < _SMALLEST_GRID:
        return None
    return "hwc" if channels_last else "chw"


def refuse_contradicted_layout(path: str, space: gym.Space, setting: str) -> None:
    """Refuse a stated layout that leaves the picture a few pixels wide, where the other one would not."""
    shape = space.shape or ()
    if isinstance(space, Box) and len(shape) == 3 and setting in ("chw", "hwc"):
        channels, side, other = (shape[0], shape[2], "hwc") if setting == "chw" else (shape[2], shape[0], "chw")
        if side <= _PICTURE_CHANNELS and min(channels, shape[1]) >= _SMALLEST_PLANE:
            raise UsageError(
                f"image_layout={setting!r} would read the {shape} image at {path} as {channels} channels of a picture "
                f"{side} pixels across. It says where the environment has its channels, which looks like {other!r}."
            )


def requested(settings: PixelSettings) -> list[str]:
    """The names of the pipeline's settings that are switched on."""
    return [name for name, field in PixelSettings.model_fields.items() if getattr(settings, name) != field.default]


def preprocess(env: gym.Env, settings: PixelSettings) -> gym.Env:
    """The environment as the agent sees it. Put any limit on agent steps around the result."""
    return Pixels(env, settings) if requested(settings) else env


class _Frames:
    """The pipeline of one image leaf. It gives its channels first, oldest frame first, unless told they come last."""

    def __init__(self, path: str, space: Box, layout: Layout, settings: PixelSettings, channels_last: bool) -> None:
        self.layout, self.channels_last, self.depth = layout, channels_last, settings.frame_stack
        self.fill = settings.frame_fill
        height, width, channels = self._hwc(space.low).shape
        self.picture = channels <= _PICTURE_CHANNELS and space.dtype in (np.uint8, np.float32, np.float64)
        self.grey = self.picture and settings.greyscale and channels == 3
        self.size = settings.image_size if self.picture else None
        top, bottom, left, right = settings.crop if self.picture and settings.crop else (0, 0, 0, 0)
        if top + bottom >= height or left + right >= width:
            raise UsageError(f"crop={settings.crop} leaves nothing of the {height}x{width} image at {path}.")
        self.window = slice(top, height - bottom), slice(left, width - right)

        sides = self.size or (height - top - bottom, width - left - right)
        stacked = self.depth * (1 if self.grey else channels)
        shape = (*sides, stacked) if channels_last else (stacked, *sides)
        asked: dict[str, object] = {"frame_stack": self.depth} if self.depth > 1 else {}
        asked |= {"image_size": self.size} if self.size else {}
        if asked:  # the stack, and its space's two bounds and two masks
            needed = stacked * sides[0] * sides[1] * (3 * space.dtype.itemsize + 2)
            given = " and ".join(f"{name}={value}" for name, value in asked.items())
            headroom.ensure(needed, f"With {given}, one environment", f"Lower {' or '.join(asked)}.")
        self.space = Box(np.full(shape, space.low.min()), np.full(shape, space.high.max()), dtype=space.dtype.type)
        self.stack = np.zeros((stacked, *sides), space.dtype)

    def _hwc(self, image: np.ndarray) -> np.ndarray:
        return image.transpose(1, 2, 0) if self.layout == "chw" else np.atleast_3d(image)

    def _convert(self, image: np.ndarray) -> np.ndarray:
        frame = self._hwc(image)[self.window]
        if self.grey or self.size:
            cv2 = require("cv2", "pixels")
            frame = frame.astype(np.float32) if frame.dtype == np.float64 else frame
            if self.grey:
                frame = cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)
            if self.size:
                frame = cv2.resize(frame, self.size[::-1], interpolation=cv2.INTER_AREA)
        return np.atleast_3d(frame).transpose(2, 0, 1)

    def push(self, image: np.ndarray, first: bool) -> np.ndarray:
        """Add a frame and return the stack."""
        frame = self._convert(image)
        if first:
            older = [frame if self.fill == "first" else np.zeros_like(frame)] * (self.depth - 1)
        else:
            older = [self.stack[len(frame) :]]
        self.stack = np.concatenate([*older, frame], dtype=self.stack.dtype)
        return (self.stack.transpose(1, 2, 0) if self.channels_last else self.stack).copy()


class Pixels(gym.Wrapper):
    """Action repeat, greyscale, crop, area resize and frame stack, for every image in an observation. Its other
    parts are only stacked.

    Images keep their dtype. Those that hold symbols are stacked, but never blended, cropped or resized. For the
    frames that an action repeat passes over, the environment's class may have a cheaper `step_unseen`, whose
    observation may be slow to read and lasts only until the next call.
    """

    def __init__(self, env: gym.Env, settings: PixelSettings) -> None:
        super().__init__(env)
        stated = getattr(settings, "image_layout", "auto")
        self._repeat = settings.action_repeat
        self._step_unseen = env.step_unseen if hasattr(type(env), "step_unseen") else env.step  # type: ignore[attr-defined]
        self._observations = Observations(env.observation_space)
        self._frames = {
            path: _Frames(path, leaf, layout, settings, channels_last=stated == "hwc")
            for path, leaf in self._observations.plain.items()
            if (layout := image_layout(leaf, stated))
        }
        self._stacks = self._frames | self._vector_stacks(settings, stated)
        self._check(settings, stated)
        leaves = self._observations.leaves | {path: frames.space for path, frames in self._stacks.items()}
        leaves |= {path: padded.space for path, padded in self._observations.sets.items()}
        self.observation_space = _space(self._observations.nest(leaves))
        if fps := env.metadata.get("render_fps"):
            self.metadata = {**env.metadata, "render_fps": fps / self._repeat}

    def _vector_stacks(self, settings: PixelSettings, stated: str) -> dict[str, VectorFrames]:
        only_images = self._frames and getattr(settings, "observer_version", 3) < 3  # as such a policy was trained
        if settings.frame_stack == 1 or only_images:
            return {}
        for path, padded in self._observations.sets.items():
            raise UsageError(
                f"frame_stack cannot stack the {type(padded.space).__name__} at {path}. For memory, give core='gru'."
            )
        stacks, blanks = {}, self._blanks(settings)
        for path, leaf in self._observations.plain.items():
            if path not in self._frames and not any(key in _NEVER_STACKED for key in self._observations.routes[path]):
                stacks[path] = VectorFrames(leaf, settings.frame_stack, settings.frame_fill, blanks.get(path))
                if image_layout(stacks[path].space, stated):  # a table has grown to the size of a picture
                    stacks[path].flatten()
        return stacks

    def _blanks(self, settings: PixelSettings) -> dict[str, np.ndarray]:
        """`blank_frame`, leaf by leaf."""
        if not settings.blank_frame:
            return {}
        leaves = self._observations.by_name()
        sizes = {path: int(np.prod(leaf.shape)) for path, leaf in leaves.items() if path not in self._frames}
        if len(settings.blank_frame) != sum(sizes.values()) or settings.frame_fill != "zeros":
            raise UsageError(f"blank_frame needs frame_fill='zeros', and a frame's {sum(sizes.values())} numbers.")
        return dict(zip(sizes, np.split(np.array(settings.blank_frame), np.cumsum([*sizes.values()]))))

    def _check(self, settings: PixelSettings, stated: str) -> None:
        if settings.frame_fill != "first" and settings.frame_stack == 1:
            raise UsageError(f"frame_fill={settings.frame_fill!r} needs a frame_stack above 1.")
        usable = ["frame_stack", "frame_fill", "blank_frame"] if self._stacks else []
        usable += ["action_repeat"] if self._frames else []
        idle = [name for name in requested(settings) if name not in usable]
        if idle and not any(frames.picture for frames in self._frames.values()):
            needs = f"a picture (uint8 or float, at most {_PICTURE_CHANNELS} channels)" if self._frames else "images"
            defaults = ", ".join(f"{name}={PixelSettings.model_fields[name].default}" for name in idle)
            raise UsageError(
                f"{idle[0]} needs {needs}, but the observation space is {self.env.observation_space}. Set {defaults}."
            )
        for path, frames in self._frames.items():
            if stated == "auto" and image_layout(frames.space) == "hwc":
                raise UsageError(
                    f"The image at {path} would come out as {frames.space.shape}, where it is unclear which axis holds "
                    "the channels. Set image_layout to where the environment has them."
                )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        return self._observe(self._flatten(obs), first=True), info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        total, previous = 0.0, None
        for left in reversed(range(self._repeat)):
            obs, reward, terminated, truncated, info = self._step_unseen(action) if left > 1 else self.env.step(action)
            total += float(reward)
            if terminated or truncated:
                break
            if left == 1:
                previous = self._flatten(obs)  # a copy: emulators draw every frame into one array
        flat = self._flatten(obs)
        if previous is not None:
            for path, frames in self._frames.items():
                if frames.picture:
                    np.maximum(flat[path], previous[path], out=flat[path])
        return self._observe(flat, first=False), total, terminated, truncated, info

    def _flatten(self, obs: Any) -> Obs:
        """A Sequence or a Graph passes through as it is."""
        sets = {path: padded.part_of(obs) for path, padded in self._observations.sets.items()}
        return flatten_exactly(self._observations, obs, with_sets=False) | sets

    def _observe(self, flat: Obs, first: bool) -> Any:
        stacks = {path: frames.push(flat[path], first) for path, frames in self._stacks.items()}
        return self._observations.nest(flat | stacks)


def _space(nested: Any) -> gym.Space:
    if isinstance(nested, dict):
        return Dict([(key, _space(child)) for key, child in nested.items()])
    return Tuple([_space(child) for child in nested]) if isinstance(nested, tuple) else nested
