"""What the page says. Its figures are built, but not drawn."""

import re
from dataclasses import replace
from html import unescape

import gymnasium as gym
import numpy as np
import pytest
import torch

from tests.envs.sets import Nearest
from tropism import Policy, UsageError
from tropism.analysis import Delay, html, perturb, record, write_page
from tropism.analysis.page.experiments import _affordable
from tropism.settings.policy import PolicySettings

pytest.importorskip("mujoco")


@pytest.fixture
def cycling(policy_for):
    env = gym.make("tropism/Track-v0", speeds=[2, 3], duration=0.48)
    policy = policy_for(env)
    return policy, env, record(policy, env)


@pytest.fixture
def text_of(cycling, tmp_path, monkeypatch):
    monkeypatch.setattr(html, "figure", lambda canvas, caption: f"{canvas.get_supxlabel()} {caption}")

    def write(recording, policy=cycling[0], env=cycling[1], **options):
        write_page(policy, env, tmp_path / "page.html", recording=recording, **options)
        return unescape(re.sub("<.*?>", " ", (tmp_path / "page.html").read_text(encoding="utf-8")))

    return write


def test_a_page_says_that_the_task_was_not_learnt_and_claims_nothing_for_the_units(cycling, text_of):
    recording = cycling[2]
    text = text_of(recording, rates=recording.hidden[..., :3])
    error, still = (1000 * recording[name].mean() for name in ("error", "still_error"))
    assert f"is {error:.1f} mm, where holding still misses by {still:.1f} mm. The task was not learnt." in text
    assert "no score below is evidence" in text and "beat" not in text
    assert "steps 6 to 24, which is 0.12 to 0.48 s" in text and "Each starts at step 6" in text
    assert f"Mean activation is {recording['activation'].mean():.3f}" in text
    assert f"{np.mean(np.abs(recording.hidden) > 0.95):.1%} of the units' samples" in text
    assert "phase (cycles) Activity of recurrent units" in text


def test_a_page_of_a_learnt_task_gives_its_verdicts_in_the_window_asked_for(cycling, text_of):
    recording = replace(cycling[2], info=cycling[2].info | {"error": np.full((2, 24), 0.002)})
    rates, emg = recording.hidden[..., :3], recording["target"][:, :, 0, :2]
    text = text_of(recording, rates=rates, emg=emg, emg_reading={"rate": 50}, window=(0, 0.4), align="time")
    assert "The mean error is 2.0 mm" in text and "not learnt" not in text
    assert "The units beat the best control" in text and "The muscles do not beat the best control" in text
    assert "steps 0 to 20" in text and "scored to step 20" in text and "time (s) Activity of recurrent units" in text


def test_a_large_body_is_perturbed_in_fewer_and_shorter_episodes(cycling):
    long = replace(cycling[2], conditions=tuple("abcdefg"), lengths=np.full(7, 175), first_step=25)
    assert _affordable(long, muscles=63, replays=10) == ([3], 75)
    assert _affordable(long, muscles=0, replays=10) == (list(range(7)), 200)


def test_a_phase_that_the_task_lacks_is_refused(policy_for, reach, tmp_path):
    with pytest.raises(UsageError, match="here it cannot be 'phase'"):
        write_page(policy_for(reach), reach, tmp_path / "page.html", align="phase")


def test_the_headline_is_of_the_trained_conditions(cycling, text_of):
    errors = np.repeat([[0.002], [0.5]], 24, axis=1)
    text = text_of(replace(cycling[2], info=cycling[2].info | {"error": errors}, held_out=("3",)))
    assert "The mean error is 2.0 mm" in text and "not learnt" not in text
    assert "That is in the trained conditions. In the held-out conditions they are 500.0" in text
    assert "It fails in those" in text


def test_episodes_that_share_a_fixed_point_each_have_it_and_no_bound_is_claimed_for_an_own_state(text_of):
    class Leaky(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.drive, self.last = torch.nn.Parameter(torch.tensor([2.0, -1.0])), torch.nn.Linear(2, 2)

        def forward(self, obs, state):
            state = self.drive.expand(len(obs), 2) + (1 if state is None else state / 2)
            return self.last(state), state

    blind = gym.wrappers.TransformObservation(gym.make("CartPole-v1", max_episode_steps=8), np.zeros_like, None)
    policy = Policy(
        blind.observation_space, blind.action_space, PolicySettings(outputs=("logits", "state")), network=Leaky()
    )
    text = " ".join(text_of(record(policy, blind, 3), policy, blind).split())
    assert all(f"{episode} 6 1 0 0 0.500 to 0.500" in text for episode in range(3))
    assert "The units range from -1.98 to 3.99" in text and "bound" not in text and "zeros" not in text


def test_an_own_network_is_not_advised_to_take_a_core(text_of):
    env = gym.make("Pendulum-v1", max_episode_steps=4)
    policy = Policy(env.observation_space, env.action_space, PolicySettings(), network=torch.nn.Linear(3, 1))
    assert "--core" not in text_of(record(policy, env, 2), policy, env)


def test_beside_a_set_the_plain_senses_are_zeroed_and_everything_is_delayed(policy_for, text_of):
    env = Nearest(continuous=True)
    policy = policy_for(env, core="none")
    recording = record(policy, env, 2)
    text = text_of(recording, policy, env)
    assert re.findall(r"Sense zeroed: (\S+)", text) == ["agent"] and "Senses 3 steps late" in text
    late = perturb(policy, env, Delay("obs", 3), baseline=recording).perturbed
    np.testing.assert_allclose(late.actions[:, 3:], recording.actions[:, :-3], atol=1e-6)
    with pytest.raises(UsageError, match="no fixed places"):
        perturb(policy, env, Delay("obs", 3, units=[1]))
