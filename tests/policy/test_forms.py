"""A user's network as they wrote it: what it may return, its own memory, and the faults that are refused."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from torch import nn
from torch.distributions import Bernoulli, Beta, Categorical, Normal, TanhTransform, TransformedDistribution
from torch.testing import assert_close

import tropism as tp
from tests.conformance import tiny
from tests.policy import forms
from tests.policy.forms import CONTINUOUS, DISCRETE, RECURRENT, BatchFirst, Heads, Layer, TwinQ
from tropism.policy import Inputs
from tropism.settings.policy import PolicySettings

SEEN, TORQUES = Box(-5, 5, (4,)), Box(-1, 1, (2,))
OBS = np.float32([0.5, -1, 2, 0.1])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def policy_of(network, actions, space=SEEN, squash=False, **settings):
    policy = tp.Policy(space, actions, PolicySettings(**settings), network=network, squash=squash)
    policy.check_modules(by_gradient=True)
    return policy


def heads_at(network):
    return [head(network.trunk(torch.tensor(OBS))).detach().numpy() for head in network.heads.values()]


@pytest.mark.parametrize("form", DISCRETE)
def test_each_form_of_discrete_output_is_read(form):
    heads, function, names = DISCRETE[form]
    policy = policy_of(network := Heads(4, 3, function, heads), Discrete(3))
    assert policy.settings.outputs == tuple(names.split())
    np.testing.assert_allclose(policy.distribution(OBS), torch.tensor(heads_at(network)[0]).softmax(0), atol=1e-6)
    assert policy.act(OBS)[0] == heads_at(network)[0].argmax()


@pytest.mark.parametrize("n", [1, 2])
@pytest.mark.parametrize("form", CONTINUOUS)
def test_each_form_of_continuous_output_is_read(form, n):
    heads, function, names = CONTINUOUS[form]
    policy = policy_of(network := Heads(4, n, function, heads), Box(-1, 1, (n,)))
    assert policy.settings.outputs == tuple(names.split())
    mean, log_std = heads_at(network)[:2]
    np.testing.assert_allclose(policy.distribution(OBS), [mean, np.exp(log_std)], atol=1e-5)
    np.testing.assert_allclose(policy.act(OBS)[0], mean.clip(-1, 1), atol=1e-6)


def test_a_deviation_that_is_a_weight_needs_no_rows():
    class Free(Heads):
        def forward(self, obs):
            return *super().forward(obs), self.log_std

    network = Free(4, 2, lambda a, v: (a, v), "av")
    network.log_std = nn.Parameter(torch.tensor([-0.5, 0.2]))
    policy = policy_of(network, TORQUES)
    assert policy.settings.outputs == ("mean", "value", "log_std")
    np.testing.assert_allclose(policy.distribution(OBS)[1], np.exp([-0.5, 0.2]), rtol=1e-6)


def test_distributions_serve_several_choices_bits_mixed_actions_and_sacs_tanh():
    two = Heads(4, 3, lambda a, b: [Categorical(logits=a), Categorical(logits=b[:, :2])])
    found = policy_of(two, MultiDiscrete([3, 2])).distribution(OBS)
    np.testing.assert_allclose(found[1], torch.tensor(heads_at(two)[1][:2]).softmax(0), atol=1e-6)
    for form in lambda a: Bernoulli(logits=a), lambda a: {"probs": a.sigmoid()}:
        found = policy_of(bits := Heads(4, 3, form, "a"), MultiBinary(3)).distribution(OBS)
        np.testing.assert_allclose(found, torch.tensor(heads_at(bits)[0]).sigmoid(), atol=1e-6)
    mixed = Heads(4, 2, lambda a, b: (Normal(a, 0.5), Categorical(logits=b)))
    found = policy_of(mixed, Dict(gear=Discrete(2), turn=TORQUES)).distribution(OBS)
    np.testing.assert_allclose(found["turn"], [heads_at(mixed)[0], [0.5, 0.5]], atol=1e-6)
    squashed = Heads(4, 2, lambda a, b: TransformedDistribution(Normal(a, b.exp()), TanhTransform()))
    np.testing.assert_allclose(
        policy_of(squashed, TORQUES, squash=True).act(OBS)[0], np.tanh(heads_at(squashed)[0]), atol=1e-6
    )
    with pytest.raises(tp.UsageError, match="only sac"):
        policy_of(squashed, TORQUES)


def test_a_tuple_with_several_readings_shows_each_and_takes_one():
    network = Heads(4, 1, lambda a, b: (a, b))
    with pytest.raises(tp.UsageError) as refusal:
        policy_of(network, Box(-1, 1, (1,)))
    assert 'outputs=["mean", "log_std"]' in str(refusal.value) and 'outputs=["mean", "value"]' in str(refusal.value)
    policy = policy_of(network, Box(-1, 1, (1,)), outputs=["_", "mean"])
    np.testing.assert_allclose(policy.distribution(OBS)[0], heads_at(network)[1], atol=1e-6)


class Anew(nn.Linear):
    def forward(self, x):
        return nn.Linear(3, 3)(super().forward(x))


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.last = [nn.Linear(4, 4)], nn.Linear(4, 3)

    def forward(self, x):
        return self.last(self.layers[0](x))


class Detached(Heads):
    def forward(self, obs):
        return self.heads["a"](self.trunk(obs).detach())


class Demanding(BatchFirst):
    def forward(self, obs, hidden, sampling, lengths):
        return super().forward(obs, hidden)


class Forgetful(Layer):
    def forward(self, obs, state):
        return super().forward(obs, state)["logits"]


class Growing(nn.Linear):
    def forward(self, obs, cache=None):
        cache = obs[:, None] if cache is None else torch.cat([cache, obs[:, None]], 1)
        return super().forward(cache.mean(1)), cache


class Unnamed(nn.Linear):
    """Neither its argument's name nor any layer shows that it has a state."""

    def forward(self, obs, goal=None, m=None):
        m = obs if m is None else obs + 0.5 * m
        return super().forward(m), m


