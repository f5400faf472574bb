import subprocess
from pathlib import Path


def test_make_refuses_an_old_python_and_leaves_no_venv(tmp_path):
    old = tmp_path / "python3"  # it fails the version check, and would make a venv if asked
    old.write_text('#!/bin/sh\n[ "$1" = -m ] && mkdir .venv\n')
    old.chmod(0o755)
    command = ["make", "-f", Path(__file__).parents[1] / "Makefile", f"PYTHON={old}", ".venv/bin/python"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode and "needs Python 3.11" in done.stderr and not (tmp_path / ".venv").exists()
