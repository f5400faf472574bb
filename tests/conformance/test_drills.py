import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="the drills count orphans through prctl")
def test_the_short_drills_pass():
    command = [sys.executable, "-m", "benchmarks.drills", "--kills", "7", "--tasks", "native", "--algos", "ppo"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
