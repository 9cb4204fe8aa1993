"""Regenerate `catalog.json`: run `python -m lightloom.cli._generate_catalog`."""

import inspect
import json
from contextlib import suppress
from typing import Annotated, Any

from pydantic import BaseModel, TypeAdapter

import lightloom as ll
from lightloom import challenge
from lightloom.cli._catalog import CATALOG_PATH, Schemas

_SCHEMA_SECTIONS = ("settings", "common_settings", "sweep_noise")


def build_catalog() -> dict[str, Any]:
    """Compute the contents of `catalog.json`."""
    common_schemas = _build_schemas(challenge.Settings)
    noise_names = list(inspect.signature(ll.Noise).parameters)
    methods = {
        name: {
            **_describe_method(method, common_schemas),
            "controls": {
                control.name: _describe_method(control, common_schemas)
                for control in method.controls
            },
            "ablations": list(challenge.ABLATIONS.get(name, ())),
        }
        for name, method in challenge.METHODS.items()
    }
    return {
        "common_settings": common_schemas,
        "methods": methods,
        "noise": noise_names,
        "noise_fractions": list(filter(_is_noise_fraction, noise_names)),
        "sweep_noise": {
            challenge.NOISE_PREFIX + name: schema
            for name, schema in _build_schemas(challenge.NoiseSettings).items()
        },
    }


def _is_noise_fraction(name: str) -> bool:
    """Return whether `ll.Noise` limits its parameter `name` to the range from 0 to 1."""
    accepted_values = []
    for value in (-0.001, 0.25, 1.001):
        with suppress(TypeError, ValueError):
            arguments: dict[str, Any] = {name: value}
            ll.Noise(**arguments)
            accepted_values.append(value)
    return accepted_values == [0.25]


def _describe_method(method: challenge.Method[Any], common_schemas: Schemas) -> dict[str, Any]:
    (settings_class,) = {type(settings) for settings in method.presets.values()}
    schemas = {
        name: schema
        for name, schema in _build_schemas(settings_class).items()
        if schema != common_schemas.get(name)
    }
    return {"presets": list(method.presets), "settings": schemas}


def _build_schemas(settings_class: type[BaseModel]) -> Schemas:
    schemas = {}
    for name, field in settings_class.model_fields.items():
        annotation: Any = field.annotation
        for constraint in field.metadata:
            annotation = Annotated[annotation, constraint]
        schemas[name] = TypeAdapter(annotation).core_schema
    return schemas


def _format_json(value: Any, depth: int = 0, is_schemas: bool = False) -> str:
    """Indent objects but keep each list and schema on one line, so that diffs stay readable."""
    if not isinstance(value, dict) or not value:
        return json.dumps(value)
    lines = []
    for key, item in value.items():
        if is_schemas:
            text = json.dumps(item)
        else:
            text = _format_json(item, depth + 1, key in _SCHEMA_SECTIONS)
        lines.append(f"{'  ' * (depth + 1)}{json.dumps(key)}: {text}")
    return "{\n" + ",\n".join(lines) + f"\n{'  ' * depth}}}"


if __name__ == "__main__":
    CATALOG_PATH.write_text(_format_json(build_catalog()) + "\n")
