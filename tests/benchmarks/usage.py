"""What processes have used, from Linux's /proc."""

import os
import re
from pathlib import Path


def tree(child):
    return [child.process.pid, *child.descendants()]


def _read(pid, name):
    try:
        return Path(f"/proc/{pid}/{name}").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return ""


def cpu_seconds(pids):
    """User and system time, with that of their children that have ended."""
    ticks = sum(int(field) for pid in pids for field in _read(pid, "stat").rpartition(")")[2].split()[11:15])
    return ticks / os.sysconf("SC_CLK_TCK")


def peak_mebibytes(pids):
    """The most that any one of them has had resident."""
    return max(int(size) for pid in pids for size in re.findall(r"VmHWM:\s*(\d+)", _read(pid, "status"))) / 1024
