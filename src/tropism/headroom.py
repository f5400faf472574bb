"""How much more memory can be had, and the refusal of what needs more."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from pathlib import Path

import psutil

from tropism.errors import UsageError

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_MEMORY_FILES = {  # by version of cgroups: the limit, the usage, and the prefix of the names in memory.stat
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    2: ("memory.max", "memory.current", ""),
}
_SLIGHT = 32 << 20  # bytes that are not worth asking the system about


def available(processes: bool = False) -> int:
    """Bytes that this process can still take. With `processes`, those that it and new ones can take between them."""
    machine = psutil.virtual_memory().available
    with suppress(OSError, RuntimeError, psutil.Error):  # Windows cannot say, where its performance counters are off
        machine += psutil.swap_memory().free
    return max(0, min([machine, *_left_in_cgroups(), *(() if processes else _left_under_limits())]))


def ensure(needed: int, subject: str, cure: str, processes: bool = False) -> None:
    """Refuse `subject`, which opens the message, if it needs more bytes than are available."""
    if needed > _SLIGHT and needed > (free := available(processes)):
        raise UsageError(f"{subject} needs {_size(needed)} of memory or more, but {_size(free)} is free. {cure}")


def _size(count: int) -> str:
    exact = Decimal(count)  # a float could overflow
    return f"{exact / 10**9:,.1f} GB" if count >= 10**9 else f"{exact / 10**6:.0f} MB"


def _left_under_limits() -> Iterator[int]:
    """What `ulimit -v` and `ulimit -d` leave. Only Linux holds a process to them."""
    if sys.platform == "linux":
        import resource

        used = psutil.Process().memory_info()
        for kind, taken in (resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, used.data):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                yield limit - taken


def _left_in_cgroups() -> Iterator[int]:
    """What a container or a cluster's job has left."""
    for version, group in cgroups("memory"):
        limit, usage, prefix = _MEMORY_FILES[version]
        with suppress(OSError, ValueError):  # a group may be out of sight, or have the limit "max"
            left = int((group / limit).read_text()) - int((group / usage).read_text())
            stat = dict(entry.split() for entry in (group / "memory.stat").read_text().splitlines())
            # Cached files count as used, but are dropped on demand. A checkpoint just read is one.
            yield left + sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))


def cgroups(controller: str) -> Iterator[tuple[int, Path]]:
    """The version and folder of each control group whose limits could hold: this process's own, and those above it."""
    paths: dict[str, str] = {}
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            paths |= dict.fromkeys(controllers.split(","), path.lstrip("/"))
    for version, name in (1, controller), (2, ""):
        own = Path(paths.get(name, ""))
        for group in own, *own.parents:
            yield version, _CGROUPS / name / group
