"""`lightloom methods`, and the values of `--set`."""

from dataclasses import replace
from typing import Literal

import pytest

from lightloom.challenge import METHODS, RunError, Settings, find_method
from lightloom.cli import main
from lightloom.cli._assignments import parse_assignments, parse_settings
from lightloom.cli._validation import check_method, check_settings


def apply_assignments(plan, assignments):
    return plan.changed(**parse_settings(plan.settings, parse_assignments("--set", assignments)))


class MixedTypeSettings(Settings):
    shots: int | None = 5
    photons: Literal[2, 3] = 2
    norm: Literal["none", "batch"] = "batch"
    widths: tuple[int, ...] = (1, 2)
    frozen: bool = False
    tag: str = ""


PLAN = replace(find_method("qnn").plan(), settings=MixedTypeSettings())


@pytest.mark.parametrize(
    ("assignment", "value"),
    [
        ("shots=None", None),
        ("shots = 100", 100),
        ("photons=3", 3),
        ("norm=none", "none"),
        ("widths=8", (8,)),
        ("widths=(8, 4)", (8, 4)),
        ("widths=[]", ()),
        ("frozen=true", True),
        ("tag=1,a=b", "1,a=b"),
        ("learning-rate=1e-2", 0.01),
    ],
)
def test_a_value_is_read_as_its_settings_type(assignment, value):
    name = assignment.partition("=")[0].strip().replace("-", "_")
    assert getattr(apply_assignments(PLAN, [assignment]).settings, name) == value


@pytest.mark.parametrize(
    "assignment", ["shots=true", "shots=1.5", "shots=1,000", "shots=", "photons=4", "widths=1,x"]
)
def test_a_value_of_another_type_is_refused(assignment):
    with pytest.raises(RunError, match=f"bad setting {assignment.partition('=')[0]}"):
        apply_assignments(PLAN, [assignment])


def test_every_method_is_listed_with_settings_that_set_accepts(capsys):
    assert main(["methods"]) == 0
    sections = capsys.readouterr().out.split("\n\n")
    for method, section in zip(METHODS.values(), sections, strict=True):
        header, settings = section.split("  settings:\n")
        assert header.startswith(f"{method.name}: {method.summary}\n")
        names = [*method.presets, *(control.name for control in method.controls)]
        assert all(name in header for name in names)
        assignments = [line.strip().partition("  (")[0] for line in settings.splitlines()]
        assert len(assignments) == len(method.plan().settings.model_dump())
        assert apply_assignments(method.plan(), assignments) == method.plan()
        check_settings(check_method(method.name), parse_assignments("--set", assignments))


def test_one_method_is_shown_with_its_baselines(capsys):
    assert main(["methods", "qnn"]) == 0
    assert "qnn --control mlp" in capsys.readouterr().out
    assert main(["methods", "qqn"]) == 1
    assert "unknown method 'qqn'" in capsys.readouterr().err
