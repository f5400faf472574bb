import os
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

# The network namespace keeps Ray from reaching anything, and the process namespace takes its daemons down at the end.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
WITH_LOOPBACK = ["sh", "-c", 'ip link set lo up && "$@"', "sh"]


@pytest.mark.skipif(find_spec("ray") is None, reason="the ray extra is not installed")
def test_a_two_node_cluster_gives_the_weights_of_a_local_run_even_when_workers_are_lost():
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, *WITH_LOOPBACK, "true"]).returncode:
        pytest.skip("Ray is only tested in a network namespace, and none can be made here")
    script = Path(__file__).with_name("two_nodes.py")
    with tempfile.TemporaryDirectory() as home:  # short, as the paths of Ray's sockets must be
        result = subprocess.run(
            [*ISOLATED, *WITH_LOOPBACK, sys.executable, script],
            env=os.environ | {"HOME": home, "RAY_TMPDIR": home},
            capture_output=True,
            text=True,
            timeout=600,
        )
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("passed: ") == script.read_text().count("\ndef check_")
