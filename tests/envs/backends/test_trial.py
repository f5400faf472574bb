import pytest

from tests.envs.specimens import Counter
from tropism.envs.backends import trial
from tropism.envs.task import Task
from tropism.settings import Settings


@pytest.mark.parametrize(
    ("seconds", "idle", "backend"), [(2e-4, 2, "process"), (2e-4, 0, "sync"), (2e-3, 0, "process")]
)
def test_on_a_busy_machine_only_slow_steps_go_to_workers(monkeypatch, seconds, idle, backend):
    run = trial._Trial.run
    monkeypatch.setattr(trial._Trial, "run", lambda self: (seconds, run(self)[1]))
    monkeypatch.setattr(trial, "cores", lambda: 2)
    monkeypatch.setattr(trial, "idle_cores", lambda: idle)
    assert Task(Counter, Settings(num_envs=8, steps=1_000_000)).backend == backend
