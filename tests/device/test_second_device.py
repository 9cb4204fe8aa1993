"""Device selection. The `check_*.py` files run on a GPU, or else on a simulated device."""

import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from lightloom._devices import find_device
from lightloom._errors import RunError
from lightloom.cli import main

CHECK_FILES = sorted(Path(__file__).parent.glob("check_*.py"))


@pytest.fixture(scope="module")
def check_process(tmp_path_factory):
    """Run all checks in one subprocess, because PyTorch cannot unregister a device."""
    directory = tmp_path_factory.mktemp("device")
    options = ["-p", "no:cacheprovider", "--basetemp", directory / "checks"]
    options += ["--junit-xml", directory / "report.xml"]
    command = [sys.executable, "-m", "pytest", *options, *CHECK_FILES]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (directory / "report.xml").exists(), process.stdout + process.stderr
    return process, ElementTree.parse(directory / "report.xml")


@pytest.mark.xdist_group("second_device")
@pytest.mark.parametrize("module", [file.stem for file in CHECK_FILES])
def test_checks_pass_on_a_second_device(check_process, module):
    _, report = check_process
    cases = [
        case
        for case in report.iter("testcase")
        if module in case.get("classname") or module in case.get("name")
    ]
    failures = [
        f"{case.get('name')}: {problem.text}"
        for case in cases
        for problem in case
        if problem.tag in ("failure", "error")
    ]
    assert cases
    assert not failures, "\n".join(failures)


@pytest.mark.xdist_group("second_device")
def test_the_check_process_exits_cleanly(check_process):
    process, _ = check_process
    assert process.returncode == 0, process.stdout + process.stderr
    # Triton reports leaks at exit if a command leaves its objects frozen.
    assert "leaked" not in process.stderr


@pytest.mark.parametrize("device", ["gpu", "cuda:99", "meta", "", "a\nb"])
@pytest.mark.parametrize(
    "command",
    [
        "train qnn --data absent",
        "predict absent one.png",
        "score absent",
        "images --data absent",
        "compress ./absent --text absent --out small",
        "evaluate ./absent --text absent",
    ],
)
def test_an_unavailable_device_is_refused_first(command, device, tmp_path, monkeypatch, capsys):
    pytest.importorskip("pydantic")
    monkeypatch.chdir(tmp_path)
    assert main([*command.split(), "--device", device]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"error: there is no device {device!r} here")
    assert not any(tmp_path.iterdir())


def test_the_devices_of_a_machine_with_two_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    assert [str(find_device(name)) for name in (None, "cpu", "cuda:1")] == ["cuda", "cpu", "cuda:1"]
    with pytest.raises(RunError, match=r"finds only cpu, cuda, cuda:0, cuda:1$"):
        find_device("cuda:2")


def test_convolutions_on_a_gpu_are_exact_only_inside_the_context():
    pytest.importorskip("pydantic")
    from lightloom.challenge._training.classifier import use_exact_convolutions

    cudnn = torch.backends.cudnn
    with use_exact_convolutions(torch.device("cuda")):
        assert (cudnn.conv.fp32_precision, cudnn.deterministic) == ("ieee", True)
    assert (cudnn.allow_tf32, cudnn.deterministic) == (True, False)
