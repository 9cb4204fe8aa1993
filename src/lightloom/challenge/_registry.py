"""The built-in methods, by name."""

from collections.abc import Mapping
from typing import Any

from lightloom._errors import get_by_name
from lightloom.challenge import (
    annotator,
    dilation,
    glase,
    graph_permanents,
    hybrid_features,
    kernel_svm,
    pqk_conv,
    qcnn,
    qconv,
    qnn,
    quantum_train,
    reference_cnn,
    ssl,
    transfer,
)
from lightloom.challenge._training.method import Method

_MODULES = (
    kernel_svm,
    dilation,
    qnn,
    glase,
    qcnn,
    pqk_conv,
    qconv,
    quantum_train,
    annotator,
    hybrid_features,
    transfer,
    ssl,
    graph_permanents,
    reference_cnn,
)
METHODS: Mapping[str, Method[Any]] = {module.METHOD.name: module.METHOD for module in _MODULES}
"""The built-in methods, by name."""


def find_method(name: str) -> Method[Any]:
    """Look up a built-in method.

    Args:
        name: A key of `METHODS`, such as "qnn".

    Returns:
        The method.

    Raises:
        RunError: If there is no such method. The message lists the known names.

    Example:
        >>> [baseline.name for baseline in find_method("qconv").controls]
        ['conv', 'linear']
    """
    return get_by_name("method", name, METHODS)
