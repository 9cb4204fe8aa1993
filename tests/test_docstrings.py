"""Every public name documents its arguments and result, and has an example that runs."""

import doctest
import inspect
import re
import sys

import numpy as np
import pytest
import torch
from public_api import get_public_members, get_public_objects

import lightloom as ll

OBJECTS = get_public_objects()
MEMBERS = {
    f"{name}.{member_name}": member
    for name, value in OBJECTS.items()
    if inspect.isclass(value)
    for member_name, member in get_public_members(value).items()
}
DOCUMENTED = OBJECTS | MEMBERS
EXAMPLES = {name: value for name, value in DOCUMENTED.items() if ">>>" in (value.__doc__ or "")}


def get_parameter_names(value):
    if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception)):
        return []
    return [name for name in inspect.signature(value).parameters if name not in ("self", "cls")]


@pytest.mark.parametrize("name", DOCUMENTED)
def test_docstring_describes_parameters_and_result(name):
    value = DOCUMENTED[name]
    docstring = inspect.cleandoc(value.__doc__ or "")
    described = re.findall(r"^    \**(\w+)(?: \(.*?\))?:", docstring, re.M)
    assert [item for item in get_parameter_names(value) if item not in described] == []
    if inspect.isfunction(value) and value.__annotations__.get("return") not in (None, "None"):
        assert re.search(r"^(Returns|Yields):$", docstring, re.M)


@pytest.mark.parametrize("name", OBJECTS)
def test_docstring_has_an_example(name):
    assert name in EXAMPLES


@pytest.mark.parametrize("name", EXAMPLES)
def test_docstring_example_runs(name, tmp_path, monkeypatch):
    """An example sees `ll`, `np`, `torch` and the names of the module that exports it."""
    monkeypatch.chdir(tmp_path)
    module = name
    while module not in sys.modules:
        module = module.rpartition(".")[0]
    namespace = {key: value for key, value in vars(sys.modules[module]).items() if key[0] != "_"}
    namespace |= {"ll": ll, "np": np, "torch": torch, "__name__": "__main__"}
    docstring = inspect.cleandoc(EXAMPLES[name].__doc__)
    test = doctest.DocTestParser().get_doctest(docstring, namespace, name, None, 0)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    report = []
    assert runner.run(test, out=report.append).failed == 0, "".join(report)
