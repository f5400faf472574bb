"""Checks on a real two-node Ray cluster. `test_cluster.py` runs this in a network namespace that has only loopback.

With no argument it starts both nodes and calls itself with their address, so that starting and joining are both tried.
"""

import ipaddress
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import gymnasium as gym
import psutil
import pytest

from tropism.errors import RunError, UsageError
from tropism.workers import cluster


class DiesOnce(gym.Wrapper):
    """CartPole, where the first copy to take its 40th step kills its own process."""

    def __init__(self, marker):
        super().__init__(gym.make("CartPole-v1"))
        self.marker, self.steps = marker, 0

    def step(self, action):
        self.steps += 1
        if self.steps == 40 and self.marker is not None and first_to_claim(self.marker):
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)


class Dawdles(DiesOnce):
    """Takes a while over each step, and hangs in its 13th."""

    def __init__(self):
        super().__init__(None)

    def step(self, action):
        time.sleep(600 if self.steps == 12 else 0.2)
        return super().step(action)


def first_to_claim(marker):
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def weights(algo, env, **settings):
    import tropism as tp

    run = tp.train(algo, env, seed=0, out=None, eval_every=0, progress=False, threads=1, **settings)
    return {name: tensor.tolist() for name, tensor in run.policy.state_dict().items()}


def check_the_pool_spans_both_nodes_and_names_failures(address, folder):
    def work(held, item, offset):
        if item == "node":
            return sys.modules["ray"].get_runtime_context().get_node_id()
        if item == "hang":
            time.sleep(600)
        if item == "poison":
            os._exit(1)
        return held + offset + 1 / item

    with closing(cluster.Pool(2, address, setup=lambda: 100, timeout=5)) as pool:
        assert len(set(pool.map(work, ["node", "node"], 0))) == 2
        assert pool.map(work, [1, 2, 4], 10) == [111, 110.5, 110.25]
        results = dict(pool.as_completed(work, ["hang", "poison", 0, 1], 0, keep_going=True))
        assert "has hung" in str(results[0]) and "ended 3 workers" in str(results[1]) and results[3] == 101
        with pytest.raises(RunError, match=r"(?s)Worker \d failed. ZeroDivisionError.*in work"):
            pool.map(work, [0], 0)


def check_ppo_matches_process_though_an_actor_is_killed(address, folder):
    train = partial(weights, "ppo", steps=512, num_envs=4, rollout_steps=32, minibatch_size=64, workers=2)
    on_ray = train(partial(DiesOnce, folder / "ppo"), backend="ray", ray_address=address)
    assert (folder / "ppo").exists()
    assert on_ray == train(partial(DiesOnce, None), backend="process")


def check_a_curriculum_reaches_the_actors_and_the_successor_of_a_killed_one(address, folder):
    import tropism as tp

    def follow(marker, **where):
        settings = {"steps": 256, "num_envs": 2, "rollout_steps": 16, "workers": 2, "eval_every": 0, "threads": 1}
        run = tp.Run("ppo", partial(DiesOnce, marker), **settings, **where)
        for report in run:
            run.set_env(gravity=report.steps / 4)
        return {name: tensor.tolist() for name, tensor in run.policy.state_dict().items()}

    on_ray = follow(folder / "ppo", backend="ray", ray_address=address)
    assert (folder / "ppo").exists()
    assert on_ray == follow(None, backend="sync")


def check_the_time_out_of_an_actor_that_acts_is_for_a_step(address, folder):
    import tropism as tp

    settings = {"num_envs": 1, "rollout_steps": 12, "worker_timeout": 2, "eval_every": 0, "ray_address": address}
    with closing(tp.Run("ppo", Dawdles, backend="ray", **settings)) as run:
        next(run)
        with pytest.raises(RunError, match=r"Worker 0 \(environment 0\) has hung"):
            next(run)


def check_es_matches_a_local_run_though_a_worker_is_killed_in_mid_generation(address, folder):
    train = partial(weights, "es", steps=3_000, population=32, workers=2)
    on_ray = train(partial(DiesOnce, folder / "es"), backend="ray", ray_address=address)
    assert (folder / "es").exists()
    assert on_ray == train(partial(DiesOnce, None), backend="sync")


def check_an_experiment_spreads_its_runs_and_their_folders_come_home(address, folder):
    import tropism as tp
    from tropism.cli.main import main

    options = f"--trials 3 --seeds 1 --steps 2000 --no-clips --backend ray --workers 2 --ray-address {address}"
    assert main(["tune", "cem", "CartPole-v1", "--out", str(folder), *options.split()]) == 0
    [run] = folder.glob("recheck/trial-*/seed-0")
    on_ray = {name: tensor.tolist() for name, tensor in tp.load(run).state_dict().items()}
    assert on_ray == weights("cem", "CartPole-v1", config=folder / "best.yaml")


def assert_local_instance_keeps_to_itself():
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    assert not [p for p in family if any(word.endswith("dashboard/dashboard.py") for word in p.cmdline()[:3])]
    listening = {c.laddr.ip for p in family for c in p.net_connections() if c.status == psutil.CONN_LISTEN}
    assert listening and all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listening), (
        listening
    )
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def lead():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(UsageError, match="Could not join a Ray cluster"):
            cluster.connect(f"127.0.0.1:{unused.getsockname()[1]}")
    ray = cluster.connect()
    with closing(cluster.Pool(1)) as pool:
        assert pool.map(lambda held, item: -item, [1]) == [-1]
        assert_local_instance_keeps_to_itself()
    with pytest.raises(UsageError, match="has a local Ray instance"):
        cluster.connect("auto")
    address = ray.get_runtime_context().gcs_address
    from ray._private.node import Node  # what `ray start` builds. The command itself looks for an outward address
    from ray._private.parameter import RayParams

    with cluster._on_loopback():
        options = {"num_cpus": 1, "object_store_memory": 100 << 20, "min_worker_port": 0, "max_worker_port": 0}
        Node(RayParams(gcs_address=address, node_ip_address="127.0.0.1", **options), head=False)
        subprocess.run([sys.executable, __file__, address], check=True)


def join(address):
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            with tempfile.TemporaryDirectory() as folder:
                check(address, Path(folder))
            print(f"passed: {name}", flush=True)


if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Run this only where there is nothing but loopback."
    join(sys.argv[1]) if sys.argv[1:] else lead()
