"""Quantum image representations: their states, kernels, preparation circuits and retrieval."""

from lightloom.images._frqi import FRQI
from lightloom.images._neqr import NEQR
from lightloom.images._qpie import QPIE
from lightloom.images._representation import Representation, Retrieved
from lightloom.images._tnr import TNR

__all__ = ["FRQI", "NEQR", "QPIE", "TNR", "Representation", "Retrieved"]
