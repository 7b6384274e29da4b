"""How much memory this process holds, and can take before the system or its container runs out."""

from __future__ import annotations

import math
import re
import sys
from pathlib import Path

from graphport.cores import control_groups, read_setting


def free_bytes(root: Path = Path("/")) -> float:
    """Infinite where no limit can be read, as on systems other than Linux."""
    own = root / "proc/self"
    limits = [_field(root / "proc/meminfo", "MemAvailable:", math.inf) * 1024]
    for group in control_groups(root, "memory"):
        limit = read_setting(group / "memory.max") or read_setting(group / "memory.limit_in_bytes")
        if limit.isdecimal():  # cached files give way, so they do not count
            limits.append(int(limit) - _field(group / "memory.stat", "(?:anon|total_rss)", 0))
    for name, used in ("Max address space", "VmSize:"), ("Max data size", "VmData:"):
        limits.append(_field(own / "limits", name, math.inf) - _field(own / "status", used, 0) * 1024)
    return min(limits)


def held_bytes() -> float:
    """Without mapped files."""
    return _field(Path("/proc/self/status"), "RssAnon:", 0) * 1024


def peak_bytes() -> int:
    """The most that this process has held. Linux's `ru_maxrss` would count its parent's too."""
    import resource  # which Windows lacks

    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return int(_field(Path("/proc/self/status"), "VmHWM:", 0)) * 1024


def _field(file: Path, name: str, default: float) -> float:
    found = re.search(rf"^{name}\s+(\d+)", read_setting(file), re.MULTILINE)
    return int(found[1]) if found else default
