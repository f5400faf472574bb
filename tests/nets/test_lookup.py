"""Large categories are looked up, by every learner and on both paths."""

from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from torch import nn

import tropism as tp
from tests.probes import (
    Noise,
    Probe,
    assert_ppos_tape_is_autograd,
    assert_same_gradients,
    assert_tape_is_autograd,
    build,
    experience,
    shake,
)
from tropism import analysis
from tropism.curiosity.embedding import Whitener
from tropism.errors import UsageError
from tropism.fused.observer import FusedObserver
from tropism.learners.evolution.genome import Genome
from tropism.learners.evolution.members import Vmapped, make_networks
from tropism.learners.gradient_settings import GradientSettings
from tropism.learners.optimizers import DeviceAdam, make_optimizer
from tropism.learners.ppo import ClippedSurrogate
from tropism.learners.sac import sac_gradient
from tropism.nets.observer import Observer
from tropism.policy import Inputs, Policy
from tropism.search.population import Noise as Perturbations
from tropism.search.population import Population
from tropism.settings import Settings
from tropism.settings.policy import PolicySettings

FAR = 2**40  # beyond the integers that a float32 holds
MIXED = Dict(
    x=Box(-5, 5, (3,)), id=Discrete(1001, start=FAR), bits=MultiBinary(2), many=MultiDiscrete([3, 1200], start=[1, -7])
)
TORQUE = Box(-1, 1, (2,))
SHAPES = [{}, {"hidden": ()}, {"core": "gru", "reward_input": True}, {"core": "rnn", "hidden": ()}]
SHORT = {"num_envs": 2, "hidden": (8,), "eval_every": 0, "threads": 1, "backend": "sync"}
LEARNERS = {
    "ppo": {"rollout_steps": 16, "epochs": 2, "minibatch_size": 8, "steps": 96},
    "sac": {"rollout_steps": 8, "warmup_steps": 8, "minibatch_size": 8, "steps": 48},
    "es": {"population": 4, "steps": 40},
}


def noise(space=MIXED, actions=TORQUE):
    return lambda: Noise(observation_space=deepcopy(space), action_space=actions)  # it seeds its space


def sampled(policy, count):
    """One first step for each of some random observations."""
    leaves = deepcopy(policy.observer.observations.leaves)
    for leaf in leaves.values():
        leaf.seed(0)
    obs = {path: np.array([leaf.sample() for _ in range(count)]) for path, leaf in leaves.items()}
    return Inputs(obs, np.ones(count, bool), np.zeros((count, policy.actions.size), np.float32), np.zeros(count))


class Flashcards(Probe):
    """Shows one of 300 ids out of 100,000, and pays for the action that was drawn for it."""

    IDS = np.random.default_rng(0).choice(100_000, 300, replace=False)
    ANSWERS = np.random.default_rng(1).integers(4, size=300)

    def __init__(self):
        super().__init__(length=10, action_space=Discrete(4), observation_space=Discrete(100_000))

    def observe(self, t):
        self.card = self.np_random.integers(300)
        return self.IDS[self.card]

    def pay(self, t, action):
        return float(action == self.ANSWERS[self.card])


def test_ppo_learns_an_answer_for_each_of_the_ids_that_it_meets():
    run = tp.train("ppo", Flashcards, steps=30_000, eval_every=0, threads=1, backend="sync")
    assert run.fused
    right = [run.policy.act(shown)[0] for shown in Flashcards.IDS] == Flashcards.ANSWERS
    assert right.mean() > 0.8  # chance gets 0.25, and a one-hot Discrete(300) gets 0.9


def test_each_value_has_a_row_of_its_own_and_any_outside_the_space_has_row_zero():
    observer = Observer(MultiDiscrete([1001, 2, 2000], start=[FAR, 0, -5]), PolicySettings())
    obs = np.array([[FAR, 0, -5], [FAR + 1000, 1, 1994], [FAR - 1, 0, 1995], [0, 1, -6]])
    expected = [[1, 1002, 1, 0], [1001, 3001, 0, 1], [0, 0, 1, 0], [0, 0, 0, 1]]
    assert observer.vector({"obs": torch.from_numpy(obs)}).tolist() == expected
    assert FusedObserver(observer).vector({"obs": obs}, 4).tolist() == expected


@pytest.mark.parametrize(("n", "version"), [(1000, 2), (1001, 1)])
def test_smaller_categories_and_those_of_older_policies_are_one_hot(n, version):
    policy = Policy(Discrete(n), Discrete(2), PolicySettings(observer_version=version))
    assert policy.state_dict()["mlp.0.weight"].shape == (64, n)
    assert FusedObserver(policy.observer).vector({"obs": np.array([7])}, 1).tolist() == [np.eye(n)[7].tolist()]