class UnnamedGrowing(Growing):
    def forward(self, obs, m=None):
        return super().forward(obs, m)


class Counting(nn.Linear):
    def forward(self, obs, t=None):
        return super().forward(obs) * 0.9 ** (t or 0), (t or 0) + 1


class Packed(forms.Cell):
    def forward(self, inputs):
        obs, (h, c) = inputs
        return super().forward(obs, (h, c))


class TwoStates(forms.Cell):
    def forward(self, obs, hx=None, cx=None):
        logits, (h, c) = super().forward(obs, None if hx is None else (hx, torch.zeros_like(hx) if cx is None else cx))
        return logits, h, c


class NeedsZeros(forms.Leaky):
    def forward(self, obs, h):
        return super().forward(obs, 0.5 * h)


@pytest.mark.parametrize(
    ("network", "outputs", "cause"),
    [
        (Anew(4, 3), (), r"makes a Linear \(.*test_forms.py, line \d+\) anew"),
        (Listed(), (), "plain list Listed.layers"),
        (Detached(4, 3, None, "a"), (), "trunk.0.weight moves the output but gets no gradient"),
        (Heads(4, 3, lambda a, v: (a, (1000 * v).round()), "av"), (), "heads.v.weight moves the output"),
        (Heads(4, 3, lambda a, v: (a.softmax(0), v), "av"), (), "softmax, mean or norm over dimension 0"),
        (Heads(4, 3, lambda a: Categorical(a.softmax(0)), "a"), (), "over dimension 0"),
        (Heads(4, 3, lambda a: Categorical(logits=a.softmax(1)), "a"), (), "ends in a softmax"),
        (Heads(4, 3, lambda a: {"probs": a}, "a"), (), "comes from no softmax"),
        (Heads(4, 3, lambda a, v: {"logits": a, "v": v}, "av"), (), r'outputs=\["logits", "value"\]'),
        (Heads(4, 3, lambda a, b: (a, b)), (), "several ways"),
        (Heads(4, 3, lambda a, b: (a, b)), ["logits"], "names 1 parts, but the network returns 2"),
        (Heads(4, 5, lambda a, b: (a, b)), (), "none of those is the logits"),
        (Heads(4, 3, lambda a, b: Beta(a.exp(), b.exp())), (), "returns a Beta"),
        (Growing(4, 3), (), "state changes its shape"),
        (Unnamed(4, 3), (), r'given back as m.*outputs=\["logits", "_"\].*outputs=\["logits", "state"\]'),
        (UnnamedGrowing(4, 3), (), "state changes its shape"),
        (Counting(4, 3), (), "state holds a Python int"),
        (Packed(4, 3), (), r"write forward\(obs, state\)"),
        (Heads(4, 3, lambda a: nn.functional.gumbel_softmax(a), "a"), (), "not a sample"),
        (Heads(4, 3, lambda a: nn.functional.gumbel_softmax(a, hard=True), "a"), (), "not a sample"),
        (Heads(4, 3, lambda a: {"logits": a.T}, "a"), (), "rows on its first axis"),
        (TwoStates(4, 3), ["logits", "state", "_"], "one argument, a tuple"),
        (Heads(4, 3, lambda a, v: (Categorical(logits=a).sample(), v), "av"), (), "not a sample"),
        (Heads(4, 2, lambda a: Categorical(logits=a), "a"), (), r"have \(2,\) options"),
        (Demanding(4, 3), (), "Give sampling and lengths defaults"),
        (Forgetful(4, 3), (), "returns no state"),
        (NeedsZeros(4, 3), (), "Its h is None at an episode's start"),
    ],
    ids=lambda x: type(x).__name__ if isinstance(x, nn.Module) else None,
)
def test_a_fault_is_refused_by_name(network, outputs, cause):
    with pytest.raises(tp.UsageError, match=cause):
        policy_of(network, Discrete(3), outputs=outputs)


