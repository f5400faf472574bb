import pytest

from tests.manual import pages
from tropism.runs.validation import describe

AGAIN = "run `python -m tests.manual.pages`"


@pytest.mark.parametrize("path", ["docs/settings.md", "docs/combinations.md", "src/tropism/runs/options.py"])
def test_a_generated_page_is_current(path):
    assert (pages.ROOT / path).read_text(encoding="utf-8") == pages.PAGES[path](), AGAIN


def test_the_public_surface_is_the_pinned_one():
    pinned = (pages.ROOT / "tests/manual/surface.txt").read_text(encoding="utf-8").splitlines()
    found = pages.surface().splitlines()
    assert [line for line in pinned if line not in found] == [], "users rely on these: keep them"
    assert [line for line in found if line not in pinned] == [], f"if these are meant to be public for good, {AGAIN}"


def test_every_setting_is_described():
    assert [name for model in pages.MODELS.values() for name in model.model_fields if not describe(model, name)] == []
