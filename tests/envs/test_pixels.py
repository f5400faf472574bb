import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple
from pydantic import ValidationError

from tropism.envs.pixels import image_layout, preprocess
from tropism.envs.task import Task
from tropism.errors import UsageError
from tropism.settings import Settings

GAME = {"action_repeat": 4, "greyscale": True, "image_size": 84, "frame_stack": 4}


def image(*shape, dtype=np.uint8):
    return Box(0, 255 if dtype == np.uint8 else 1, shape, dtype)


class Film(gym.Env):
    """Shows `draw(frame number)`, pays 1 a frame and ends at frame `length`."""

    action_space = Discrete(2)

    def __init__(self, space, draw=None, length=1000):
        self.observation_space, self.length = space, length
        self.draw = draw or (lambda frame: np.full(space.shape, frame, space.dtype))

    def reset(self, *, seed=None, options=None):
        self.frame = 0
        return self.draw(0), {}

    def step(self, action):
        self.frame += 1
        return self.draw(self.frame), 1.0, self.frame == self.length, False, {}


@pytest.mark.parametrize(
    ("space", "layout"),
    [
        (image(3, 64, 64), "chw"),
        (image(64, 64, 3), "hwc"),
        (image(64, 64), "hw"),
        (image(7, 7, 20), "hwc"),
        (image(20, 7, 7), "chw"),
        (image(210, 160, 3), "hwc"),
        (image(3, 960, 720), "chw"),
        (image(3, 64, 3), None),
        (image(3, 3, 2), None),
        (image(5, 5), None),
        (image(128), None),
        (Box(-np.inf, np.inf, (30, 20)), None),
        (Discrete(3), None),
    ],
)
def test_the_layout_is_detected(space, layout):
    assert image_layout(space) == layout


def test_the_layout_can_be_stated():
    assert [image_layout(image(7, 7, 20), stated) for stated in ("chw", "hwc", "flat")] == ["chw", "hwc", None]


def test_by_default_images_are_left_alone():
    env = Film(image(210, 160, 3))
    assert preprocess(env, Settings()) is env


@pytest.mark.parametrize("space", [image(96, 120, 3), image(3, 96, 120), image(96, 120), image(96, 96, 3, dtype=float)])
def test_a_game_becomes_four_grey_frames_in_its_own_dtype(space):
    env = preprocess(Film(space, lambda frame: np.ones(space.shape, space.dtype)), Settings(**GAME))
    assert (env.observation_space.shape, env.observation_space.dtype) == ((4, 84, 84), space.dtype)
    for obs in env.reset()[0], env.step(0)[0]:
        assert obs.dtype == space.dtype
        np.testing.assert_allclose(obs, np.ones((4, 84, 84)), rtol=1e-6)


def test_the_stack_is_oldest_first_and_forgets_the_last_episode():
    env = preprocess(Film(image(16, 16)), Settings(action_repeat=4, frame_stack=3))
    seen = [env.reset()[0], *(env.step(0)[0] for _ in range(3)), env.reset()[0]]
    assert [obs[:, 0, 0].tolist() for obs in seen] == [[0, 0, 0], [0, 0, 4], [0, 4, 8], [4, 8, 12], [0, 0, 0]]


def test_a_repeat_keeps_the_last_two_frames_of_a_reused_screen():
    screen = np.zeros((16, 16), np.uint8)

    def flicker(frame):
        screen[:] = 0
        screen[0, frame] = 255
        return screen

    env = preprocess(Film(image(16, 16), flicker), Settings(action_repeat=4))
    env.reset()
    assert np.flatnonzero(env.step(0)[0]).tolist() == [3, 4]


def test_a_repeat_sums_rewards_and_stops_at_the_ending():
    env = preprocess(Film(image(16, 16), length=6), Settings(action_repeat=4))
    env.reset()
    assert [(obs.max(), *rest[:2]) for obs, *rest in (env.step(0), env.step(0))] == [(4, 4.0, False), (6, 2.0, True)]


def test_the_crop_comes_before_a_resize_that_averages():
    picture = np.full((20, 40), 255, np.uint8)
    picture[4:, :32] = np.tile([0, 0, 0, 200], (16, 8))
    env = preprocess(Film(image(20, 40), lambda _: picture), Settings(crop=(4, 0, 0, 8), image_size=(16, 8)))
    np.testing.assert_array_equal(env.reset()[0], np.full((1, 16, 8), 50))