def sample_and_value(mean, value):
    action = Normal(mean, 1.0).sample()
    return action, Normal(mean, 1.0).log_prob(action), value


def sample_and_entropy(mean, log_std):
    normal = Normal(mean, log_std.exp())
    return {"action": normal.sample(), "entropy": normal.entropy(), "mean": mean}


@pytest.mark.parametrize(
    ("heads", "form", "squash", "cause"),
    [
        ("ab", sample_and_entropy, False, "not a sample"),
        ("av", sample_and_value, False, "not a sample"),
        ("ab", lambda a, b: Normal(a, b.exp()).rsample(), False, "not a sample"),
        ("ab", lambda a, b: 2 * Normal(a, b.exp()).rsample().tanh(), True, "not a sample"),
        ("a", lambda a: 2 * a.tanh() + 1, True, "tanh"),
        ("ab", lambda a, b: torch.cat([a, b.exp()], 1), False, r"Return \(mean, std\)"),
        ("ab", lambda a, b: (a, 0.1 + b.sigmoid()), False, r'outputs=\["mean", "std"\]'),
    ],
)
def test_a_sample_or_a_squashed_action_is_not_taken_for_a_mean(heads, form, squash, cause):
    with pytest.raises(tp.UsageError, match=cause):
        policy_of(Heads(4, 1, form, heads), Box(-1, 1, (1,)), squash=squash)


@pytest.mark.parametrize("guard", [lambda p: p.clamp(min=0.3), lambda p: p + 0.01])
def test_probabilities_that_are_kept_from_zero_are_still_probabilities(guard):
    network = Heads(4, 3, lambda a: guard((9 * a).softmax(-1)), "a")
    expected = network(torch.tensor(OBS)).detach()
    np.testing.assert_allclose(policy_of(network, Discrete(3)).distribution(OBS), expected / expected.sum(), atol=1e-6)


def test_a_critic_may_work_in_place():
    class Halving(TwinQ):
        def forward(self, obs, action):
            return super().forward(obs.div_(2) if self.in_place else obs / 2, action.mul_(1))[0]

    weights = []
    for Halving.in_place in True, False:
        torch.manual_seed(0)
        weights.append(tiny.train("sac", "Pendulum-v1", critic=Halving(3, 1)).policy.state_dict())
    assert_close(*weights)


def test_weights_that_forward_replaces_are_exported_and_keep_their_start(tmp_path):
    class Dale(nn.Linear):
        def forward(self, x):
            self.weight.data, self.bias.data = self.weight.data.clamp(min=0), self.bias.data.clamp(min=0)
            return super().forward(x)

    pytest.importorskip("onnxruntime")
    nn.init.zeros_((network := Dale(4, 3)).bias)
    tp.export(policy_of(network, Discrete(3)), tmp_path / "policy.onnx")
    assert not network.bias.any() and (tmp_path / "policy.onnx").stat().st_size > 500


