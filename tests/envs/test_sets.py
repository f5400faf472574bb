from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Graph, GraphInstance, MultiBinary, MultiDiscrete, Sequence, Tuple
from torch import nn

import tropism as tp
from tests.envs.sets import Linked, Nearest, Sampled
from tropism import spaces
from tropism.envs.check import check
from tropism.envs.task import Task
from tropism.errors import UsageError
from tropism.policy import Policy
from tropism.rollout import Inputs
from tropism.runs.defaults import resolve
from tropism.settings import Settings

POINT = Box(-1, 1, (2,))
ITEM = Dict(at=POINT, kind=Discrete(3, start=5), more=Tuple([MultiBinary(2), MultiDiscrete([2, 2000]), Box(3, 4, ())]))
SPACES = [
    Sequence(POINT),
    Sequence(Discrete(4), stack=True),
    Sequence(ITEM),
    Tuple([POINT, Sequence(ITEM, stack=True)]),
    Graph(Discrete(3), None),
    Dict(own=Discrete(2000), a=Graph(POINT, Discrete(2)), b=Sequence(Tuple([POINT, POINT]))),
]
QUICK = {"threads": 1, "num_envs": 2, "eval_every": 0, "fused": False, "backend": "sync"}
PPO = QUICK | {"rollout_steps": 16, "minibatch_size": 16, "epochs": 1}


def policy_for(space, **settings):
    torch.manual_seed(0)
    policy = Policy(space, Box(-np.inf, np.inf, (3,)), Settings(**settings))
    for weights in policy.mlp.parameters():  # so that a small change of its features shows
        nn.init.normal_(weights, std=0.2)
    return policy


def by_pytorch(policy, obs):
    return policy.distribution(obs)[0]


@pytest.mark.parametrize("space", SPACES)
def test_kernels_and_pytorch_agree_whatever_the_padding(space):
    space.seed(0)
    samples, small, large = (
        [space.sample() for _ in range(5)],
        *(policy_for(space, max_items=n) for n in (32, 600)),
    )
    for policy in small, large:
        rows = [policy.observer.observations.flatten(obs) for obs in samples]
        policy.observer.update({path: np.stack([row[path] for row in rows]) for path in rows[0]})
    for obs in samples:
        for action in small.act(obs)[0], large.act(obs)[0], by_pytorch(large, obs):
            np.testing.assert_allclose(action, by_pytorch(small, obs), atol=1e-4)
    assert small._recordings._mirror is not None
    assert spaces.rebuild(spaces.describe(space)) == space


def test_order_does_not_matter_but_every_item_and_edge_does():
    rng = np.random.default_rng(0)
    nodes, edges = rng.uniform(-1, 1, (2, 5, 2)).astype(np.float32)
    links, order = rng.integers(5, size=(5, 2)), rng.permutation(5)
    act = partial(by_pytorch, policy_for(Sequence(POINT)))
    np.testing.assert_allclose(act(tuple(nodes[order])), act(tuple(nodes)), atol=1e-5)
    assert len({act(items).tobytes() for items in (nodes, nodes[:4], (), nodes[:1], nodes[[0, 0]], 0 * nodes[:1])}) == 6

    act = partial(by_pytorch, policy_for(Graph(POINT, POINT)))
    graph, shuffled = (
        GraphInstance(nodes, edges, links),
        GraphInstance(nodes[order], edges[::-1], order.argsort()[links][::-1]),
    )
    np.testing.assert_allclose(act(shuffled), act(graph), atol=1e-5)
    others = [graph._replace(edges=-edges), graph._replace(edge_links=links[:, ::-1]), GraphInstance(nodes, None, None)]
    for other in [*others, GraphInstance(nodes[:0], None, None)]:
        assert np.abs(act(other) - act(graph)).max() > 1e-3


def test_links_count_where_edges_have_no_features():
    act, nodes = partial(by_pytorch, policy_for(Graph(Discrete(3), None))), np.arange(3)
    one, other = (act(GraphInstance(nodes, None, np.array([link]))) for link in ([0, 1], [0, 2]))
    assert np.abs(one - other).max() > 1e-3


def test_padding_enters_neither_statistics_nor_features():
    policy = policy_for(Sequence(Box(0, 200, (1,))))
    observer = policy.observer
    obs = observer.observations.flatten([([100.0], [102.0]), (), ([104.0],)], (3,))
    observer.update(obs)
    assert (observer.items[0].normalizer.count, observer.items[0].normalizer.mean) == (3, 102)
    junk = obs | {"obs.items": np.where(obs["obs.mask"][..., None], obs["obs.items"], np.float32(77))}
    features = [policy.features(Inputs(each, np.ones(3, bool), np.zeros((3, 3)), np.zeros(3))) for each in (obs, junk)]
    assert torch.equal(*features)


