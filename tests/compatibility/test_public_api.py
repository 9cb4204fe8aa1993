"""Every name and parameter in the API reference of 0.3.0 still exists."""

import inspect
import json
from functools import reduce
from importlib import import_module
from pathlib import Path

import pytest

SIGNATURES = json.loads((Path(__file__).parent / "fixtures/api.json").read_text("utf-8"))


@pytest.mark.parametrize("name", SIGNATURES)
def test_documented_name_accepts_its_parameters(name):
    module, _, path = name.partition(":")
    value = reduce(getattr, path.split("."), import_module(module))
    if (signature := SIGNATURES[name]) is not None:
        parameters = inspect.signature(value).parameters
        names = [item for item in parameters if item not in ("self", "cls")]
        positional = [
            item for item in names if parameters[item].kind < inspect.Parameter.KEYWORD_ONLY
        ]
        assert positional[: len(signature["positional"])] == signature["positional"]
        assert set(signature["keyword"]) <= set(names)
