"""A container or a SLURM allocation may allow a process less memory than its machine has.

Linux enforces such a limit through a *control group*. The groups form a tree, and the limit of any group above a
process's own holds for it too: SLURM limits the job's group, and puts the process three levels below.
"""

import os
from collections.abc import Iterator
from pathlib import Path

_OWN_GROUPS = Path("/proc/self/cgroup")
_GROUP_TREE = Path("/sys/fs/cgroup")
_MEBIBYTE = 2**20


def memory_limit() -> int | None:
    """Return the lowest limit on this process's memory, in bytes, or None if it has none."""
    return min([*_limits_of_control_groups(), *_limits_of_allocation()], default=None)


def _limits_of_control_groups() -> Iterator[int]:
    if not _OWN_GROUPS.exists():  # only Linux has them
        return

    for line in _OWN_GROUPS.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:  # version 2, which has one tree for all controllers
            tree, file_name = _GROUP_TREE, "memory.max"
        elif "memory" in controllers.split(","):  # version 1
            tree, file_name = _GROUP_TREE / "memory", "memory.limit_in_bytes"
        else:
            continue

        # A container may see only its own part of the tree, so not every level need exist.
        own_folder = Path(group.lstrip("/"))
        for folder in (own_folder, *own_folder.parents):
            limit_file = tree / folder / file_name
            if os.access(limit_file, os.R_OK):
                limit = limit_file.read_text().strip()
                if limit != "max":
                    yield int(limit)


def _limits_of_allocation() -> Iterator[int]:
    """Yield what SLURM says that the job was given, since some sites enforce that without control groups."""
    per_node = int(os.environ.get("SLURM_MEM_PER_NODE", 0))  # 0 asks for all of it
    per_cpu = int(os.environ.get("SLURM_MEM_PER_CPU", 0))
    cpus = int(os.environ.get("SLURM_CPUS_ON_NODE", 0))
    for mebibytes in (per_node, per_cpu * cpus):
        if mebibytes:
            yield mebibytes * _MEBIBYTE
