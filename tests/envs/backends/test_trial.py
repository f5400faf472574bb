import pytest

from tests.envs.specimens import Counter
from tropism.envs.backends import trial
from tropism.envs.task import Task
from tropism.settings import Settings


@pytest.mark.parametrize(
    ("seconds", "idle", "backend"), [(2e-4, 2, "process"), (2e-4, 0, "sync"), (2e-3, 0, "process")]
)
def test_on_a_busy_machine_only_slow_steps_go_to_workers(monkeypatch, seconds, idle, backend):
    run = trial._trial
    monkeypatch.setattr(trial, "_trial", lambda recipe: (seconds, run(recipe)[1]))
    monkeypatch.setattr(trial, "cores", lambda: 2)
    monkeypatch.setattr(trial, "idle_cores", lambda: idle)
    assert Task(Counter, Settings(num_envs=8, steps=1_000_000)).backend == backend


@pytest.mark.parametrize(
    ("seconds", "rollout_steps", "pays"), [(4e-5, 128, True), (4e-5, 16, False), (4e-5, 1, False), (1e-5, 128, False)]
)
def test_quick_steps_go_to_workers_only_in_long_rollouts_and_if_load_could_not_hurt(
    monkeypatch, seconds, rollout_steps, pays
):
    monkeypatch.setattr(trial, "idle_cores", lambda: 2)
    assert trial._worth_it(seconds, Settings(num_envs=8, steps=10**8), 2, rollout_steps) == pays