@pytest.mark.parametrize(
    ("space", "obs", "message"),
    [
        (Sequence(Discrete(3)), (0,) * 5, "5 items.*max_items=4.*at least 5"),
        (Sequence(Discrete(3)), (3,), "outside its space"),
        (Sequence(POINT), ([1, 2, 3],), "has shape"),
        (Sequence(POINT), ([np.nan, 0],), "NaN"),
        (Sequence(POINT), 3, "does not fit"),
        (Sequence(Dict(a=POINT, b=POINT), stack=True), {"a": np.zeros((2, 2)), "b": np.zeros((1, 2))}, "in length"),
        (Graph(Discrete(3), None), GraphInstance([0], None, [[0, 0]] * 17), "17 edges.*max_items=4.*at least 5"),
        (Graph(Discrete(3), None), GraphInstance([0, 1], None, [[0, 2]]), "names node 2"),
        (Graph(Discrete(3), POINT), GraphInstance([0, 1], None, [[0, 1]]), "features for 0 edges"),
    ],
)
def test_what_does_not_fit_is_refused(space, obs, message):
    with pytest.raises(UsageError, match=message):
        policy_for(space, max_items=4).act(obs)


def test_the_default_leaves_room_beyond_what_random_play_meets():
    rooms = [Task(partial(Nearest, most), Settings()).max_items for most in (6, 300)]
    assert rooms[0] == 64 and 1000 < rooms[1] <= 1216
    with tp.Run("ppo", Nearest, eval_env=partial(Nearest, 40), threads=1) as run:
        assert run.settings.max_items == 160


def test_a_graph_is_learnt_in_kernels_and_every_door_takes_its_own_observations(tmp_path):
    run = tp.train("ppo", Linked, steps=6_000, threads=1, out=tmp_path)
    policy, env = tp.load(tmp_path), Linked()
    assert run.fused and policy.observation_space == env.observation_space
    assert tp.evaluate(policy, Linked, 10).mean_return > 9
    assert tp.evaluate(tp.load(tmp_path, max_items=64), Linked(most=50), 2).lengths == [10, 10]
    batch = [env.reset(seed=seed)[0] for seed in range(6)]
    assert policy.act_batch(batch)[0].tolist() == [policy.act(obs)[0] for obs in batch]
    assert np.isfinite(run.value(batch[0]))
    assert not check(Task(Linked, Settings()), 50).findings
    with pytest.raises(UsageError, match="Graph"):
        tp.export(policy, tmp_path / "policy.h")

    recording = tp.analysis.record(policy, env, episodes=2)
    assert recording.observations["node_mask"].shape == (2, 10, 32)
    logged = [{"observations": batch, "actions": [0, 1, 0, 1, 0, 1]}]
    for shown in recording, logged:
        assert tp.train("bc", Linked, demonstrations=shown, steps=64, max_items=9, **QUICK).steps >= 64


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("ppo", PPO | {"backend": "process", "workers": 1}),
        ("dqn", QUICK | {"warmup_steps": 16, "minibatch_size": 8, "updates_per_step": 0.1}),
        ("es", QUICK | {"population": 4}),
    ],
)
def test_too_many_items_stop_a_run_that_then_goes_on_with_more_room(algo, settings, tmp_path):
    run = tp.Run(algo, Nearest, steps=200, max_items=6, out=tmp_path, **settings)
    with pytest.raises(UsageError, match="max_items=6"):
        for report in run:
            run.set_env(most=6 if report.steps < 60 else 30)
    with pytest.raises(UsageError, match="max_items=6"):
        tp.resume(tmp_path, env=Nearest, max_items=5)
    resumed = tp.Run.resume(tmp_path, env=Nearest, max_items=30)
    assert resumed.steps == run.steps >= 60
    assert all(map(torch.equal, resumed.policy.parameters(), run.policy.parameters()))
    assert resumed.finish().steps >= 200 and tp.load(tmp_path).settings.max_items == 30


def test_too_many_items_in_an_evaluation_lose_no_training(tmp_path):
    given = {"env": Nearest, "eval_env": partial(Nearest, 30)}
    with pytest.raises(UsageError, match="max_items=6"):
        tp.train("ppo", steps=64, max_items=6, out=tmp_path, **given, **PPO | {"eval_every": 64})
    run = tp.resume(tmp_path, max_items=30, **given)
    assert run.steps == 64 and run.eval_return is not None


