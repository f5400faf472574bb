import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
PROMISES = {  # what each example's own variables must show when it ends
    "black_box": lambda found: found["best"].value > found["tracking"](found["start"]) / 2,
    "evolve_then_fine_tune": lambda found: found["before"] > -200 and found["after"] > -100,
    "own_environment": lambda found: found["error"] < 0.7 and found["watts"][0] > 2000,
    "own_learner": lambda found: found["score"] > 400,
    "own_loop": lambda found: not found["run"].finished and found["score"] > 400,
    "own_network": lambda found: found["score"] > 400,
    "quadrotor": lambda found: max(found["distances"]) < 0.2 and found["run"].settings.backend == "native",
}


@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES.glob("*.py")))
def test_an_example_does_what_it_says_and_leaves_nothing_behind(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert PROMISES[name](runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__"))
    assert not list(tmp_path.iterdir())
