"""Checks that a command runs before it imports PyTorch, which takes seconds.

They refuse only what the library would refuse later, and raise `RunError` or `DataError`.
"""

import ctypes
import math
import os
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from lightloom._errors import RunError, get_by_name
from lightloom._io import PathLike, expand_path
from lightloom.cli._assignments import parse_value
from lightloom.cli._catalog import Schemas, load_catalog

_BUILT_IN_DEVICE = re.compile(r"cpu|(cuda|xpu|mps|mtia)(:[0-9]+)?")


def check_name(kind: str, name: str | None, known: Iterable[str]) -> None:
    """Refuse `name` unless it is None or among the `known` names of this `kind`."""
    if name is not None:
        get_by_name(kind, name, dict.fromkeys(known))


def check_method(name: str, preset: str | None = None, control: str | None = None) -> Schemas:
    """Check a built-in method's name, preset and control, and return its settings' schemas."""
    catalog = load_catalog()
    entry = get_by_name("method", name, catalog["methods"])
    if control is not None:
        entry = get_by_name("control", control, entry["controls"])
    check_name("preset", preset, entry["presets"])
    return {**catalog["common_settings"], **entry["settings"]}


def check_settings(schemas: Schemas, texts: Mapping[str, str]) -> None:
    """Check each setting's name, type and range. Rules that join two settings are not checked."""
    if not texts:
        return
    from pydantic_core import SchemaValidator, ValidationError

    for name, text in texts.items():
        schema: Any = get_by_name("setting", name, schemas)
        validate = SchemaValidator(schema, {"allow_inf_nan": False}).validate_python
        try:
            validate(parse_value(text, validate))
        except ValidationError as error:
            raise RunError(
                f"bad setting {name}: {error.errors()[0]['msg']}, got {text!r}"
            ) from None


def check_exists(path: PathLike) -> None:
    """Refuse an input path that does not exist."""
    try:
        expand_path(path).stat()
    except OSError as error:
        raise RunError(f"{os.fspath(path)}: {error.strerror}") from None


def check_pixel_max(pixel_max: float | None) -> None:
    if pixel_max is not None and not 0 < pixel_max < math.inf:
        raise RunError(f"--pixel-max must be finite and positive, got {pixel_max:g}")


def check_device(device: str | None) -> None:
    """Refuse a misspelt device, and CUDA on a Linux machine without a GPU driver.

    If PyTorch is loaded already, it decides.
    """
    if device is None:
        return
    if "torch" in sys.modules:
        from lightloom._devices import find_device

        find_device(device)
    elif not _BUILT_IN_DEVICE.fullmatch(device):
        from importlib.metadata import entry_points

        if not entry_points(group="torch.backends"):  # A plug-in may define other devices.
            raise RunError(f"there is no device {device!r} here: expected cpu, cuda or cuda:N")
    elif device.startswith("cuda") and sys.platform == "linux" and not _has_gpu_driver():
        raise RunError(f"there is no device {device!r} here: no GPU driver is installed")


def _has_gpu_driver() -> bool:
    # AMD's GPUs are "cuda" devices too, natively and under WSL.
    if os.path.exists("/dev/kfd") or os.path.exists("/dev/dxg"):
        return True
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True
