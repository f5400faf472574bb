import csv
from types import SimpleNamespace

import pytest

from tropism.cli.compare import show
from tropism.experiments.results import RunGroup, Score
from tropism.experiments.tables import Standings


def standings(*names):
    config = SimpleNamespace(settings=SimpleNamespace(seed=0, steps=8))
    run = SimpleNamespace(config=config, score=Score(-2.5, 1, 8), steps=8, seconds=1.0)
    return Standings(RunGroup(name, [run]) for name in names)


@pytest.mark.parametrize("name", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1+1"])
def test_a_name_or_an_error_is_never_a_formula_and_a_number_stays_a_number(tmp_path, name):
    standings(name, "ppo").write_csv(tmp_path, {("cem", 0): name, ("ars", 0): "stuck\r=1+1"})
    tables = {}
    for file in tmp_path.glob("*.csv"):
        with file.open(newline="") as text:
            tables[file.stem] = list(csv.reader(text))[1:]
    assert [row[:3] for row in tables["summary"]] == [[f"'{name}", "1", "-2.5"], ["ppo", "1", "-2.5"]]
    assert tables["improvement"][0][:2] == [f"'{name}", "ppo"]
    assert [row[-1] for row in tables["runs"]] == ["", "", f"'{name}", "stuck =1+1"]


def test_the_terminal_shows_names_as_typed(capsys):
    show(SimpleNamespace(standings=standings("[/b]:cat:", "=1+1")))
    assert "[/b]:cat: beats =1+1" in capsys.readouterr().out
