import psutil
import pytest

from tests.experiments.chores import chore
from tropism.errors import UsageError
from tropism.experiments import workers
from tropism.experiments.workers import Placement


def test_workers_are_kept_from_item_to_item_and_a_failure_costs_only_its_own():
    done, ahead = {}, []

    def items():
        for count, item in enumerate([1, "raise", 2, 3, "die", 4, 5, 6]):
            ahead.append(count - len(done))
            yield item

    with Placement.split({"workers": 2})[0].open(8) as pool:
        done.update(pool.results(chore, items()))
    assert "ZeroDivisionError: on purpose" in str(done.pop("raise")) and "signal 9" in str(done.pop("die"))
    assert sorted(done) == [1, 2, 3, 4, 5, 6] and 2 <= len(set(done.values())) <= 3
    assert max(ahead) == 1  # nothing is drawn before a worker is free for it
    assert not any(map(psutil.pid_exists, done.values()))


def test_a_worker_that_does_not_heed_an_interruption_is_killed(monkeypatch):
    monkeypatch.setattr(workers, "_SAVE_SECONDS", 0.3)
    done = {}
    with pytest.raises(KeyboardInterrupt), Placement.split({"workers": 1})[0].open(3) as pool:
        done.update(pool.results(chore, [1, "hang", 2]))
    assert list(done) == [1] and not psutil.pid_exists(done[1])


def test_each_run_keeps_to_one_core_and_never_starts_ray_itself():
    pytest.importorskip("ray")
    placement, inner = Placement.split({"backend": "ray", "workers": "8", "ray_address": "head:6379", "lr": 1})
    assert placement == Placement(workers=8, threads=1, ray=True, address="head:6379")
    assert inner == {"backend": "auto", "workers": 1, "threads": 1, "ray_address": None, "lr": 1}
    with pytest.raises(UsageError, match="needs --backend ray"):
        Placement.split({"ray_address": "head:6379"})
