import ctypes
import re
import shutil
import subprocess

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from torch import nn

import tropism as tp
from tests.runs import small
from tropism.capture.c_source import FORMULAS
from tropism.cli.main import main
from tropism.errors import RunError
from tropism.maths.moments import Moments
from tropism.settings.policy import PolicySettings

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")

STRICT = ["-Wall", "-Wextra", "-pedantic", "-Wconversion", "-Wdouble-promotion", "-Wshadow", "-Werror"]
PLAIN = Box(-3, 3, (2, 2))
NESTED = Dict(
    [
        ("z */ /* é??/", Box(1e6, 1e6 + 9, (2,))),
        ("parts", Tuple([Discrete(3, start=-1), MultiBinary(2), MultiDiscrete([[2, 3]], start=[[4, 0]])])),
        ("count", Box(0, 9, (), np.int64)),
        ("tiny", Box(0, 1e-20, (1,))),
    ]
)
ACTIONS = {
    "box": Box(np.array([[-1, 0], [2, -np.inf]]), np.array([[3, 0.1], [5, np.inf]]), dtype=np.float64),
    "whole box": Box(-9, 9, (2,), np.int32),
    "discrete": Discrete(5, start=-2),
    "multi-discrete": MultiDiscrete([[2, 3], [4, 2]], start=[[0, 1], [-2, 0]]),
    "multi-binary": MultiBinary(3),
    "mixed": Dict(
        [("z", Discrete(3, start=2)), ("turn", Box(-2, 5, (2,))), ("a", Tuple([Box(0, 9, (), int), MultiBinary(2)]))]
    ),
}
VARIANTS = {
    "sac": (PLAIN, Box(-2, 3, (2,)), {"squash": True, "layer_norm": True, "activation": "relu"}),
    "sac with a core": (PLAIN, Box(-2, 3, ()), {"squash": True, "core": "gru", "core_skip": False}),
    "leaky": (NESTED, ACTIONS["box"], {"activation": "leaky_relu", "layer_norm": True, "core": "lstm"}),
    "format 1": (NESTED, ACTIONS["box"], {"observer_version": 1}),
    "unnormalised": (PLAIN, ACTIONS["box"], {"normalize_obs": False, "reward_input": True}),
    "linear": (Discrete(7, start=3), ACTIONS["box"], {"hidden": ()}),
    "bare core": (MultiBinary(4), ACTIONS["box"], {"hidden": (), "core": "rnn", "action_input": False}),
    "reward alone": (PLAIN, ACTIONS["box"], {"core": "gru", "action_input": False, "reward_input": True}),
    "constant": (Box(np.array([0.1, 0]), np.array([0.1, 1]), dtype=np.float64), ACTIONS["box"], {}),
}


def lively(observation_space, action_space, squash=False, network=None, **settings):
    """A policy whose statistics, biases and gains have all moved, as after training."""
    torch.manual_seed(0)
    settings = PolicySettings(**{"hidden": (16, 12), "core_size": 8} | settings)
    policy = tp.Policy(observation_space, action_space, settings, squash=squash, network=network)
    observation_space.seed(0)
    if policy.observer.numbers:
        seen = [policy.observer.observations.flatten(observation_space.sample()) for _ in range(32)]
        policy.observer.normalizer.update(Moments.of(np.concatenate(list(map(policy.observer.raw_numbers, seen)))))
    for weights in policy.parameters():
        weights.data += 0.15 * torch.randn_like(weights)
    return policy


def flat(space, obs):
    if isinstance(space, Dict | Tuple):
        keys = space.keys() if isinstance(space, Dict) else range(len(space))
        return [number for key in keys for number in flat(space[key], obs[key])]
    return np.ravel(obs).tolist()


