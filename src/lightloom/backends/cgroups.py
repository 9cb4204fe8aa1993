"""The memory limits of this process's Linux control groups, in cgroup v1 and v2.

A container or a batch scheduler limits memory far below what the host reports as available, and the
kernel kills a process that exceeds the limit of its own group or of any ancestor.
"""

import os
import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

PROC_DIRECTORY = Path("/proc/self")
_UNLIMITED_BYTES = 1 << 62  # v1 reports "no limit" as a number near 2**63.


class _FileNames(NamedTuple):
    """The interface of one version of the memory controller."""

    limits: tuple[str, ...]
    usage: str
    reclaimable_keys: tuple[str, ...]  # In `memory.stat`. They exclude tmpfs and shared memory.


_FILE_NAMES = {
    "cgroup": _FileNames(
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
    # Above `memory.high`, the kernel throttles a process until it makes almost no progress.
    "cgroup2": _FileNames(
        ("memory.max", "memory.high"),
        "memory.current",
        ("active_file", "inactive_file", "slab_reclaimable"),
    ),
}


class MemoryLimit(NamedTuple):
    """A limit on this process's memory, and how much can still be allocated under it."""

    description: str
    total_bytes: int
    free_bytes: int


def read_cgroup_limits() -> Iterator[MemoryLimit]:
    """Yield the limit of each group that has one. Page cache that can be reclaimed counts as free.

    Missing and unreadable files impose no limit.
    """
    memberships = _read_text(PROC_DIRECTORY / "cgroup")
    for file_system, directory, is_mount_point in _find_groups(PROC_DIRECTORY, memberships):
        names = _FILE_NAMES[file_system]
        limit = min(_read_integer(directory / name, _UNLIMITED_BYTES) for name in names.limits)
        if file_system == "cgroup" and is_mount_point:
            # v1 also reports the limits of ancestors that a container's mount hides.
            limit = min(limit, _read_statistics(directory).get("hierarchical_memory_limit", limit))
        if limit < _UNLIMITED_BYTES:
            statistics = _read_statistics(directory)
            reclaimable = sum(statistics.get(key, 0) for key in names.reclaimable_keys)
            used = max(_read_integer(directory / names.usage, 0) - reclaimable, 0)
            yield MemoryLimit("the cgroup memory limit", limit, max(limit - used, 0))


@lru_cache(maxsize=1)
def _find_groups(proc_directory: Path, memberships: str) -> list[tuple[str, Path, bool]]:
    """Return the file system type and directory of each visible group, and if it is a mount point.

    Args:
        proc_directory: The process's directory in /proc.
        memberships: The text of its `cgroup` file, which changes when the process is moved.
    """
    paths = {}
    for controllers, path in re.findall(r"^\d+:([^:\n]*):(/.*)$", memberships, re.MULTILINE):
        if not controllers or "memory" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    groups = []
    for file_system, root, mount_point in _read_memory_mounts(proc_directory):
        if file_system in paths and paths[file_system].is_relative_to(root):
            relative_path = paths[file_system].relative_to(root)
            if ".." not in relative_path.parts:  # Otherwise the group is outside the namespace.
                groups += [
                    (file_system, mount_point / path, not path.parts)
                    for path in (relative_path, *relative_path.parents)
                ]
    return groups


def _read_memory_mounts(proc_directory: Path) -> Iterator[tuple[str, str, Path]]:
    """Yield the file system type, root group and mount point of each memory controller."""
    pattern = r"^(?:\S+ ){3}(\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$"
    mounts = re.findall(pattern, _read_text(proc_directory / "mountinfo"), re.MULTILINE)
    for root, mount_point, file_system, options in mounts:
        if file_system == "cgroup2" or "memory" in options.split(","):
            yield file_system, _unescape_path(root), Path(_unescape_path(mount_point))


def _unescape_path(text: str) -> str:
    """Decode the octal escapes that `mountinfo` uses for whitespace and backslashes."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), text)


def _read_statistics(directory: Path) -> dict[str, int]:
    entries = re.findall(r"^(\w+) (\d+)$", _read_text(directory / "memory.stat"), re.MULTILINE)
    return {key: int(value) for key, value in entries}


def _read_integer(path: Path, default: int) -> int:
    text = _read_text(path).strip()
    return int(text) if text.isdecimal() else default


def _read_text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
