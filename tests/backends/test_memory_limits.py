"""The memory guard under control groups, which are mock files here, and resource limits."""

import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch
from oracles import build_encoding_circuit

import lightloom as ll
from lightloom.backends import buffers, cgroups, memory
from lightloom.backends.cpu import runner

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these limits")

GB = 10**9
CPU = torch.device("cpu")
HOST_BYTES = 100 * GB
V1_UNLIMITED = 9223372036854771712


class MockCgroups:
    """A mock /proc/self, and mock cgroup file systems whose path has a space."""

    def __init__(self, directory):
        self.directory = directory
        self.mount_lines = ["22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw"]

    def add_mount(self, name, file_system, options="rw", root="/"):
        mount_point = str(self.directory / "cgroup fs" / name).replace(" ", r"\040")
        self.mount_lines.append(
            f"30 22 0:26 {root} {mount_point} rw,nosuid shared:4 - {file_system} cgroup {options}"
        )
        (self.directory / "mountinfo").write_text("\n".join(self.mount_lines) + "\n")

    def set_memberships(self, *lines):
        (self.directory / "cgroup").write_text("\n".join(lines) + "\n")

    def write_group(self, path, stat=None, **files):
        directory = self.directory / "cgroup fs" / path
        directory.mkdir(parents=True, exist_ok=True)
        if stat:
            files["stat"] = "\n".join(f"{key} {value}" for key, value in stat.items())
        for name, value in files.items():
            (directory / f"memory.{name}").write_text(f"{value}\n")


@pytest.fixture
def mock(monkeypatch, tmp_path):
    monkeypatch.setattr(cgroups, "PROC_DIRECTORY", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=HOST_BYTES))
    return MockCgroups(tmp_path)


@pytest.fixture
def container(mock):
    """A cgroup v2 namespace, whose own group is the root of the mount."""
    mock.add_mount("v2", "cgroup2")
    mock.set_memberships("0::/")
    return mock


def test_without_cgroups_the_host_is_the_limit(mock):
    assert memory.get_free_bytes(CPU) == HOST_BYTES
    assert memory._select_check_threshold() == 256 << 20
    with pytest.raises(
        MemoryError, match=r"^A would need about 101\.0 GB, but 100\.0 GB is free\."
    ):
        memory.check_memory(101 * GB, CPU, "A", "")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"max": 4 * GB, "current": GB}, 3 * GB),
        ({"max": "max", "high": "max", "current": GB}, HOST_BYTES),
        ({"max": 4 * GB, "high": 2 * GB, "current": GB}, GB),
        ({"max": 500 * GB, "current": GB}, HOST_BYTES),
        ({"max": GB, "current": 2 * GB}, 0),
        ({"max": 4 * GB}, 4 * GB),
        ({"max": "", "current": "-"}, HOST_BYTES),
    ],
    ids=["limit", "no limit", "high", "above host", "exceeded", "no usage", "malformed"],
)
def test_v2_limits(container, files, expected):
    container.write_group("v2", **files)
    assert memory.get_free_bytes(CPU) == expected


def test_page_cache_is_free_but_shared_memory_is_not(container):
    stat = {"anon": GB, "file": 7 * GB, "shmem": 2 * GB, "active_file": GB, "inactive_file": 4 * GB}
    container.write_group("v2", stat, max=8 * GB, current=8 * GB)
    assert memory.get_free_bytes(CPU) == 5 * GB


def test_the_tightest_ancestor_binds_and_a_moved_process_is_followed(mock):
    mock.add_mount("v2", "cgroup2")
    mock.write_group("v2/jobs", max=20 * GB, current=18 * GB)
    mock.write_group("v2/jobs/job:1", max=8 * GB, current=GB)
    mock.write_group("v2/jobs/job:1/task", max="max", current=GB)
    mock.write_group("v2/other", max=5 * GB, current=GB)
    mock.set_memberships("0::/jobs/job:1/task")
    assert memory.get_free_bytes(CPU) == 2 * GB
    mock.write_group("v2/jobs", current=2 * GB)
    assert memory.get_free_bytes(CPU) == 7 * GB
    mock.set_memberships("0::/other")
    assert memory.get_free_bytes(CPU) == 4 * GB


def test_a_group_outside_the_namespace_ignores_its_limit(container):
    container.set_memberships("0::/../other")
    container.write_group("v2", max=GB, current=0)
    assert memory.get_free_bytes(CPU) == HOST_BYTES