class Built:
    """A header named policy.h, built with every warning as an error, and called as C would call it."""

    def __init__(self, path, doubles=False):
        library = path.with_suffix(".so")
        flags = ["-std=c99", *STRICT, "-shared", "-fPIC", "-DPOLICY_API=", "-xc"]
        subprocess.run(["gcc", *flags, path, "-o", library, "-lm"], check=True)
        self.sizes = {key: int(size) for key, size in re.findall(r"#define POLICY_(\w+) (\d+)", path.read_text())}
        self.function = ctypes.CDLL(str(library))["policy_act_double" if doubles else "policy_act"]
        self.dtype = np.float64 if doubles else np.float32

    def act(self, obs, mask, state):
        obs, action = np.array(obs, self.dtype), np.zeros(self.sizes["ACTION_SIZE"], self.dtype)
        assert len(obs) == self.sizes["OBS_SIZE"]
        self.function(obs.ctypes, None if mask is None else mask.ctypes, state.ctypes, action.ctypes)
        return action


def assert_acts_alike(policy, path, doubles=False):
    """Two episodes of different lengths are played at once, so the header can keep nothing of its own."""
    built, rng, taken = Built(path, doubles), np.random.default_rng(0), set()
    states, live = np.zeros((2, built.sizes["STATE_SIZE"]), np.float32), [None, None]
    for step in range(50):
        for env_index in range(2):
            if step % (11 + 19 * env_index) == 0:
                live[env_index], states[env_index] = None, 0
            obs, reward = policy.observation_space.sample(), rng.normal(0, 9)
            counts = [n for part in policy.actions.in_own_order() for n in policy.actions.groups[part.columns]]
            groups = [rng.permutation(n) < rng.integers(1, n + 1) for n in counts]
            mask = np.concatenate(groups) if groups and step % 3 else None
            given = flat(policy.observation_space, obs) + [reward] * ("REWARD_INDEX" in built.sizes)
            action, live[env_index] = policy.act(obs, live[env_index], mask=mask, reward=reward)
            expected = flat(policy.action_space, action)
            np.testing.assert_allclose(built.act(given, mask, states[env_index]), expected, rtol=0, atol=1e-4)
            taken.add(tuple(expected))
    assert len(taken) > 3


@pytest.mark.parametrize("actions", ACTIONS)
@pytest.mark.parametrize("core", ["none", "rnn", "gru", "lstm"])
def test_every_core_gives_the_policys_actions_in_every_action_space(core, actions, tmp_path):
    policy = lively(NESTED, ACTIONS[actions], core=core, reward_input=True)
    tp.export(policy, tmp_path / "policy.h")
    assert_acts_alike(policy, tmp_path / "policy.h")


def test_joint_actions_and_compressed_outliers_are_kept(tmp_path):
    policy = lively(Box(-9, 9, (5,)), gym.spaces.MultiDiscrete([3, 2, 4]), joint_actions=True)
    policy.observer.normalizer.var.mul_(0.01), policy.observer.normalizer.tail.fill_(0.1)
    tp.export(policy, tmp_path / "policy.h")
    assert_acts_alike(policy, tmp_path / "policy.h")


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_setting_of_the_network_is_kept(variant, tmp_path):
    observation_space, action_space, settings = VARIANTS[variant]
    policy = lively(observation_space, action_space, **settings)
    tp.export(policy, tmp_path / "policy.h")
    assert_acts_alike(policy, tmp_path / "policy.h")


@pytest.mark.parametrize(
    ("observation_space", "action_space", "part"),
    [
        (Box(1e9, 1e9 + 1, (2,), np.float64), ACTIONS["box"], "obs"),
        (Box(0, 1e-60, (2,), np.float64), ACTIONS["box"], "obs"),
        (Box(-1e60, 1e60, (2,), np.float64), ACTIONS["box"], "obs"),
        (Discrete(9, start=2**30), ACTIONS["box"], "obs"),
        (PLAIN, Box(1e8, 1e8 + 1, (2,), np.float64), "the action"),
        (PLAIN, Discrete(5, start=2**30), "the action"),
    ],
)
def test_what_floats_cannot_carry_is_named_and_is_served_in_doubles(observation_space, action_space, part, tmp_path):
    policy = lively(observation_space, action_space, core="gru")
    with pytest.warns(UserWarning, match=f"too coarse for {part}, .* Call policy_act_double"):
        tp.export(policy, tmp_path / "policy.h")
    assert_acts_alike(policy, tmp_path / "policy.h", doubles=True)


