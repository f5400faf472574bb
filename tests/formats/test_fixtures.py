import json
import shutil
from itertools import product

import pytest

import tropism as tp
from tests.formats import fixtures
from tests.runs.small import reports
from tropism import storage
from tropism.errors import FormatError
from tropism.learners.registry import LEARNERS

FIRST = ["ppo", "a2c", "sac", "es", "ars", "cem"]


@pytest.mark.parametrize(("version", "algo"), [*product([1], FIRST), *product(range(2, storage.FORMAT + 1), LEARNERS)])
def test_a_run_of_every_released_format_acts_as_it_did_and_resumes(version, algo, tmp_path):
    folder = shutil.copytree(fixtures.HERE / f"format-{version}" / algo, tmp_path / "run")
    expected, before = json.loads((folder / "expected.json").read_text()), reports(folder)
    assert fixtures.actions(tp.load(folder)) == pytest.approx(expected["actions"], abs=1e-5)
    run = tp.Run.resume(folder)
    assert run.steps == expected["steps"]
    assert fixtures.actions(run.policy) == pytest.approx(expected["actions"], abs=1e-5)
    assert run.finish().steps > expected["steps"]
    assert reports(folder)[: len(before)] == before


@pytest.mark.parametrize(("kind", "call"), [("policy", tp.load), ("checkpoint", tp.resume)])
def test_a_newer_format_is_refused_by_name(kind, call, tmp_path, monkeypatch):
    folder = shutil.copytree(fixtures.HERE / "format-1" / "ppo", tmp_path / "run")
    with monkeypatch.context() as later:
        later.setattr(storage, "FORMAT", 99)
        storage.save(folder / f"{kind}.safetensors", kind, {})
    with pytest.raises(FormatError, match=rf"{kind}.safetensors has format 99.*Upgrade Tropism"):
        call(folder)


def test_only_an_old_run_itself_reads_files_by_the_old_rules(tmp_path):
    folder = shutil.copytree(fixtures.HERE / "format-2" / "ppo", tmp_path / "run")
    with tp.Run.resume(folder) as old:
        assert old.settings.old_readings
    policy = tp.load(fixtures.HERE / "format-2" / "ppo")
    assert policy.notes["task"]["old_readings"]
    with tp.Run("ppo", policy.notes["env"], init_from=folder) as new:
        assert new.settings.observer_version == 2 and not new.settings.old_readings