def test_resume_is_exact_and_workers_and_vector_environments_agree(tmp_path):
    settings = PPO | {"steps": 96, "fused": True}
    whole = tp.train("ppo", Nearest, **settings)
    with tp.Run("ppo", Nearest, out=tmp_path, **settings | {"backend": "process", "workers": 1}) as run:
        next(run)
    vector = gym.vector.SyncVectorEnv([Nearest] * 2)
    for other in tp.resume(tmp_path, env=Nearest), tp.train("ppo", vector, **settings):
        assert all(map(torch.equal, whole.policy.state_dict().values(), other.policy.state_dict().values()))


def test_a_wrapped_vector_environment_is_read_too():
    vector = gym.wrappers.vector.RecordEpisodeStatistics(gym.vector.SyncVectorEnv([partial(Sampled, SPACES[-1])] * 2))
    run = tp.train("ppo", vector, steps=32, **PPO)
    assert run.policy.act_batch(vector.reset(seed=0)[0])[0].shape == (2,)


class Pooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 4)

    def forward(self, obs):
        items, mask = obs["targets"]["items"], obs["targets"]["mask"]
        assert items.shape[1:] == (20, 1) and mask.shape[1:] == (20,) and mask.dtype == torch.bool
        return (self.layer(items - obs["agent"][:, None]).tanh() * mask[..., None]).sum(1)


def test_a_users_encoder_gets_all_the_rows_and_a_mask():
    run = tp.train("ppo", Nearest, encoder=Pooling(), max_items=20, steps=64, **PPO | {"fused": True})
    assert run.fused


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.kinds, self.cell = nn.Embedding(3, 2), nn.GRUCell(2, 3)

    def forward(self, obs, state):
        items, mask = obs["things"]["items"], obs["things"]["mask"]
        x = (self.kinds(items["kind"]) * items["at"]).masked_fill(~mask[..., None], 0).sum(1)
        state = self.cell(x + obs["own"], state)
        return 2 * state, state


def test_a_network_with_its_own_memory_gets_each_leaf_in_its_place_and_dtype():
    space = Dict([("things", Sequence(Dict([("kind", Discrete(3)), ("at", POINT)]))), ("own", POINT)])
    settings = Settings(max_items=4, outputs=["logits", "state"])
    policy = Policy(space, Discrete(3), settings, network=(network := Remembering()))
    at, own = torch.tensor([0.3, -0.8]), torch.tensor([0.5, 0.1])
    expected = (2 * network.cell(network.kinds.weight[2] * at + own)).softmax(0).detach()
    found = policy.distribution({"things": ({"kind": 2, "at": at.numpy()},), "own": own.numpy()})
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_an_encoder_is_not_tried_on_empty_sets():
    class Packing(nn.GRU):
        def forward(self, obs):
            packed = nn.utils.rnn.pack_padded_sequence(obs["items"], obs["mask"].sum(1), True, enforce_sorted=False)
            return super().forward(packed)[1][0]

    assert Policy(Sequence(POINT), Discrete(2), Settings(), encoder=Packing(2, 5)).encoder.features == 5


def test_a_run_from_before_sets_were_read_goes_on_without_them(tmp_path):
    with pytest.warns(UserWarning, match="will not see 'targets'"):
        tp.train("ppo", Nearest, steps=32, max_items=0, out=tmp_path, **PPO)
    config = tmp_path / "config.yaml"
    config.write_text(config.read_text().replace("max_items: 0\n", ""))
    run = tp.resume(tmp_path, env=Nearest, steps=64)
    assert list(run.policy.observation_space) == ["agent"]
    assert tp.evaluate(tp.load(tmp_path), partial(Nearest, 500), 1).lengths == [10]


@pytest.mark.parametrize("settings", [{"curiosity": "rnd"}, {"frame_stack": 2}])
def test_what_cannot_take_a_set_is_refused_by_name(settings):
    with pytest.raises(UsageError, match=f"{next(iter(settings))} cannot .* Sequence at obs.targets"):
        tp.Run("ppo", Nearest, **settings)


def test_sacs_critic_has_no_batch_norm_under_which_its_encoder_would_drift():
    settings = resolve("sac", partial(Linked, continuous=True), {})[0]
    assert (settings.critic_batch_norm, settings.layer_norm) == (False, True)