def test_nested_pictures_are_resized_and_symbols_and_vectors_are_only_stacked():
    space = Dict(view=Tuple([image(32, 32, 3), image(7, 7, 20)]), speed=Box(-9, 9, (2,)))
    space.seed(0)
    sample = space.sample()
    env = preprocess(Film(space, lambda _: sample), Settings(greyscale=True, image_size=16, frame_stack=2))
    env.reset()
    obs = env.step(0)[0]
    assert obs in env.observation_space
    assert obs["view"][0].shape == (2, 16, 16)
    np.testing.assert_array_equal(obs["view"][1][20:], sample["view"][1].transpose(2, 0, 1))
    np.testing.assert_array_equal(obs["speed"], np.tile(sample["speed"], 2))


def test_a_policy_of_an_earlier_format_has_only_its_images_stacked():
    space = Dict(view=image(16, 16), speed=Box(-9, 9, (2,)))
    stacked = preprocess(Film(space), Settings(frame_stack=2, observer_version=2)).observation_space
    assert (stacked["view"].shape, stacked["speed"].shape) == ((2, 16, 16), (2,))


@pytest.mark.parametrize(("fill", "before"), [("first", [1, -1]), ("zeros", [0, 0])])
def test_vectors_are_stacked_oldest_first_and_forget_the_last_episode(fill, before):
    film = Film(Box(-9, 9, (2,)), lambda frame: np.float32([frame + 1, -frame - 1]))
    env = preprocess(film, Settings(frame_stack=3, frame_fill=fill))
    seen = [obs.tolist() for obs in (env.reset()[0], *(env.step(0)[0] for _ in range(3)), env.reset()[0])]
    assert seen[0] == seen[4] == [*before, *before, 1, -1]
    assert seen[1:4] == [[*before, 1, -1, 2, -2], [1, -1, 2, -2, 3, -3], [2, -2, 3, -3, 4, -4]]


@pytest.mark.parametrize("fill", ["first", "zeros"])
def test_every_kind_of_part_is_stacked_but_for_a_mask(fill):
    parts = {"cell": Discrete(3, start=2), "bits": MultiBinary(2), "table": Box(1, 2, (16, 8)), "one": Box(1, 2, ())}
    space = Dict(parts | {"action_mask": MultiBinary(2), "view": image(16, 16)}, seed=0)
    env = preprocess(Film(space, lambda _: space.sample()), Settings(frame_stack=2, frame_fill=fill))
    obs = env.reset()[0]
    assert obs in env.observation_space
    shapes = {"cell": (2,), "bits": (4,), "table": (256,), "one": (2,), "action_mask": (2,), "view": (2, 16, 16)}
    assert {key: part.shape for key, part in obs.items()} == shapes
    assert obs["view"][0].any() == (fill == "first")


def test_a_stated_layout_holds_for_the_output_too():
    env = preprocess(Film(image(7, 9, 20)), Settings(frame_stack=2, image_layout="hwc"))
    assert env.reset()[0].shape == env.observation_space.shape == (7, 9, 40)


def test_a_time_limit_counts_agent_steps():
    env = Task(lambda: Film(image(16, 16)), Settings(action_repeat=4, max_episode_steps=3)).make()
    env.reset()
    assert [env.step(0)[3] for _ in range(3)] == [False, False, True]


@pytest.mark.parametrize(
    ("space", "settings", "message"),
    [
        (Box(0, 1, (4,)), {"greyscale": True}, "greyscale needs images"),
        (Box(0, 1, (4,)), {"frame_fill": "zeros"}, "needs a frame_stack"),
        (image(7, 7, 20), {"image_size": 84}, "image_size needs a picture"),
        (image(16, 16), {"crop": (8, 8, 0, 0)}, "leaves nothing"),
        (image(8, 8, 2), {"frame_stack": 4}, "Set image_layout"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(space, settings, message):
    with pytest.raises(UsageError, match=message):
        preprocess(Film(space), Settings(**settings))


@pytest.mark.parametrize("settings", [{"crop": (1, 2)}, {"image_size": (1, 2, 3)}, {"image_size": 0}])
def test_malformed_sizes_are_refused(settings):
    with pytest.raises(ValidationError):
        Settings(**settings)
