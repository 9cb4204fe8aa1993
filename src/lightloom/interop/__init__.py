"""Conversion from MerLin, and to and from Perceval and its computers. Both are imported lazily."""

from lightloom._errors import RunError
from lightloom.interop._budget import Usage
from lightloom.interop._computer import PercevalComputer
from lightloom.interop._exporting import to_perceval
from lightloom.interop._importing import from_perceval
from lightloom.interop._merlin import from_merlin

__all__ = ["PercevalComputer", "RunError", "Usage", "from_merlin", "from_perceval", "to_perceval"]
