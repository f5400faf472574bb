import base64
import io
import json
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from tests.experiments.chores import DIAL
from tests.runs import small
from tropism.cli.main import main
from tropism.experiments import figures
from tropism.experiments.results import Score, gather

ODD = "<b onclick=x>$\\oops$ & '日本'"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.texts = set(), [], []
        self.feed(path.read_text(encoding="utf-8"))
        self.text = "\n".join(self.texts)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.sources += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(scope="module")
def forge(tmp_path_factory):
    """Makes a run's folder that has the given returns, one for each 32 steps."""
    model = small.train(DIAL, iterations=4, out=tmp_path_factory.mktemp("model")).out

    def forge(folder, returns=(0, 1, 2, 3), seed=0, steps=128, **metrics):
        folder.mkdir(parents=True)
        config = (model / "config.yaml").read_text().replace("\nseed: 0", f"\nseed: {seed}")
        (folder / "config.yaml").write_text(config.replace("\nsteps: 128", f"\nsteps: {steps}"))
        rows = [{"steps": 32 * n, "train_seconds": n, "return": value, **metrics} for n, value in enumerate(returns, 1)]
        (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return folder

    return forge


def test_a_page_has_curves_a_clip_and_the_settings_that_differ_and_needs_nothing_else(tmp_path):
    pytest.importorskip("pygame")
    for name, lr in (("slow", 0.00125), ("fast", 0.025)):
        small.train(out=tmp_path / name, lr=lr, max_episode_steps=8)
    assert main(["report", str(tmp_path / "slow"), str(tmp_path / "fast"), "--out", str(tmp_path / "page.html")]) == 0
    page = Page(tmp_path / "page.html")
    assert [source.partition(";")[0] for source in page.sources] == [
        f"data:image/{kind}" for kind in ("png", "gif", "gif", "png")
    ]
    assert Image.open(io.BytesIO(base64.b64decode(page.sources[1].partition(",")[2]))).n_frames > 1
    assert not page.tags & {"script", "link", "iframe"}
    differing = page.text.partition("\nSettings\n")[2].partition("Those that do not differ")[0]
    assert differing.split() == ["slow", "fast", "lr", "0.00125", "0.025"]


def test_a_run_in_progress_is_shown_as_far_as_it_has_got(tmp_path):
    with small.start(DIAL, out=tmp_path, checkpoint_every=64) as run:
        assert main(["report", str(tmp_path)]) == 0
        text = Page(tmp_path / "report.html").text
        assert "No episode has ended yet" in text and "it has had no checkpoint" in text
        next(run), next(run), next(run)
        with (tmp_path / "metrics.jsonl").open("a") as file:
            file.write('{"steps": 128, "ret')
        assert main(["report", str(tmp_path)]) == 0
    text = Page(tmp_path / "report.html").text
    assert "96 of 192" in text and "No clip of" in text and "cannot render" in text


def test_names_and_settings_stay_text(tmp_path, forge):
    for name, score in ((ODD, 1.0), ("plain", 2.0)):
        Score(score, 3, 128).write(forge(tmp_path / name, **{ODD: 1.0}))
    config = tmp_path / ODD / "config.yaml"
    config.write_text(config.read_text().replace("env_args: {}", "env_args: {bell: <script>x</script>}"))
    assert main(["report", str(tmp_path)]) == 0
    page = Page(tmp_path / "report.html")
    assert not page.tags & {"b", "script"}
    assert {ODD, f"plain beats {ODD}", "bell=<script>x</script>"} <= set(page.texts)


def test_runs_that_differ_only_by_seed_are_one_group(tmp_path, forge):
    for seed in (10, 2):
        forge(tmp_path / f"a/ppo/seed-{seed}", seed=seed)
        forge(tmp_path / f"loose-{seed}", seed=seed, steps=64)
    forge(tmp_path / "b/ppo/seed-2", seed=2, steps=96)
    groups = gather([tmp_path, tmp_path / "a"])
    assert [group.name for group in groups] == ["a/ppo", "b/ppo", f"{tmp_path.name}/loose-2 and 1 more"]
    assert [run.config.settings.seed for run in groups[0].runs] == [2, 10]
    shutil.copytree(tmp_path / "loose-2", tmp_path / "copy")
    assert [group.name for group in gather([tmp_path / "loose-2", tmp_path / "copy"])] == ["loose-2", "copy"]


def test_a_curve_over_seeds_stops_where_an_unfinished_run_has_got_to(tmp_path, forge):
    forge(tmp_path / "0", [0, 1, 2, 3, 4])
    forge(tmp_path / "1", [0, 2, 4, 6], seed=1)
    x, runs = figures.curves(gather([tmp_path])[0], "return", "steps")
    assert x[-1] == 160 and runs[-1].tolist() == [4, 6]
    forge(tmp_path / "2", [0, 9], seed=2)
    x, runs = figures.curves(gather([tmp_path])[0], "return", "steps")
    assert x[-1] == 64 and runs[-1].tolist() == [1, 2, 9]


def test_one_late_run_does_not_hide_the_others(tmp_path, forge):
    for seed in range(4):
        forge(tmp_path / str(seed), seed=seed)
    forge(tmp_path / "late", [3], seed=4, steps=32, train_seconds=99)
    assert figures.curves(gather([tmp_path])[0], "return", "train_seconds")[0][[0, -1]].tolist() == [1, 4]


def test_a_long_noisy_run_is_averaged(tmp_path, forge):
    forge(tmp_path / "run", [1, -1] * 5000)
    assert np.abs(figures.curves(gather([tmp_path])[0], "return", "steps")[1][2:]).max() < 0.05


def test_a_score_no_longer_counts_once_the_run_has_trained_on(tmp_path, forge):
    Score(1.0, 3, 96).write(forge(tmp_path / "run"))
    assert not len(gather([tmp_path])[0].scores)


def test_wrong_calls_and_damaged_files_are_named(tmp_path, forge, capsys):
    assert main(["report", str(tmp_path / "absent")]) == main(["report", str(tmp_path)]) == 2
    run = forge(tmp_path / "run", ["high"])
    assert main(["report", str(run), "--out", str(run / "config.yaml")]) == 2
    assert main(["report", str(run)]) == 1
    assert "metrics.jsonl holds something that is not a number" in capsys.readouterr().err
    (forge(tmp_path / "other") / "score.json").write_text("[]")
    assert main(["report", str(tmp_path / "other")]) == 1
    assert "score.json is not a score" in capsys.readouterr().err
