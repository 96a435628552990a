"""How much host memory this process may still take."""

from __future__ import annotations

import contextlib
from pathlib import Path

import psutil

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def free_host_memory() -> int:
    """In bytes. A batch system or a container may allow far less than the machine has free."""
    free = [psutil.virtual_memory().available]
    with contextlib.suppress(OSError):
        own = _CGROUPS / _MEMBERSHIP.read_text().rpartition("0::/")[2].strip()
        for group in (own, *own.parents):
            # The file is missing, or says "max", where there is no limit.
            with contextlib.suppress(OSError, ValueError):
                limit = int((group / "memory.max").read_text())
                free.append(max(limit - psutil.Process().memory_info().rss, 0))
    return int(min(free))