def test_weights_that_forward_clamps_are_exported(tmp_path):
    class Dale(nn.Linear):
        def forward(self, x):
            self.weight.data.clamp_(min=0)
            return super().forward(x)

    tp.export(policy_of(Dale(4, 3), Discrete(3)), tmp_path / "policy.h")
    assert "policy_act" in (tmp_path / "policy.h").read_text()


def test_evolution_needs_no_gradient_and_a_weight_that_nothing_uses_is_named():
    assert tiny.train("es", "CartPole-v1", network=Detached(4, 2, None, "a")).finished
    with pytest.warns(UserWarning, match="heads.b.weight"):
        policy_of(Heads(4, 3, lambda a, b: a), Discrete(3))


def test_a_second_argument_that_is_no_state_is_left_alone():
    class Masked(Heads):
        def forward(self, obs, mask=None, temperature=1.0):
            logits, value = super().forward(obs)
            return logits if mask is None else logits.masked_fill(~mask, -torch.inf), value

    assert not policy_of(Masked(4, 3, lambda a, v: (a, v), "av"), Discrete(3)).recurrent


def test_outputs_say_whether_an_argument_of_any_name_is_a_state():
    assert not policy_of(Unnamed(4, 3), Discrete(3), outputs=["logits", "_"]).recurrent
    policy = policy_of(network := Unnamed(4, 3), Discrete(3), outputs=["logits", "state"])
    expected = network(1.5 * torch.tensor(OBS))[0].softmax(0).detach()
    np.testing.assert_allclose(policy.distribution(OBS, policy.act(OBS)[1]), expected, atol=1e-6)


def by_hand(network, policy, episode):
    """The logits at each step, as the module's author would get them."""
    state, found, names, call = None, [], policy.settings.outputs, policy.network.convention
    for obs in episode:
        output = call.call(network, torch.tensor(obs)[None], state)
        parts = dict(zip(names, output.values() if isinstance(output, dict) else output))
        found.append(parts["logits"].flatten())
        state = parts["state"]
    return torch.stack(found)


@pytest.mark.parametrize("form", RECURRENT)
def test_a_networks_own_memory_is_carried_and_reset_in_acting_and_in_learning(form):
    make, at_once = RECURRENT[form]
    network = make(4, 3)
    for weights in network.parameters():
        weights.data += 0.3 * torch.randn_like(weights)
    policy = policy_of(network, Discrete(3)).eval()
    policy.prepare_kernels()
    assert policy.memory._at_once == at_once
    episodes = np.random.default_rng(0).normal(size=(2, 5, 4)).astype(np.float32)
    expected = torch.cat([by_hand(network, policy, episode) for episode in episodes])

    starts = np.arange(10)[:, None] % 5 == 0
    inputs = Inputs({"obs": episodes.reshape(10, 1, 4)}, starts, np.zeros((10, 1, 1), np.float32), np.zeros((10, 1)))
    found = policy.outputs(inputs, torch.randn(1, policy.memory.state_size))[:, 0]
    assert_close(found, expected, atol=1e-5, rtol=0)
    weights = list(network.parameters())
    slopes = [torch.autograd.grad(x.square().sum(), weights, materialize_grads=True) for x in (found, expected)]
    assert_close(*slopes, atol=1e-4, rtol=1e-4)

    state = None
    for obs, logits in zip(episodes[0], expected):
        np.testing.assert_allclose(policy.distribution(obs, state), logits.softmax(0).detach(), atol=1e-5)
        state = policy.act(obs, state)[1]
    assert policy._recordings._mirror is not None