def test_the_comment_says_where_each_part_of_an_observation_lies(tmp_path):
    tp.export(lively(NESTED, Discrete(2), core="rnn", reward_input=True), tmp_path / "policy.h")
    places = re.findall(r"^ \* +\[([\d.]+)\] ([\w.]+)", (tmp_path / "policy.h").read_text(), re.MULTILINE)
    assert [place for place, _ in places] == ["0..1", "2", "3..4", "5..6", "7", "8", "9"]
    assert [name for _, name in places[2:6]] == ["obs.parts.1", "obs.parts.2", "obs.count", "obs.tiny"]


@pytest.mark.parametrize("compiler", [["gcc", "-std=c99", "-O2"], ["g++", "-std=c++11"]], ids=["c", "c++"])
def test_headers_with_odd_names_share_a_program_of_several_files(compiler, tmp_path):
    if not shutil.which(compiler[0]):
        pytest.skip(f"needs {compiler[0]}")
    policies = {"left-arm.v2": lively(PLAIN, Discrete(9), core="lstm"), "2nd": lively(PLAIN, Discrete(5, start=20))}
    for stem, policy in policies.items():
        tp.export(policy, tmp_path / f"{stem}.h")
    includes = '#include "left-arm.v2.h"\n#include "2nd.h"\n' * 2
    (tmp_path / "unused.c").write_text(includes)
    (tmp_path / "main.c").write_text(
        includes
        + """#include <stdio.h>
        int main(void) {
            float obs[LEFT_ARM_V2_OBS_SIZE] = {1, 2, 0, -1}, first[LEFT_ARM_V2_ACTION_SIZE], second[1];
            float state[LEFT_ARM_V2_STATE_SIZE] = {0}, none[POLICY_2ND_STATE_SIZE] = {0};
            left_arm_v2_act(obs, NULL, state, first);
            policy_2nd_act(obs, NULL, none, second);
            printf("%d %d", (int)first[0], (int)second[0]);
        }\n"""
    )
    subprocess.run([*compiler, *STRICT, "main.c", "unused.c", "-o", "main", "-lm"], cwd=tmp_path, check=True)
    printed = subprocess.check_output(tmp_path / "main", text=True)
    assert printed.split() == [str(policy.act([[1, 2], [0, -1]])[0]) for policy in policies.values()]


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.inner, self.norm = nn.Embedding(3, 8), nn.Linear(2, 16), nn.BatchNorm1d(8)
        self.attend, self.last = nn.MultiheadAttention(4, 2, batch_first=True), nn.Linear(8, 5)

    def forward(self, obs):
        x = nn.functional.glu(self.inner(obs["place"])) + self.table(obs["kind"] - 1)
        x = nn.functional.gelu(self.norm(x)).view(-1, 2, 4)
        return self.last(nn.functional.dropout(self.attend(x, x, x)[0].flatten(1), training=self.training)).softmax(-1)


@pytest.mark.parametrize("normalize", [False, True])
def test_a_users_module_is_written_from_its_recording(normalize, tmp_path):
    space = Dict(place=Box(-9, 9, (2,)), kind=Discrete(3, start=1))
    policy = lively(space, Discrete(5), network=Gated(), normalize_module_obs=normalize)
    tp.export(policy, tmp_path / "policy.h")
    assert_acts_alike(policy, tmp_path / "policy.h")


@pytest.mark.parametrize(
    "change",
    [
        lambda policy: policy.mlp.insert(1, nn.SiLU()),
        lambda policy: policy.mlp[0].register_forward_hook(lambda layer, x, y: -y),
    ],
)
def test_a_change_to_the_built_in_layers_is_followed(change, tmp_path):
    policy = lively(Dict(many=Discrete(5000), few=PLAIN), ACTIONS["box"], core="gru")
    change(policy)
    tp.export(policy, tmp_path / "policy.h")
    assert_acts_alike(policy, tmp_path / "policy.h")


