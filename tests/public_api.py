"""Enumerate the public names of the package, and the public members of its classes."""

import inspect
from functools import cached_property
from importlib import import_module

import lightloom

PACKAGES = ["challenge", "compress", "data", "estimators", "images", "interop"]
NAMES_WITHOUT_ALL = {
    "lightloom.images.study": ["run_study"],
    "lightloom.nn.reader": ["Readout", "Tally"],
    "lightloom.report.challenge": ["write_report"],
    "lightloom.report.compression": ["write_report"],
    "lightloom.report.sweep": ["write_report"],
}


def get_public_names():
    """Return the public names by module. One that `lightloom` exports is not repeated."""
    names = {"lightloom": lightloom.__all__} | NAMES_WITHOUT_ALL
    for module in (import_module(f"lightloom.{package}") for package in PACKAGES):
        names[module.__name__] = [
            name
            for name in module.__all__
            if getattr(module, name) is not getattr(lightloom, name, None)
        ]
    return names


def get_public_objects():
    """Return the public functions and classes by qualified name."""
    objects = {
        f"{module}.{name}": getattr(import_module(module), name)
        for module, exported in get_public_names().items()
        for name in exported
    }
    return {name: value for name, value in objects.items() if callable(value)}


def get_public_members(cls):
    """Return the methods and properties that `cls` itself defines and documents, by name."""
    members = {
        name: getattr(member, "__func__", member)
        for name, member in vars(cls).items()
        if not name.startswith("_")
    }
    return {
        name: member
        for name, member in members.items()
        if (inspect.isfunction(member) or isinstance(member, property | cached_property))
        and member.__doc__
    }
