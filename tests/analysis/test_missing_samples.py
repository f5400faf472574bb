"""Gaps in the targets and in the rates, as the comparison and the page treat them."""

import gymnasium as gym
import numpy as np
import pytest

from tropism import analysis

pytest.importorskip("mujoco")

TIMES, SPEEDS = np.arange(41) / 50, (2, 3, 4)


def cycling(lost=()):
    paths = {str(k): [0.05, 0.4] + 0.05 * np.c_[np.cos(k * TIMES), np.sin(k * TIMES)] for k in SPEEDS}
    paths["3"][list(lost)] = np.nan
    return gym.make("tropism/Track-v1", kinematics=paths, rate=50)


def test_gaps_neither_weaken_the_controls_nor_count_as_data(policy_for):
    env = cycling([4, *range(20, 33)])
    recording = analysis.record(policy_for(env), env)
    rates = np.stack([np.c_[np.cos(k * TIMES[1:]), np.sin(k * TIMES[1:])] for k in SPEEDS])  # they follow the target
    rates[1, 19:32] = 50  # where the target is not known, so that no control could say
    assert analysis.compare_neurons(recording, rates).kinematics.ridge > 0.999

    rates = recording.hidden.astype(float)
    rates[0, 5:18, 0] = rates[2, 10, 3] = np.nan
    found = analysis.compare_neurons(recording, rates)
    assert found.model.procrustes > 0.999 and found.model.cca > 0.999
    np.testing.assert_array_equal(list(found.missing.values()), np.isnan(rates))


def test_the_page_says_how_much_is_missing(policy_for, tmp_path):
    env = cycling([4, 40, *range(20, 24)])
    policy = policy_for(env)
    rates = analysis.record(policy, env).hidden.astype(float)
    rates[0, 10:22] = np.nan
    analysis.write_page(policy, env, tmp_path / "page.html", rates=rates)
    page = (tmp_path / "page.html").read_text()
    assert "5.0% of the targets are missing" in page and "10.0% of the recorded samples are missing" in page
    assert "<td>nan</td>" not in page
