"""The manual's examples. `<!-- not run -->` on the line before a fence leaves a Python block out."""

import re
import shlex
import sys
from pathlib import Path

import gymnasium as gym
import pytest

from tropism.cli import flags
from tropism.cli.main import COMMANDS
from tropism.runs.validation import validate

ROOT = Path(__file__).parents[2]
PAGES = {str(path.relative_to(ROOT)): path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(page, languages):
    """Each fenced block's first line, its code, and whether it is to be run."""
    text = page.read_text(encoding="utf-8")
    for found in re.finditer(rf"(<!-- not run -->\n)?^```(?:{languages})\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        yield text.count("\n", 0, found.start(2)), found[2], not found[1]


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_the_python_blocks_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    names = {"__name__": "__main__"}
    for line, code, wanted in blocks(page, "python"):
        compiled = compile("\n" * line + code, str(page), "exec")
        if wanted:
            exec(compiled, names)
    for name, spec in list(gym.registry.items()):
        if getattr(spec.entry_point, "__module__", None) == "__main__":
            del gym.registry[name]


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_the_commands_on_a_page_are_well_formed(page):
    for _, code, _ in blocks(page, "sh|bash|console|shell"):
        for line in re.findall(r"^(?:\$ )?tropism (\w.*)", code.replace("\\\n", " "), re.MULTILINE):
            command, *words = shlex.split(re.split(r" (?:\||>|&&) ", line)[0], comments=True)
            if "--help" not in words:
                parser = flags.Parser()
                COMMANDS[command].add_arguments(parser)
                args = flags.parse(parser, words)
                if command == "train":
                    validate("ppo" if args.algo == "auto" else args.algo, args.settings)


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_the_links_on_a_page_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
