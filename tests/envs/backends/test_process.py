import signal
import subprocess
import sys
import threading
from contextlib import closing
from functools import partial

import numpy as np
import psutil
import pytest

from tests.envs.specimens import Counter, Faulty, Nested, play
from tropism.envs.task import Task
from tropism.errors import RunError, UsageError
from tropism.settings import Settings


def opened(source, size, backend="process", **settings):
    return closing(Task(source, Settings(backend=backend, **settings)).open(size))


@pytest.mark.parametrize(("source", "workers"), [(Nested, 2), (Counter, 1)])
def test_workers_give_what_sync_gives(source, workers):
    results = []
    for backend in ("sync", "process"):
        with opened(source, 5, backend, workers=workers) as batch:
            transitions, some = play(batch, source.action_space, 20), np.array([1, 3, 4])
            results.append((transitions, batch.step(np.array([source.action_space.sample() for _ in some]), some)))
    np.testing.assert_equal(*results)
    assert [worker.process.returncode for worker in batch.workers] == [0] * workers


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("raise", r"failed. Faulty, environment 1, at step 1 .* KeyError: 'no such gear'.*specimens.py.* in step"),
        ("exit", "exited with status 3"),
        ("crash", r"was killed by signal 11 .*specimens.py.* in step"),
        ("hang", r"has hung: it was silent for 1 s.*specimens.py.* in step"),
    ],
)
def test_a_failing_worker_is_named_with_the_cause_and_none_is_left(fault, words):
    with opened(partial(Faulty, fault), 2, workers=1, worker_timeout=1) as batch:
        batch.reset(np.arange(2), np.arange(2))
        with pytest.raises(RunError, match=rf"(?s)^Worker 0 \(environments 0 to 1\) {words}") as caught:
            batch.step(np.array([0, 2]))
        assert "tropism/envs" not in str(caught.value)
        assert not any(psutil.pid_exists(worker.process.pid) for worker in batch.workers)


def test_a_factory_that_cannot_be_pickled_is_refused_with_the_way_out():
    lock = threading.Lock()
    with pytest.raises(UsageError, match=r"cannot be sent to a worker.*backend='sync'"):
        opened(lambda: lock and Counter(), 2)


UNGUARDED_SCRIPT = """
import os, signal, sys
import gymnasium as gym, numpy as np
from tropism.envs.task import Task
from tropism.settings import Settings

class Mine(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return int("torch" in sys.modules or "numba" in sys.modules), {}

    def step(self, action):
        print(os.getpid(), flush=True)
        sum(range(10**15))  # never lets go of the GIL

gym.register("Mine-v0", "__main__:Mine")
batch = Task(lambda: gym.make("Mine-v0"), Settings(backend="process")).open(1)
for interrupt in (signal.SIGINT, signal.SIGTERM):
    batch.workers[0].process.send_signal(interrupt)
print(batch.reset(np.array([0]), np.array([0]))["obs"][0], flush=True)
batch.step(np.array([0]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a worker needs the GIL to follow its parent")
def test_workers_run_an_unguarded_script_stay_light_ignore_interrupts_and_die_with_their_parent(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    with subprocess.Popen([sys.executable, tmp_path / "script.py"], stdout=subprocess.PIPE, text=True) as parent:
        try:
            assert parent.stdout.readline() == "0\n"
            worker = psutil.Process(int(parent.stdout.readline()))
            assert not [m.path for m in worker.memory_maps() if m.path.startswith("/dev/shm")]
        finally:
            parent.send_signal(signal.SIGKILL)
        assert parent.communicate(timeout=30)[0] == ""  # the pipe closes once the worker, which shares it, has gone
