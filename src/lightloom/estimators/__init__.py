"""Photonic models as scikit-learn estimators. The defaults suit a table of any width and scale."""

from lightloom.estimators._classifier import PhotonicClassifier
from lightloom.estimators._features import PhotonicFeatures
from lightloom.estimators._svc import QuantumSVC

# Pickled estimators record the module paths, class names and attribute names of this package.
__all__ = ["PhotonicClassifier", "PhotonicFeatures", "QuantumSVC"]
