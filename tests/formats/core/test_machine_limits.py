"""Containers' limits, as files in a folder that stands in for /sys/fs/cgroup."""

import os
from types import SimpleNamespace

import psutil
import pytest

from ctrmill.formats.core.compute import machine

V1 = "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n"
CASES = {
    "no cgroups": ("", {}, 10_000, 16),
    "v2 with no limit": ("0::/\n", {"memory.max": "max", "cpu.max": "max 100000"}, 10_000, 16),
    "v2": (
        "0::/\n",
        {
            "memory.max": "4000",
            "memory.current": "3000",
            "memory.stat": "anon 2500\nactive_file 200\ninactive_file 300\n",
            "cpu.max": "250000 100000",
        },
        1500,
        3,
    ),
    "v2 limited further up": (
        "0::/job/step\n",
        {"job/step/memory.max": "max", "job/memory.max": "900", "job/memory.current": "100", "job/cpu.max": "5 10"},
        800,
        1,
    ),
    "v1": (
        V1,
        {
            "memory/memory.limit_in_bytes": "4000",
            "memory/memory.usage_in_bytes": "3000",
            "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 1000\n",
            "cpu/cpu.cfs_quota_us": "400000",
            "cpu/cpu.cfs_period_us": "100000",
        },
        2000,
        4,
    ),
    "v1 with no limit": (
        V1,
        {"memory/memory.limit_in_bytes": str(2**63), "cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"},
        10_000,
        16,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_containers_limits_and_usage_count(case, tmp_path, monkeypatch):
    membership, contents, memory, cores = CASES[case]
    for name, content in {"membership": membership, **contents}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10_000))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    assert (machine.available_bytes(), machine.available_cores()) == (memory, cores)