def test_what_would_round_a_rows_number_is_refused():
    with pytest.raises(UsageError, match="16,777,216 values in all"):
        Policy(Discrete(2**24), Discrete(2), PolicySettings())
    with pytest.raises(UsageError, match="Keep this policy in float32"):
        Policy(Discrete(2000), Discrete(2), PolicySettings()).bfloat16().act(1999)


def test_tables_count_towards_the_memory_that_a_run_needs():
    with pytest.raises(UsageError, match="weights"):
        tp.Run("ppo", noise(Discrete(10**13)))


@pytest.mark.parametrize("shape", [*SHAPES, {"core": "lstm", "critic_memory": False}], ids=str)
def test_ppos_fused_gradient_is_autograds(shape):
    learner = build("ppo", noise(), num_envs=4, rollout_steps=40, **shape)
    rollout = learner.collect()
    shake(learner.policy, learner.critic, scale=0.05)
    assert_ppos_tape_is_autograd(
        learner, learner.estimate(rollout, learner.rewards(rollout, 1.0)), learner.units(rollout)
    )


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_sacs_fused_gradient_is_autograds(shape):
    learner = build("sac", noise(), num_envs=2, minibatch_size=40, **{"hidden": (20, 9)} | shape)
    learner.step(1.0)
    shake(learner.policy, learner.critics, learner.targets, scale=0.05)
    batch = experience(learner, learner.loop.sample())
    gradient = partial(sac_gradient, learner.nets, batch, torch.randn(2, *batch.actions.shape), True)
    assert_tape_is_autograd(gradient, learner.policy, learner.critics)


@pytest.mark.parametrize("algo", ["ppo", "sac"])
@pytest.mark.parametrize("core", ["none", "gru"])
def test_both_paths_take_the_same_steps_and_leave_no_gradient_behind(algo, core):
    tables = []
    for fused in True, False:
        learner = build(algo, noise(), **SHORT | LEARNERS[algo], core=core, fused=fused)
        networks = nn.ModuleList([learner.policy, learner.critic if algo == "ppo" else learner.critics])
        own = [parameter for name, parameter in networks.named_parameters() if name.endswith("table")]
        before = torch.cat(own).detach()
        learner.step(1.0)
        assert not any(parameter.grad.any() for parameter in networks.parameters())
        tables.append(torch.cat(own).detach() - before)
    assert_same_gradients(tables[:1], tables[1:], tolerance=0.02)


def test_adam_moves_only_the_rows_that_have_a_gradient_as_sparse_adam_does():
    torch.manual_seed(0)
    lookup = Policy(Discrete(1001), Discrete(2), PolicySettings()).mlp.lookup
    reference = nn.Embedding.from_pretrained(lookup.table.detach().clone(), freeze=False, sparse=True)
    ours = make_optimizer([lookup], GradientSettings(lr=0.1, max_grad_norm=None), 1e-12, None)
    theirs = torch.optim.SparseAdam(reference.parameters(), 0.1, eps=1e-12)
    for rows in [0, 31, 32, 32, 1001], [5, 32], [1001]:
        slopes = torch.randn(len(rows), lookup.out_features)
        lookup(torch.tensor(rows).float()[:, None]).backward(slopes)
        reference(torch.tensor(rows)).backward(slopes)
        assert ours.step().item() == pytest.approx(reference.weight.grad.to_dense().norm().item())
        theirs.step(), theirs.zero_grad()
        torch.testing.assert_close(lookup.table, reference.weight)


def test_a_run_can_move_to_the_adam_of_other_devices():
    learner = build("ppo", noise(), **SHORT | LEARNERS["ppo"], fused=False)
    rollout = learner.collect()
    given = learner.estimate(rollout, learner.rewards(rollout, 1.0)), [learner.units(rollout)], ClippedSurrogate(0.2)
    learner.update(*given)
    moved = DeviceAdam(dict.fromkeys(learner.optimizer._rates, 1e-3), 0.5, 1e-5)
    moved.restore(learner.optimizer.state())
    np.testing.assert_array_equal(moved.state()["moments"], learner.optimizer.state()["moments"])
    before = learner.policy.mlp.lookup.table.clone()
    learner.update(*given, steps=False), moved.step()
    assert not torch.equal(before, learner.policy.mlp.lookup.table)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_act_follows_an_edit_to_the_table(shape):
    policy = Policy(MIXED, TORQUE, PolicySettings(**shape))
    inputs = sampled(policy, 3)
    for row in 0, 1, 1, 2:
        shake(policy, scale=0.05)
        one = inputs.select([row])
        action, _ = policy.act(policy.observer.observations.nest(inputs.select(row).obs))
        means = policy.outputs(one, policy.initial_state(1))[0, :2].detach()
        np.testing.assert_allclose(action, means.clamp(-1, 1), atol=1e-5)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_each_member_of_a_population_reads_its_own_table(shape):
    policy = Policy(MIXED, Discrete(3), PolicySettings(**shape))
    by_kernels = not policy.recurrent  # a recording's floats cannot hold ids as far from 0 as these
    genome, rows, found = Genome(policy), np.array([0, 2, 3]), []
    population = Population(genome.read(), 0.1, Perturbations(genome.shapes), key=0, size=4, mirrored=True)
    for fused in True, False:
        networks = make_networks(policy, fused)
        assert isinstance(networks, Vmapped) != (fused and by_kernels)
        networks.load(population, slice(0, 4))
        found.append(networks(rows, sampled(policy, 3), policy.initial_state(3).numpy())[0])
    np.testing.assert_allclose(*found, atol=1e-4)


