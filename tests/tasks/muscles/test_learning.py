import gymnasium as gym
import numpy as np
import pytest

import tropism as tp
from tropism.analysis import Cut, Push, perturb, record

pytest.importorskip("mujoco")

TRACK = "tropism/Track-v1"


def test_recurrent_sac_learns_to_reach_on_its_preset():
    run = tp.train("sac", "tropism/Reach-v0", core="rnn", steps=12_000, eval_every=0)
    assert tp.evaluate(run.policy, "tropism/Reach-v0", episodes=24).metrics["final_error"] < 0.02  # from 0.12 m


@pytest.fixture(scope="module")
def tracker():
    return tp.train("sac", TRACK, core="rnn", steps=12_000, eval_every=0).policy


def test_it_learns_to_track_with_slack_muscles_and_free_units(tracker):
    recording = record(tracker, gym.make(TRACK), conditions=["0.8", "1.1"])
    assert recording["error"].mean() < recording["still_error"].mean() / 8
    assert recording["activation"].mean() < 0.25 and np.mean(np.abs(recording.hidden) > 0.95) < 0.2


def test_the_policy_brings_a_pushed_hand_back_but_not_with_its_feedback_cut(tracker):
    env, pulse = gym.make(TRACK), Push("hand", (15, 0, 0), start=30, stop=33)
    intact, cut = (perturb(tracker, env, pulse, *more).distance("position") for more in ([], [Cut("obs")]))
    assert not intact[:, :30].any() and intact.max(axis=1).min() > 0.005
    assert intact[:, -20:].mean() < 0.002 and cut[:, -20:].mean() > 0.05
