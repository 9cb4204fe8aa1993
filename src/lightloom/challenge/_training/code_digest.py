"""Detecting that a user's method was edited after one of its runs was stored."""

import inspect
import sys
import sysconfig
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from lightloom._experiment_io import encode_json
from lightloom._io import compute_digest, read_json_object
from lightloom.challenge._training.method import Plan

CODE_FILE = "code.json"
_FORMAT_VERSION = 1
_LIBRARY_DIRECTORIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def serialize_code_digest(plan: Plan) -> dict[str, bytes]:
    """Return the file that identifies the user's code in `plan`, or no file if there is none."""
    content = _build_content(plan)
    return {} if content is None else {CODE_FILE: encode_json(content)}


def has_code_changed(directory: Path, plan: Plan) -> bool:
    """Return whether the run in `directory` is known to come from other code than `plan`."""
    stored = read_json_object(directory / CODE_FILE)
    current = _build_content(plan)
    # The bytecode of two Python versions cannot be compared.
    if stored is None or current is None or stored.get("python") != current["python"]:
        return False
    return stored != current


def _build_content(plan: Plan) -> dict[str, Any] | None:
    roots = plan.trained.build, plan.trained.learner
    if not (parts := list(_describe_value(roots, set()))):
        return None
    python = sys.implementation.cache_tag
    return {"format_version": _FORMAT_VERSION, "python": python, "digest": compute_digest(*parts)}


def _describe_value(value: Any, visited: set[int]) -> Iterator[str]:
    """Yield the bytecode and the constants of the user's code that `value` refers to."""
    if isinstance(value, int | float | str):
        yield repr(value)
    elif isinstance(value, tuple):
        for item in value:
            yield from _describe_value(item, visited)
    elif isinstance(value, partial):
        yield from _describe_value((value.func, *value.args, *value.keywords.items()), visited)
    elif isinstance(value, CodeType):
        yield value.co_code.hex()
        yield from _describe_value((*value.co_names, *value.co_consts), visited)
    elif (
        isinstance(value, type | FunctionType) and id(value) not in visited and _is_user_code(value)
    ):
        visited.add(id(value))
        yield from _describe_value(_get_references(value), visited)


def _get_references(value: type | FunctionType) -> tuple[Any, ...]:
    if isinstance(value, type):
        members = (getattr(member, "__func__", member) for member in vars(value).values())
        return *value.__bases__, *filter(inspect.isfunction, members)
    variables = inspect.getclosurevars(value)
    global_values = [value.__globals__.get(name) for name in _iterate_names(value.__code__)]
    return value.__code__, value.__defaults__, *variables.nonlocals.values(), *global_values


def _iterate_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_names(constant)


def _is_user_code(value: type | FunctionType) -> bool:
    """Return whether `value` is defined outside Lightloom and the installed libraries."""
    package = (value.__module__ or "").partition(".")[0]
    if package == "lightloom" or package in sys.stdlib_module_names:
        return False
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    return not path.startswith(_LIBRARY_DIRECTORIES)
