"""Photonic quantum machine learning for PyTorch.

The public names are imported on first use, so that the command line starts without PyTorch.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightloom._api import *  # noqa: F403

__version__ = "0.4.0"


def _import_public_names() -> None:
    from importlib import import_module

    api = import_module("lightloom._api")
    globals().update({name: getattr(api, name) for name in ["__all__", *api.__all__]})


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "__all__" or not name.startswith("_"):
            _import_public_names()
        if name not in globals():
            raise AttributeError(f"module 'lightloom' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        _import_public_names()
        return sorted(globals())
