"""Control groups as SLURM, systemd and containers lay them out."""

import pytest

from resources.runtime import memory_limits
from resources.runtime.capacity import Machine

MB = 2**20
STEP = "system.slice/slurmstepd.scope/job_7/step_0"
OLD_JOB = "slurm/uid_1000/job_7"
UNLIMITED = 9223372036854771712  # as version 1 writes it


@pytest.fixture
def system(tmp_path, monkeypatch):
    monkeypatch.setattr(memory_limits, "_OWN_GROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(memory_limits, "_GROUP_TREE", tmp_path / "tree")
    for name in ("SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU", "SLURM_CPUS_ON_NODE"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path


@pytest.mark.parametrize(
    ("groups", "limits"),
    [
        (
            f"0::/{STEP}/user/task_0",
            {f"{STEP}/user/task_0/memory.max": "max", "system.slice/slurmstepd.scope/job_7/memory.max": 300 * MB},
        ),
        (
            f"5:cpu,cpuacct:/\n4:memory:/{OLD_JOB}/step_0\n0::/",
            {
                "memory/memory.limit_in_bytes": UNLIMITED,
                f"memory/{OLD_JOB}/memory.limit_in_bytes": 300 * MB,
                f"memory/{OLD_JOB}/step_0/memory.limit_in_bytes": 400 * MB,
            },
        ),
        ("0::/", {"memory.max": 300 * MB}),
        ("4:memory:/docker/0123abcd", {"memory/memory.limit_in_bytes": 300 * MB}),
    ],
    ids=["SLURM, version 2", "SLURM, version 1", "a container, version 2", "a container, version 1"],
)
def test_the_machines_memory_is_the_lowest_limit_above_the_process(system, groups, limits):
    (system / "cgroup").write_text(groups + "\n")
    for name, limit in limits.items():
        path = system / "tree" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{limit}\n")
    assert Machine.here().memory_bytes == 300 * MB


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"SLURM_MEM_PER_NODE": "300"}, 300 * MB),
        ({"SLURM_MEM_PER_CPU": "100", "SLURM_CPUS_ON_NODE": "3"}, 300 * MB),
        ({"SLURM_MEM_PER_NODE": "0", "SLURM_CPUS_ON_NODE": "3"}, None),
        ({}, None),
    ],
)
def test_an_allocation_counts_without_control_groups(system, monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert memory_limits.memory_limit() == expected
