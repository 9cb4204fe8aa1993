"""The JSON format of a circuit. Pydantic is slow to import, so `Circuit` imports this lazily.

The schema checks types only. Values go through the validation that `Circuit`'s methods use, so a
file can hold exactly the circuits that can be built. The text is also hashed into the keys of
remote journals: the output for an existing circuit must not change by a byte.
"""

import json
import reprlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag, ValidationError

from lightloom import _checks
from lightloom.optics.analysis import collect_weights
from lightloom.optics.angles import Angle, Feature, Weight, fold_gain
from lightloom.optics.gates import (
    AngledGate,
    BeamSplitter,
    Block,
    Detection,
    Gate,
    Injection,
    InputBlock,
    Permutation,
    PhaseShifter,
    build_beam_splitter,
    build_block,
    build_detection,
    build_injection,
    build_input_block,
    build_permutation,
    build_phase_shifter,
    check_gates,
    check_mode_count,
)

FORMAT = "lightloom.circuit"
VERSION = 1
MAX_BYTES = 64 * 2**20
MAX_NESTING = 32

_NESTING_ERROR = f"measurements may be nested {MAX_NESTING} deep in a circuit file, got more"


def serialize_circuit(mode_count: int, gates: Sequence[Gate]) -> str:
    """Return the JSON text of a circuit, with one gate on each line."""
    weights = collect_weights(gates)
    header = {
        "format": FORMAT,
        "version": VERSION,
        "modes": mode_count,
        "weights": [weight.initial for weight in weights],
    }
    entries = _GateEncoder({weight: index for index, weight in enumerate(weights)}).encode_gates(
        gates
    )
    header_lines = "".join(f'  "{key}": {json.dumps(value)},\n' for key, value in header.items())
    gate_lines = ",".join(f"\n    {json.dumps(entry, allow_nan=False)}" for entry in entries)
    text = f'{{\n{header_lines}  "gates": [{gate_lines}\n  ]\n}}\n'
    if len(text) > MAX_BYTES:
        raise ValueError(
            f"circuit takes {len(text):,} bytes as JSON, but a circuit file may have {MAX_BYTES:,}"
        )
    return text


def parse_circuit(text: str | bytes, source: str = "text") -> tuple[int, tuple[Gate, ...]]:
    """Return the mode count and gates in `text`. Each `ValueError` starts with `source`."""
    if not isinstance(text, str | bytes):
        raise TypeError(f"text must be a str or bytes of JSON, got {_checks.format_type(text)}")
    if len(text) > MAX_BYTES:
        raise ValueError(f"{source} is too large: a circuit file may have {MAX_BYTES:,} bytes")
    try:
        content = json.loads(text, object_pairs_hook=_reject_duplicate_keys)
    except RecursionError:
        raise ValueError(f"{source} is nested too deeply to be a circuit") from None
    except ValueError as error:
        raise ValueError(f"{source} is not valid JSON: {error}") from None
    try:
        return _decode_document(content)
    except ValidationError as error:
        raise ValueError(f"{source}: {_format_schema_error(error)}") from None
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None


def read_circuit(path: Path) -> tuple[int, tuple[Gate, ...]]:
    """Return the mode count and gates in a file."""
    with path.open("rb") as file:
        return parse_circuit(file.read(MAX_BYTES + 1), str(path))


