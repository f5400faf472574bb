"""The results file: for each machine, one record a line, under a key such as `wide/rejax`, so that runs merge into it.

Other hardware or other versions count as another machine. The machine that was measured last comes last.
"""

import json
import platform
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock

from benchmarks.speed import environments

COMMITTED = Path(__file__).with_name("results.json")
Records = dict[str, Any]  # of one machine
_SHARED = ("tropism", "torch", "numba", "numpy", "gymnasium")


def machine() -> dict[str, Any]:
    cpu = Path("/proc/cpuinfo").read_text()
    model = re.search(r"^model name\s*: (.+)", cpu, re.MULTILINE)
    vectors = " with AVX-512" if "avx512f" in cpu else " with AVX2" * ("avx2" in cpu)
    return {
        "processor": (model[1] if model else platform.machine()) + vectors,
        "cores": len(environments.cores()),
        "gigabytes": round(psutil.virtual_memory().total / 1e9),
        "versions": {"Python": platform.python_version()} | {name: version(name) for name in _SHARED},
        "peers": [pin for pins in environments.PINS.values() for pin in pins],
    }


class Results:
    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> list[Records]:
        return json.loads(self.path.read_text()) if self.path.is_file() else []

    def comparable(self) -> Records:
        """The records of this hardware and these versions."""
        return next((records for records in self.read() if records["machine"] == machine()), {})

    def save(self, key: str, record: Any) -> None:
        """Another machine's records stay until this one has repeated them all."""
        environments.HOME.mkdir(exist_ok=True)
        with FileLock(environments.HOME / "results.lock"):
            records = self.comparable() | {"machine": machine(), key: _rounded(record)}
            others = [other for other in self.read() if other.keys() - records.keys()]
            draft = self.path.with_suffix(".draft")
            draft.write_text("[" + ", ".join(map(_as_json, [*others, records])) + "]\n")
            draft.replace(self.path)
        print(key, records[key], flush=True)


def _as_json(records: Records) -> str:
    lines = [f"{json.dumps(name)}: {json.dumps(records[name])}" for name in sorted(records)]
    return "{\n" + ",\n".join(lines) + "\n}"


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _rounded(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return float(f"{value:.4g}") if isinstance(value, float) else value