def modules_for(name):
    torch.manual_seed(0)
    heads, function, _ = DISCRETE["of probabilities"]
    return {
        "shared value": lambda: {"network": Heads(4, 2, function, heads)},
        "own sample": lambda: {"network": Heads(4, 2, forms.sampling, "av")},
        "memory and value": lambda: {"network": Layer(4, 2, nn.LSTM)},
        "memory": lambda: {"network": forms.Leaky(4, 2)},
        "after an encoder": lambda: {"encoder": nn.Linear(4, 6), "network": forms.Cell(6, 2)},
        "actor and twins": lambda: {"network": BatchFirst(3, 1), "critic": TwinQ(3, 1)},
        "actor": lambda: {"network": BatchFirst(3, 1, kind=nn.GRU)},
        "twins": lambda: {"critic": TwinQ(3, 1)},
    }[name]()


@pytest.mark.parametrize(
    ("algo", "name", "settings"),
    [
        ("ppo", "shared value", {"curiosity": "icm"}),
        ("ppo", "own sample", {}),
        ("ppo", "memory and value", {"backend": "process", "workers": 2}),
        ("a2c", "memory", {}),
        ("ppo", "after an encoder", {}),
        ("dqn", "memory and value", {}),
        ("dqn", "shared value", {}),
        ("es", "memory and value", {}),
        ("cem", "memory", {"fused": False}),
        ("sac", "actor and twins", {"activity_penalty": 0.1, "weight_penalty": 0.1, "dynamics_penalty": 0.1}),
        ("sac", "actor", {"activity_penalty": 0.1, "activity_of": ["linear", "rnn"]}),
        ("sac", "twins", {}),
    ],
)
def test_every_form_learns_in_kernels_and_resumes_exactly(algo, name, settings, tmp_path, recwarn):
    start = partial(tiny.start, algo, "Pendulum-v1" if algo == "sac" else "CartPole-v1", **settings)
    modules = modules_for(name)
    before = copy.deepcopy(modules)
    unbroken = start(**modules).finish()
    assert unbroken.fused == settings.get("fused", True) and not [w for w in recwarn if "slower" in str(w.message)]
    for keyword, module in modules.items():
        same = [n for (n, x), y in zip(module.named_parameters(), before[keyword].parameters()) if torch.equal(x, y)]
        assert all(algo not in ("ppo", "a2c") and ("value" in n or ".v." in n) for n in same), same
    with start(out=tmp_path, **before) as run:
        next(run)
    resumed = tp.resume(tmp_path, **modules_for(name))
    assert_close(resumed.policy.state_dict(), unbroken.policy.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("name", ["shared value", "memory and value"])
def test_kernels_take_the_steps_that_pytorch_does(name):
    runs = [tiny.train("ppo", "CartPole-v1", fused=fused, **modules_for(name)) for fused in (True, False)]
    assert_close(*(run.policy.state_dict() for run in runs), atol=2e-4, rtol=0)


def test_a_networks_value_is_the_runs_and_leaves_no_room_for_another_critic():
    network = modules_for("shared value")["network"]
    run = tiny.train("ppo", "CartPole-v1", network=network, normalize_reward=False)
    assert run.value(OBS) == pytest.approx(heads_at(network)[1][0], abs=1e-6)
    with pytest.raises(tp.UsageError, match="critic= gives another"):
        tp.Run("ppo", "CartPole-v1", network=network, critic=nn.Linear(4, 1))


@pytest.mark.parametrize(
    "join", [lambda a, b: [a[:, 0], b[:, 0]], lambda a, b: torch.cat([a, b], 1), lambda *q: torch.stack(q)]
)
def test_both_q_values_may_come_in_any_layout(join):
    class Joined(TwinQ):
        def forward(self, obs, action):
            return join(*super().forward(obs, action))

    with tiny.start("sac", "Pendulum-v1", critic=(critic := Joined(3, 1))) as run:
        obs, actions = torch.randn(2, 3), torch.rand(2, 1)
        assert_close(run._agent.learner.critics((obs, None), actions), torch.stack(TwinQ.forward(critic, obs, actions)))


@pytest.mark.parametrize("suffix", ["onnx", "h"])
@pytest.mark.parametrize("name", ["own sample", "shared value", "memory and value", "memory"])
def test_every_form_is_exported(name, suffix, tmp_path):
    """An export is written only once it has been checked against the policy."""
    pytest.importorskip("onnxruntime")
    tp.export(policy_of(modules_for(name)["network"], Discrete(2)), tmp_path / f"policy.{suffix}")
    assert (tmp_path / f"policy.{suffix}").stat().st_size > 500
