"""An index of the built-in methods and their settings that loads without PyTorch.

It lets a command refuse a bad name or value early. `catalog.json` is generated from the
definitions by `python -m lightloom.cli._generate_catalog`, and a test checks that it is current.
"""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

type Schemas = Mapping[str, Any]
"""The `pydantic_core` schema of each setting, by name."""

CATALOG_PATH = Path(__file__).with_name("catalog.json")


@cache
def load_catalog() -> dict[str, Any]:
    catalog: dict[str, Any] = json.loads(CATALOG_PATH.read_bytes())
    return catalog