class Sorted(nn.Linear):
    def forward(self, x):
        return super().forward(x.sort().values)


def test_what_a_header_cannot_hold_is_refused_by_name(tmp_path):
    with pytest.raises(tp.UsageError, match=r"image at obs\.eye.*ONNX"):
        tp.export(lively(Dict(eye=Box(0, 255, (36, 36, 3), np.uint8)), Discrete(2)), tmp_path / "policy.h")
    with pytest.raises(tp.UsageError, match=r"sort.*test_c_header.py, line.*ONNX"):
        tp.export(lively(Box(0, 1, (3,)), Discrete(2), network=Sorted(3, 2)), tmp_path / "policy.h")
    policy = lively(PLAIN, Discrete(2))
    policy.mlp[0].bias.data.fill_(np.nan)
    with pytest.raises(tp.UsageError, match=r"NaN or infinity in mlp\.0\.bias"):
        tp.export(policy, tmp_path / "policy.h")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("formula", "wrong", "actions", "message"),
    [
        ("sigmoid", "0.5f", "discrete", "acts otherwise"),
        ("where", "{2}", "discrete", "acts otherwise"),
        ("tanh", "0.9f * tanhf({0})", "box", "acts otherwise"),
        ("tanh", "tanhf({0}", "box", "could not be built"),
    ],
)
def test_a_header_that_fails_its_check_is_not_written(formula, wrong, actions, message, tmp_path, monkeypatch):
    monkeypatch.setitem(FORMULAS, formula, wrong)
    (tmp_path / "policy.h").write_text("earlier")
    with pytest.raises(RunError, match=message):
        tp.export(lively(PLAIN, ACTIONS[actions], core="gru"), tmp_path / "policy.h")
    assert (tmp_path / "policy.h").read_text() == "earlier"


def test_without_a_compiler_the_header_is_written_and_says_that_it_is_unchecked(tmp_path, monkeypatch):
    policy = lively(PLAIN, ACTIONS["box"])
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="not checked against the policy"):
        patch.setenv("PATH", str(tmp_path))
        tp.export(policy, tmp_path / "policy.h")
    assert "NOT checked" in (tmp_path / "policy.h").read_text()
    assert_acts_alike(policy, tmp_path / "policy.h")


def test_the_command_writes_a_header_that_plays_a_runs_episode(tmp_path, capfd):
    run, path = small.train(out=tmp_path / "run"), tmp_path / "policy.h"
    command = ["export", str(tmp_path / "run")]
    for wrong in ([], ["--c", str(tmp_path / "policy.onnx")], ["--c", str(path), "--onnx", str(path)]):
        assert main([*command, *wrong]) == 2
    assert not list(tmp_path.glob("policy*"))
    capfd.readouterr()
    assert main([*command, "--c", str(path)]) == 0
    assert re.fullmatch(r"Wrote .*policy\.h, checked against the policy with \w+\.\n", capfd.readouterr().out)

    built, env, over = Built(path), gym.make("CartPole-v1"), False
    obs, _ = env.reset(seed=0)
    while not over:
        [action] = built.act(obs, None, np.zeros(1, np.float32))
        assert action == run.policy.act(obs)[0]
        obs, _, terminated, truncated, _ = env.step(int(action))
        over = terminated or truncated


def test_the_command_writes_both_formats_at_once(tmp_path):
    for module in ("onnx", "onnxscript", "onnxruntime"):
        pytest.importorskip(module)
    small.train(out=tmp_path / "run")
    header, model = tmp_path / "policy.h", tmp_path / "policy.onnx"
    assert main(["export", str(tmp_path / "run"), "--c", str(header), "--onnx", str(model)]) == 0
    assert "policy_act" in header.read_text() and b"tropism" in model.read_bytes()
