"""Writing the records that kernels read."""

import struct
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, get_type_hints

import numpy as np


@cache
def _get_field_formats(record_class: type) -> dict[str, str]:
    """Return each field's `struct` format, in order: a double for `float`, otherwise an int64."""
    annotations = get_type_hints(record_class)
    return {name: "d" if hint is float else "q" for name, hint in annotations.items()}


@cache
def get_record_layout(record_class: type) -> struct.Struct:
    """Return the binary layout of a record: its fields in the order of their annotations."""
    return struct.Struct("".join(_get_field_formats(record_class).values()))


def build_record_array(record_class: type, **columns: Any) -> np.ndarray:
    """Build a long array of records from one numeric array for each field."""
    formats = _get_field_formats(record_class)
    return np.rec.fromarrays([columns[name] for name in formats], dtype=list(formats.items()))


class PackedRecords:
    """An array of records in memory, which keeps alive whatever its fields point to.

    Args:
        record_class: The subclass of `Record` that defines the layout.
        records: The field values of each record. An array or a `PackedRecords` is stored as its
            address.
        dependencies: Further objects to keep alive, whose addresses are stored indirectly.
    """

    def __init__(
        self,
        record_class: type,
        records: Iterable[Mapping[str, Any]],
        dependencies: Iterable[Any] = (),
    ) -> None:
        self._dependencies = list(dependencies)
        names = _get_field_formats(record_class)
        pack = get_record_layout(record_class).pack
        packed = [pack(*[self._encode_field(fields[name]) for name in names]) for fields in records]
        self._data = np.frombuffer(b"".join(packed), np.int64)
        self.address: int = self._data.ctypes.data

    def _encode_field(self, value: Any) -> Any:
        if not isinstance(value, PackedRecords | np.ndarray):
            return value
        self._dependencies.append(value)
        return value.address if isinstance(value, PackedRecords) else value.ctypes.data


def pack_record(record_class: type, **fields: Any) -> PackedRecords:
    """Pack a single record."""
    return PackedRecords(record_class, [fields])