@pytest.mark.parametrize("algo", LEARNERS)
def test_a_resumed_run_ends_with_the_same_weights_and_can_start_another(algo, tmp_path):
    settings = SHORT | LEARNERS[algo]
    whole = tp.train(algo, noise(), **settings)
    with tp.Run(algo, noise(), **settings, out=tmp_path / "run") as stopped:
        next(stopped)
    resumed = tp.resume(tmp_path / "run", env=noise())
    assert stopped.steps < resumed.steps
    torch.testing.assert_close(resumed.policy.state_dict(), whole.policy.state_dict(), rtol=0, atol=0)
    with tp.Run("ppo", noise(), **SHORT, init_from=tmp_path / "run") as started:
        is_refitted = algo == "sac"  # to give the same actions without its tanh
        assert is_refitted != torch.equal(started.policy.mlp.lookup.table, whole.policy.mlp.lookup.table)


class Embeds(nn.Embedding):
    def __init__(self, outputs):
        super().__init__(2000, outputs)


OWN = {
    "encoder": lambda algo: Embeds(5),
    "network": lambda algo: Embeds(2),
    "critic": lambda algo: Embeds(1) if algo == "ppo" else nn.Linear(2000 + 2, 1),  # one-hot, beside the action
    "optimizer": lambda algo: torch.optim.Adam,
    "curiosity": lambda algo: "rnd",
}


@pytest.mark.parametrize("algo", ["ppo", "sac"])
@pytest.mark.parametrize("keyword", OWN)
def test_it_trains_beside_what_a_user_supplies(algo, keyword):
    with tp.Run(algo, noise(Discrete(2000)), **SHORT | LEARNERS[algo], **{keyword: OWN[keyword](algo)}) as run:
        table = next(parameter for parameter in run.policy.parameters() if len(parameter) >= 2000)
        before = table.clone()
        next(run)
        assert 0 < (table != before).any(1).sum() <= run.steps


def test_a_users_learner_is_given_vectors_and_not_row_numbers():
    policy = Policy(Discrete(2000), Discrete(2), PolicySettings(core="gru"))
    inputs = sampled(policy, 3)
    features = policy.features(inputs)
    assert torch.equal(features, policy.memory.input_layer.lookup.table[inputs.obs["obs"] + 1])
    assert not features.requires_grad


def test_curiosity_tells_ids_apart_by_short_codes():
    whitener = Whitener(MultiDiscrete([10**9, 3]), Settings())
    obs = {"obs": np.stack([np.arange(500), np.zeros(500, int)], 1)}
    whitener.update(obs)
    (codes,) = whitener(obs)
    assert codes.shape == (500, 131)
    assert torch.pdist(codes).min() > 10  # one-hot, each would be 5 times root 2 from the rest


def test_analysis_records_the_actions_that_act_takes():
    policy, env = Policy(Discrete(100_000), Discrete(4), PolicySettings(hidden=(8,))), Flashcards()
    recording = analysis.record(policy, env, episodes=1)
    shown, taken = recording["observations"][0], recording["actions"][0]
    assert [policy.act(each)[0] for each in shown] == taken.tolist()


def test_an_exported_policy_acts_as_the_live_one_does(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    policy = Policy(MIXED, TORQUE, PolicySettings(hidden=(8,), core="gru", core_size=4))
    shake(policy)
    tp.export(policy, tmp_path / "policy.onnx")
    inputs = sampled(policy, 3)
    given = inputs.obs | {"state": np.zeros((3, 4 + 2 + 1), np.float32)}
    actions, _ = runtime.InferenceSession(tmp_path / "policy.onnx").run(None, given)
    expected = [policy.act(policy.observer.observations.nest(inputs.select(row).obs))[0] for row in range(3)]
    np.testing.assert_allclose(actions, expected, atol=1e-5)
