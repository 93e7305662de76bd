"""The memory and cores that this process can use: the machine's, or less inside a container (cgroup v1 or v2)."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def _words(path: Path) -> list[str]:
    with suppress(OSError):
        return path.read_text().split()
    return []


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of those above it. A limit in any of them applies."""
    for line in _words(_MEMBERSHIP):
        controllers, _, path = line.partition(":")[2].partition(":")
        if controller in controllers.split(",") or not controllers:
            own = Path(path.lstrip("/"))
            yield from (_CGROUPS / (controllers and controller) / each for each in (own, *own.parents))


def available_bytes() -> int:
    """Memory that can be taken without swapping, and without passing a container's limit."""
    available = int(psutil.virtual_memory().available)
    for group in _groups("memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        used = _words(group / "memory.current") or _words(group / "memory.usage_in_bytes") or ["0"]
        if limit and limit[0].isdigit():
            words = _words(group / "memory.stat")
            stats = dict(zip(words[::2], words[1::2], strict=False))
            # Cached files count as used, but the kernel drops them before it refuses memory.
            cached = sum(int(stats.get(f"total_{key}", stats.get(key, 0))) for key in ("active_file", "inactive_file"))
            available = min(available, max(int(limit[0]) - max(int(used[0]) - cached, 0), 0))
    return available


def available_cores() -> int:
    """The cores that this process may run on, or its container's CPU quota, rounded up, if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _groups("cpu"):
        quota = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdigit():
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return max(cores, 1)