def test_nested_v1_groups_in_a_hybrid_hierarchy(mock):
    mock.add_mount("unified", "cgroup2")
    mock.add_mount("cpu", "cgroup", "rw,cpu,cpuacct")
    mock.add_mount("memory", "cgroup", "rw,memory")
    mock.set_memberships("5:memory:/slurm/job", "3:cpu,cpuacct:/other", "0::/")
    mock.write_group("memory", limit_in_bytes=V1_UNLIMITED, usage_in_bytes=50 * GB)
    mock.write_group("memory/slurm/job", limit_in_bytes=V1_UNLIMITED, usage_in_bytes=GB)
    assert memory.get_free_bytes(CPU) == HOST_BYTES
    stat = {"inactive_file": 0, "total_inactive_file": 2 * GB, "total_active_file": GB}
    mock.write_group("memory/slurm", stat, limit_in_bytes=6 * GB, usage_in_bytes=5 * GB)
    assert memory.get_free_bytes(CPU) == 4 * GB


def test_a_v1_container_sees_its_own_limit_and_that_of_hidden_ancestors(mock):
    mock.add_mount("memory", "cgroup", "rw,memory", root="/docker/abc")
    mock.set_memberships("4:memory:/docker/abc")
    mock.write_group("memory", limit_in_bytes=6 * GB, usage_in_bytes=GB)
    assert memory.get_free_bytes(CPU) == 5 * GB
    mock.write_group("memory", {"hierarchical_memory_limit": 3 * GB})
    assert memory.get_free_bytes(CPU) == 2 * GB


def test_a_layer_is_refused_with_the_name_of_the_limit(container):
    layer = ll.PhotonicLayer(build_encoding_circuit(12), [1, 0] * 6)
    container.write_group("v2", max=2 * GB, current=1700 * 10**6)
    message = r"but 300 MB is free under the cgroup memory limit of 2\.0 GB"
    with pytest.raises(MemoryError, match=message):
        layer(torch.rand(20_000, 12))


def test_the_exact_workspace_is_checked(container, monkeypatch):
    # The results take 1 MB, but the backward pass has 64 copies of the meshes' gradients.
    circuit = ll.Circuit(64).mesh()
    for _ in range(8):
        circuit = circuit.encode([0]).mesh()
    layer = ll.PhotonicLayer(circuit, [1] + [0] * 63, ll.MeanCounts())
    loss = layer(torch.rand(4096, layer.in_features))[:, 0].sum()
    container.write_group("v2", max=GB, current=GB - 10**7)
    monkeypatch.setattr(memory, "MEMORY_CHECK_THRESHOLD", 10**6)
    monkeypatch.setattr(runner, "MEMORY_CHECK_THRESHOLD", 10**6)
    with pytest.raises(MemoryError, match="The workspace for a batch of 4,096"):
        loss.backward()


def test_a_small_container_checks_smaller_allocations(container):
    container.write_group("v2", max=512 << 20, current=0)
    assert memory._select_check_threshold() == 16 << 20


def test_cached_buffers_are_freed_before_a_refusal(monkeypatch):
    buffers.allocate_matrix(1000, 1000, torch.float32)
    assert buffers._free_buffers
    monkeypatch.setattr(memory, "get_free_bytes", lambda _: 0 if buffers._free_buffers else GB)
    memory.check_memory(GB, CPU, "A", "")
    assert not buffers._free_buffers


def test_a_check_does_not_break_a_compiled_graph():
    def add_one(x):
        memory.check_memory(memory.MEMORY_CHECK_THRESHOLD + 1, x.device, "A", "")
        return x + 1

    assert torch.compile(add_one, backend="eager", fullgraph=True)(torch.zeros(())) == 1


CHECK_RESOURCE_LIMITS = """
import resource, psutil, pytest, torch, lightloom as ll
layer = ll.PhotonicLayer(ll.Circuit(12).mesh().encode().mesh(), [1, 0] * 6).requires_grad_(False)
layer(torch.rand(100, 12))
for name, field in (("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")):
    limit = getattr(resource, name)
    original = resource.getrlimit(limit)
    used = getattr(psutil.Process().memory_info(), field)
    resource.setrlimit(limit, (used + 700 * 10**6, original[1]))
    with pytest.raises(MemoryError, match=f"a batch of 20,000 would need.* under .*{name}"):
        layer(torch.rand(20_000, 12))  # 990 MB
    assert layer(torch.rand(6_000, 12)).shape == (6_000, 12_376)  # 297 MB
    resource.setrlimit(limit, original)
"""


def test_resource_limits_refuse_only_what_does_not_fit():
    command = [sys.executable, "-c", CHECK_RESOURCE_LIMITS]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
