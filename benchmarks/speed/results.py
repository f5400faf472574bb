"""The results file: one record a line, under a key such as `wide/rejax`, so that separate runs merge into it."""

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
_SHARED = ("tropism", "torch", "numba", "numpy", "gymnasium")


def machine() -> dict[str, Any]:
    cpu = Path("/proc/cpuinfo").read_text()
    model = re.search(r"^model name\s*: (.+)", cpu, re.MULTILINE)
    return {
        "processor": (model[1] if model else platform.machine()) + " with AVX-512" * ("avx512f" in cpu),
        "cores": len(environments.cores()),
        "gigabytes": round(psutil.virtual_memory().total / 1e9),
        "versions": {"Python": platform.python_version()} | {name: version(name) for name in _SHARED},
        "peers": [pin for pins in environments.PINS.values() for pin in pins],
    }


class Results:
    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> dict[str, Any]:
        return json.loads(self.path.read_text()) if self.path.is_file() else {}

    def comparable(self) -> dict[str, Any]:
        """The records, unless they were taken on other hardware or with other versions."""
        records = self.read()
        return records if records.get("machine") == machine() else {}

    def save(self, key: str, record: Any) -> None:
        environments.HOME.mkdir(exist_ok=True)
        with FileLock(environments.HOME / "results.lock"):
            if self.read() and not self.comparable():
                print(f"{self.path.name} was taken on other hardware or versions, so it starts afresh.")
            records = self.comparable() | {"machine": machine(), key: _rounded(record)}
            lines = [f"{json.dumps(name)}: {json.dumps(records[name])}" for name in sorted(records)]
            draft = self.path.with_suffix(".draft")
            draft.write_text("{\n" + ",\n".join(lines) + "\n}\n")
            draft.replace(self.path)
        print(key, records[key], flush=True)


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _rounded(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return float(f"{value:.4g}") if isinstance(value, float) else value
