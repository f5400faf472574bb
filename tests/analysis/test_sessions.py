import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

from tropism import UsageError
from tropism.analysis import Add, Clamp, Delay, Recording, Silence, perturb, record
from tropism.errors import FormatError

CORES = ["rnn", "gru", "lstm"]


class Metronome(gym.Env):
    """Open loop: what it shows does not depend on what the policy does."""

    observation_space = Dict({"beat": Box(-9, 9, (2,)), "count": Discrete(20)})
    action_space = Box(-9, 9, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.phase = 0, self.np_random.uniform(0, 6)
        return self.observe(), {}

    def observe(self):
        return {"beat": np.sin([self.phase + self.t, self.t / 3]).astype(np.float32), "count": self.t}

    def step(self, action):
        self.t += 1
        return self.observe(), float(action.sum()), False, self.t == 12, {"t": self.t, "word": "tick"}


@pytest.mark.parametrize("core", [*CORES, "none"])
def test_a_recording_is_what_act_would_have_done(policy_for, core):
    env = gym.make("CartPole-v1")
    policy = policy_for(env, core, reward_input=True)
    recording = record(policy, env, 4)
    assert len(set(recording.lengths)) > 1
    for episode, length in enumerate(recording.lengths):
        (obs, _), state, reward = env.reset(seed=int(recording.seeds[episode])), None, 0.0
        for t in range(length):
            np.testing.assert_array_equal(recording.observations[episode, t], obs)
            action, state = policy.act(obs, state, reward=reward)
            np.testing.assert_allclose(recording.states[episode, t], state.hidden[0], atol=1e-6)
            assert recording.actions[episode, t] == action
            obs, reward, terminated, *_ = env.step(action)
        assert terminated and recording.returns[episode] == length
        assert np.isnan(recording.hidden[episode, length:]).all()


def test_the_recorded_layers_obey_the_core_equation(policy_for, reach):
    policy = policy_for(reach)
    recording = record(policy, reach, 2, conditions=["90", "0"])
    assert recording.conditions == ("90", "90", "0", "0") and recording.dt == 0.02
    w_in, w_rec, b_in, b_rec = (p.detach().numpy() for p in policy.memory.core.parameters())
    np.testing.assert_allclose(recording.recurrent[:, 1:], recording.states[:, :-1] @ w_rec.T, atol=1e-5)
    drive = recording.inputs @ w_in.T + b_in + b_rec
    np.testing.assert_allclose(recording.hidden, np.tanh(drive + recording.recurrent), atol=1e-5)
    assert recording["position"].shape == (4, 20, 1, 3)


@pytest.mark.parametrize("make", [Metronome, lambda: gym.make("Pendulum-v1")])
def test_a_recording_survives_its_file(policy_for, tmp_path, make):
    env = make()
    recording = record(policy_for(env), env, 2, max_steps=12)
    recording.save(tmp_path / "activity.npz")
    np.testing.assert_equal(vars(Recording.load(tmp_path / "activity.npz")), vars(recording))
    np.testing.assert_array_equal(np.load(tmp_path / "activity.npz")["hidden"], recording.hidden)
    (tmp_path / "cut.npz").write_bytes((tmp_path / "activity.npz").read_bytes()[:500])
    with pytest.raises(FormatError, match="cut short"):
        Recording.load(tmp_path / "cut.npz")


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("greedy", [True, False])
def test_a_zero_perturbation_changes_nothing(policy_for, reach, core, greedy):
    policy = policy_for(reach, core)
    nothing = [Add(site, 0.0) for site in ("input", "recurrent", "state", "readout", "error", "obs")]
    baseline = record(policy, reach, conditions=["0"], greedy=greedy)
    effect = perturb(policy, reach, *nothing, Delay("length", 0), baseline=baseline)
    np.testing.assert_equal(vars(effect.perturbed), vars(effect.baseline))
    assert not effect.return_change.any()


@pytest.mark.parametrize("core", CORES)
def test_a_state_perturbation_persists_where_a_readout_one_does_not(policy_for, core):
    env = Metronome()
    policy = policy_for(env, core, action_input=False)
    baseline = record(policy, env, 2)
    state, readout = (
        perturb(policy, env, Add(site, 0.5, start=4, stop=5), baseline=baseline).distance("actions")
        for site in ("state", "readout")
    )
    assert not state[:, :4].any() and not readout[:, :4].any()
    np.testing.assert_allclose(state[:, 4], readout[:, 4], rtol=1e-5)
    assert (state[:, 4:7] > 1e-3).all()
    assert not readout[:, 5:].any()


def test_perturbations_compose_in_order_on_their_own_units_and_steps(policy_for):
    env = Metronome()
    edits = Clamp("state", [0.1, 0.2], units=[1, 3], start=2), Add("state", 0.5, units=3, start=6, stop=8)
    effect = perturb(policy_for(env, "lstm"), env, *edits, Silence("readout", units=slice(6, None)))
    states = effect.perturbed.states
    np.testing.assert_allclose(states[:, 2:, [1, 9]], 0.1)  # h and c alike
    np.testing.assert_allclose(states[0, 2:, 3], [0.2] * 4 + [0.7] * 2 + [0.2] * 4)
    assert not effect.perturbed.hidden[..., 6:].any() and states[..., 6:8].all()


def test_cutting_recurrence_leaves_an_rnn_with_only_its_input(policy_for):
    env = Metronome()
    policy = policy_for(env)
    cut = perturb(policy, env, Silence("recurrent")).perturbed
    memoryless = policy.memory.core.step(torch.tensor(cut.inputs), torch.zeros(8))
    np.testing.assert_allclose(cut.hidden, memoryless.detach(), atol=1e-6)


def test_senses_are_offset_zeroed_and_delayed_by_name(policy_for, reach):
    env = Metronome()
    effect = perturb(policy_for(env), env, Delay("count", 3), Add("beat", 2.0, units=1))
    assert effect.perturbed.observations["count"][0].tolist() == [0, 0, 0, *range(9)]
    shift = effect.perturbed.observations["beat"] - effect.baseline.observations["beat"]
    np.testing.assert_allclose(shift, np.broadcast_to([0, 2], shift.shape), atol=1e-6)

    blind = perturb(policy_for(reach), reach, Silence("error", start=5)).perturbed.observations
    assert blind[:, :5, 12:14].all() and not blind[:, 5:, 12:14].any() and blind[:, 5:, :12].all()


def test_the_baseline_cannot_be_overwritten_or_swapped(policy_for):
    env = Metronome()
    baseline = record(policy_for(env), env, 1)
    with pytest.raises(ValueError, match="read-only"):
        baseline.hidden[:] = 0
    with pytest.raises(UsageError, match="cannot be reproduced"):
        perturb(policy_for(env, "gru"), env, Silence("state"), baseline=baseline)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Silence("raedout"), "Did you mean 'readout'"),
        (lambda: Silence("state", units=[8]), "has 8 units"),
        (lambda: Add("state", [1, 2, 3]), "each of its 8 units"),
        (lambda: Add("state", 1, start=5, stop=5), "empty window"),
        (lambda: Delay("beat", -1), "whole number"),
    ],
)
def test_a_wrong_perturbation_is_refused(policy_for, make, message):
    env = Metronome()
    with pytest.raises(UsageError, match=message):
        perturb(policy_for(env), env, make())
