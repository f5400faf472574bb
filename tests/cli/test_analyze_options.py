import pytest

import tropism as tp
from tropism.cli.main import main


def test_the_window_the_emg_and_the_readings_reach_the_page(tmp_path, monkeypatch):
    tp.train("cem", "CartPole-v1", population=20, max_episode_steps=5, steps=1, eval_every=0, out=tmp_path)
    given = {}
    monkeypatch.setattr(tp.analysis, "write_page", lambda *_, recording, **options: given.update(options))
    files = "--rates m1.mat --reading transpose=true crop=[0,1] --emg emg.csv --emg-reading rate=1000"
    assert main(["analyze", str(tmp_path), "--window", "0.5", "--align", "time", *files.split()]) == 0
    assert given == {
        **{"rates": ["m1.mat"], "rate": None, "reading": {"transpose": True, "crop": [0, 1]}},
        **{"emg": ["emg.csv"], "emg_reading": {"rate": 1000}, "window": (0.5, None), "align": "time"},
    }


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--reading transpose=true", "given as --rates, and there are none"),
        ("--rates m1.mat --emg-reading rate=1", "given as --emg, and there are none"),
        ("--window 0 1 2", "a start and perhaps a stop"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(tmp_path, capsys, words, message):
    assert main(["analyze", str(tmp_path), *words.split()]) == 2
    assert message in capsys.readouterr().err
