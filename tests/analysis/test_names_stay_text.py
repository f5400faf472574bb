from html import escape

import gymnasium as gym
import numpy as np
import pytest

from tropism.analysis import write_page

MATHS = "a_$1_b_$2"


class Named(gym.Env):
    """Has an awkward name wherever the page shows one."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self):
        self.conditions, self.muscles, self.channels = [MATHS, "_rest", "左 <b>"], [MATHS], {MATHS: slice(0, 1)}

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), 0.0, True, False, {"activation": action}


@pytest.mark.filterwarnings("error:Glyph")
def test_the_page_shows_conditions_muscles_and_senses_as_typed(policy_for, tmp_path):
    env = Named()
    write_page(policy_for(env, core="none"), env, tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert all(f"&nbsp;{escape(name)}</span>" in page for name in env.conditions)
    assert f"Sense zeroed: {MATHS}" in page