class _StrictModel(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class _WeightEntry(_StrictModel):
    weight: int
    gain: float = 1.0


class _FeatureEntry(_StrictModel):
    feature: int = Field(ge=0)
    scale: float = 1.0


def _get_angle_tag(value: Any) -> str:
    if not isinstance(value, dict):
        return "fixed"
    return "weight" if "weight" in value else "feature"


type _AngleEntry = Annotated[
    Annotated[float, Tag("fixed")]
    | Annotated[_WeightEntry, Tag("weight")]
    | Annotated[_FeatureEntry, Tag("feature")],
    Discriminator(_get_angle_tag),
]
type _GateEntry = Annotated[
    _BeamSplitterEntry
    | _PhaseShifterEntry
    | _PermutationEntry
    | _BlockEntry
    | _InputBlockEntry
    | _DetectionEntry
    | _InjectionEntry,
    Field(discriminator="gate"),
]
type _GateEntries = Annotated[list[_GateEntry], Field(fail_fast=True)]


class _BeamSplitterEntry(_StrictModel):
    gate: Literal["bs"]
    mode: int
    angle: _AngleEntry
    convention: str


class _PhaseShifterEntry(_StrictModel):
    gate: Literal["ps"]
    mode: int
    angle: _AngleEntry
    ideal: bool = False
    joined: bool = False


class _PermutationEntry(_StrictModel):
    gate: Literal["permute"]
    mode: int
    order: list[int]


class _BlockEntry(_StrictModel):
    gate: Literal["block"]
    mode: int
    matrix: list[list[Annotated[list[float], Field(min_length=2, max_length=2)]]]
    ideal: bool = False


class _InputBlockEntry(_StrictModel):
    gate: Literal["input_block"]
    mode: int
    size: int
    index: int = Field(ge=0)
    adjoint: bool


class _BranchEntry(_StrictModel):
    counts: list[int]
    gates: _GateEntries


class _DetectionEntry(_StrictModel):
    gate: Literal["measure"]
    modes: list[int]
    then: list[_BranchEntry]
    otherwise: _GateEntries
    record: bool


class _InjectionEntry(_StrictModel):
    gate: Literal["inject"]
    mode: int
    photons: int


class _Document(_StrictModel):
    format: str
    version: int
    modes: int
    weights: list[float | None]
    gates: _GateEntries


@dataclass(frozen=True)
class _GateEncoder:
    """Converts gates to JSON values, at `depth` levels inside measurements."""

    weight_indices: Mapping[Weight, int]
    depth: int = 0

    def encode_gates(self, gates: Sequence[Gate]) -> list[dict[str, Any]]:
        if self.depth > MAX_NESTING:
            raise ValueError(_NESTING_ERROR)
        return [self._encode_gate(gate) for gate in gates]

    def _encode_gate(self, gate: Gate) -> dict[str, Any]:
        match gate:
            case BeamSplitter(mode, convention=convention):
                angle = self._encode_angle(gate)
                return {"gate": "bs", "mode": mode, "angle": angle, "convention": convention}
            case PhaseShifter(mode):
                flags = _encode_flags(ideal=gate.ideal, joined=gate.joined)
                return {"gate": "ps", "mode": mode, "angle": self._encode_angle(gate), **flags}
            case Permutation(mode, order):
                return {"gate": "permute", "mode": mode, "order": list(order)}
            case Block(mode, matrix):
                pairs = np.stack([matrix.real, matrix.imag], -1).tolist()
                flags = _encode_flags(ideal=gate.ideal)
                return {"gate": "block", "mode": mode, "matrix": pairs, **flags}
            case InputBlock(mode, size, index, adjoint):
                fields = {"mode": mode, "size": size, "index": index, "adjoint": adjoint}
                return {"gate": "input_block", **fields}
            case Injection(mode, photons):
                return {"gate": "inject", "mode": mode, "photons": photons}
            case Detection(modes, branches, otherwise, record):
                nested = replace(self, depth=self.depth + 1)
                return {
                    "gate": "measure",
                    "modes": list(modes),
                    "then": [
                        {"counts": list(counts), "gates": nested.encode_gates(branch)}
                        for counts, branch in branches
                    ],
                    "otherwise": nested.encode_gates(otherwise),
                    "record": record,
                }

    def _encode_angle(self, gate: AngledGate) -> float | dict[str, float]:
        angle, gain = fold_gain(gate.angle, gate.gain)
        if isinstance(angle, Weight):
            index = self.weight_indices[angle]
            return {"weight": index} if gain == 1 else {"weight": index, "gain": gain}
        if isinstance(angle, Feature):
            return {"feature": angle.index, "scale": angle.scale}
        return angle


@dataclass(frozen=True)
class _GateDecoder:
    """Converts validated entries to gates, at `depth` levels inside measurements."""

    mode_count: int
    weights: Sequence[Weight]
    depth: int = 0

    def decode_gates(self, name: str, entries: _GateEntries) -> tuple[Gate, ...]:
        if self.depth > MAX_NESTING:
            raise ValueError(_NESTING_ERROR)
        gates = []
        for index, entry in enumerate(entries):
            try:
                gates.append(self._decode_gate(entry))
            except (TypeError, ValueError) as error:
                raise ValueError(f"{name}[{index}] ({entry.gate}): {error}") from None
        return tuple(gates)

    def _decode_gate(self, entry: _GateEntry) -> Gate:
        mode_count = self.mode_count
        match entry:
            case _BeamSplitterEntry():
                angle, gain = self._decode_angle(entry.angle)
                splitter = build_beam_splitter(mode_count, entry.mode, angle, entry.convention)
                return replace(splitter, gain=gain)
            case _PhaseShifterEntry():
                angle, gain = self._decode_angle(entry.angle)
                shifter = build_phase_shifter(mode_count, entry.mode, angle)
                return replace(shifter, gain=gain, ideal=entry.ideal, joined=entry.joined)
            case _PermutationEntry():
                return build_permutation(mode_count, entry.mode, entry.order)
            case _BlockEntry():
                matrix = _decode_matrix(entry.matrix)
                return replace(build_block(mode_count, entry.mode, matrix), ideal=entry.ideal)
            case _InputBlockEntry():
                # `check_gates` validates the indices once all blocks are known.
                block = build_input_block(mode_count, entry.mode, entry.size, None, {})
                return replace(block, index=entry.index, adjoint=entry.adjoint)
            case _InjectionEntry():
                return build_injection(mode_count, entry.mode, entry.photons)
            case _DetectionEntry():
                return self._decode_detection(entry)

    def _decode_detection(self, entry: _DetectionEntry) -> Detection:
        nested = replace(self, depth=self.depth + 1)
        branches = {}
        for index, branch in enumerate(entry.then):
            counts = tuple(branch.counts)
            if counts in branches:
                raise ValueError(f"then[{index}] repeats the counts {branch.counts}")
            branches[counts] = nested.decode_gates(f"then[{index}].gates", branch.gates)
        otherwise = nested.decode_gates("otherwise", entry.otherwise)
        return build_detection(
            self.mode_count, entry.modes, branches.items(), otherwise, entry.record
        )

    def _decode_angle(self, entry: _AngleEntry) -> tuple[Angle, float]:
        if isinstance(entry, _FeatureEntry):
            return Feature(entry.feature, entry.scale), 1.0
        if not isinstance(entry, _WeightEntry):
            return entry, 1.0
        if not 0 <= entry.weight < len(self.weights):
            raise ValueError(
                f"weight must number one of the {len(self.weights)} weights, got {entry.weight}"
            )
        return self.weights[entry.weight], entry.gain


def _encode_flags(**flags: bool) -> dict[str, bool]:
    """Keep only the flags that are set, so that the text of other circuits has no new key."""
    return {name: True for name, is_set in flags.items() if is_set}


def _decode_document(content: Any) -> tuple[int, tuple[Gate, ...]]:
    # The format and version come first: another version may have another schema.
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ValueError(
            f'a circuit must be a JSON object with "format": "{FORMAT}", '
            f"got {reprlib.repr(content)}"
        )
    if (version := content.get("version")) != VERSION:
        raise ValueError(
            f"version must be {VERSION}, the only one this Lightloom reads, "
            f"got {reprlib.repr(version)}"
        )
    document = _Document.model_validate(content)
    mode_count = check_mode_count(document.modes)
    weights = [Weight(initial) for initial in document.weights]
    gates = _GateDecoder(mode_count, weights).decode_gates("gates", document.gates)
    used_weights = set(collect_weights(gates))
    for index, weight in enumerate(weights):
        if weight not in used_weights:
            raise ValueError(f"weights[{index}] is used by no gate")
    check_gates(mode_count, gates)
    return mode_count, gates


def _decode_matrix(rows: list[list[list[float]]]) -> list[list[complex]]:
    for row in rows:
        if len(row) != len(rows):
            raise ValueError(
                f"matrix must be square, got {len(rows)} rows and one of length {len(row)}"
            )
    return [[complex(*pair) for pair in row] for row in rows]


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        [(key, count)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} comes {count} times in one object")
    return fields


def _format_schema_error(error: ValidationError) -> str:
    """Describe the first error, with its location in the style of `_Decoder.decode_gates`."""
    details = error.errors()[0]
    location = _format_location(details["loc"])
    value = details["input"]
    match details["type"]:
        case "recursion_loop" | "recursion_depth_exceeded":
            return _NESTING_ERROR
        case "missing":
            return f"{location}: {details['msg']}"
        case "model_attributes_type":
            expected = "a gate must be a JSON object"
        case "union_tag_not_found":
            expected = 'a gate must have the key "gate"'
        case "union_tag_invalid":
            expected = f"gate must be one of {details['ctx']['expected_tags']}"
            value = value["gate"]
        case _:
            expected = details["msg"]
    return f"{location}: {expected}, got {reprlib.repr(value)}"


def _format_location(parts: Sequence[int | str]) -> str:
    """Convert `("gates", 1, "ps", "angle", "feature", "scale")` to `gates[1] (ps): angle.scale`."""
    text = ""
    for part in parts:
        if isinstance(part, int):
            text += f"[{part}]"
        elif text.endswith("]") and text.rpartition("[")[0].endswith(("gates", "otherwise")):
            text += f" ({part}): "  # The tag of a gate.
        elif text.endswith(": angle"):
            text += "."  # The tag of an angle, which is not in the file.
        else:
            text += part if text.endswith((" ", ".")) or not text else f".{part}"
    return text.removesuffix(".")
