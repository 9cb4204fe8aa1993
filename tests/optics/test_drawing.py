import errno
import io
import math
import os
import re
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.image import imread
from oracles import build_encoding_circuit, circuits, sample_unitary

import lightloom as ll
from lightloom.optics.drawing.figure import SOURCE_COLOURS
from lightloom.optics.drawing.layout import build_columns
from lightloom.optics.gates import BeamSplitter, PhaseShifter, walk_gates


def render_pixels(figure):
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=80)
    image.seek(0)
    return imread(image)[..., :3]


def add_branches(part):
    inner = part.pool([0, 1])
    return part.input_block().measure(
        [1], {0: ll.Circuit(part.modes), 2: inner}, part.inverse(), record=True
    )


def test_text_diagram_of_linear_gates():
    weight = ll.Weight()
    circuit = (
        ll.Circuit(3)
        .bs(0)
        .ps(0, weight)
        .ps(2, -math.pi / 4)
        .bs(1, ll.Feature(1, 2), "ry")
        .permute([1, 2, 0])
    )
    circuit = (
        circuit.block(sample_unitary(2)) >> ll.Circuit(3).ps(2, weight).input_block(1, 2).inverse()
    )
    assert str(circuit).splitlines() == [
        "0 ─┬──────[w0]───────────┤ →1 ├─┤   ├────────",
        "   ╳                     │    │ │ U │",
        "1 ─┴───────────┬─────────┤ →2 ├─┤   ├────────",
        "               ╳Ry(2·x1) │    │",
        "2 ─[-π/4]──────┴─────────┤ →0 ├─┤B0†├─[-w0]──",
    ]


def test_text_diagram_of_pooling():
    assert ll.Circuit(2).pool().to_text().splitlines() == [
        "       ┌if n1≠0╌╌╌╌╌╌╌╌╌╌╌╌┐",
        "0 ─────┆────────────┤ →1 ├─┆──",
        "       ┆            │    │ ┆",
        "1 ─◗n1─┆────────|1⟩─┤ →0 ├─┆──",
    ]


def test_an_empty_branch_is_shown_where_else_depends_on_it():
    empty = ll.Circuit(2)
    text = str(empty.measure([0], {0: empty, 1: empty.ps(1, 0.5)}, empty.ps(1, 2.0), record=True))
    assert re.findall(r"┌([^╌]+)", text) == ["if n0=0", "if n0=1", "else"]
    assert "◗n0*" in text


@given(circuits(), st.integers(40, 120))
def test_wrapped_text_keeps_every_gate_on_its_mode_and_in_order(part, width):
    circuit = add_branches(part)
    lines = circuit.to_text(width).splitlines()
    assert max(map(len, lines)) <= width
    for mode in range(circuit.modes):
        wire = "".join(line for line in lines if line.startswith(f"{mode} "))
        gates = [gate for gate in walk_gates(circuit.gates) if mode in gate.modes]
        expected = [
            "[" if isinstance(gate, PhaseShifter) else "┬" if gate.mode == mode else "┴"
            for gate in gates
            if isinstance(gate, BeamSplitter | PhaseShifter)
        ]
        assert re.findall(r"[\[┬┴]", wire) == expected


def test_every_angle_of_a_mesh_is_named_once():
    text = build_encoding_circuit(10).to_text(None)
    assert len(text.splitlines()) == 19
    assert Counter(re.findall(r"\[(\w+)]", text)) == Counter(
        [f"w{slot}" for slot in range(180)] + [f"x{index}" for index in range(10)]
    )


@pytest.mark.parametrize(
    ("angle", "source"), [(0.3, "fixed"), (ll.Weight(), "trained"), (ll.Feature(0), "data")]
)
def test_each_source_of_angles_has_its_colour(angle, source):
    image = render_pixels(ll.Circuit(2).ps(0, angle).bs(0, angle).draw())
    areas = {
        name: (abs(image - to_rgb(face)).max(-1) < 0.004).sum()
        for name, (face, _) in SOURCE_COLOURS.items()
    }
    assert max(areas, key=areas.get) == source


def test_the_wires_of_a_permutation_end_where_it_sends_them():
    [ax] = ll.Circuit(4).permute([1, 2, 0], 1).draw().axes
    [wires] = [
        collection for collection in ax.collections if isinstance(collection, LineCollection)
    ]
    ends = {(round(-line[0, 1]), round(-line[-1, 1])) for line in wires.get_segments()}
    assert {(start, end) for start, end in ends if start != end} == {(1, 2), (2, 3), (3, 1)}


@settings(max_examples=6)
@given(circuits(4))
def test_figure_fits_its_width_without_clipping(part):
    figure = add_branches(part).draw([12] * part.modes, width=8)
    image = render_pixels(figure)
    assert figure.get_figwidth() <= 8
    assert image.min() < 0.5
    assert image[[0, -1]].min() == image[:, [0, -1]].min() == 1


def test_wrapping_and_the_input_state():
    circuit = build_encoding_circuit(4)
    unwrapped = circuit.draw(width=None)
    wrapped = circuit.draw(width=4)
    assert wrapped.get_figwidth() <= 4 < unwrapped.get_figwidth()
    assert wrapped.get_figheight() > unwrapped.get_figheight()
    assert not np.array_equal(
        render_pixels(circuit.draw([1, 0, 1, 0])), render_pixels(circuit.draw([0, 1, 0, 1]))
    )


def test_drawing_on_given_axes():
    figure = Figure()
    used, unused = figure.subplots(2)
    assert build_encoding_circuit(3).draw(ax=used) is figure
    assert used.collections
    assert not unused.collections


def test_notebooks_get_an_image_unless_the_circuit_is_large():
    for displayable in [ll.Circuit(1), build_encoding_circuit(3), build_encoding_circuit(3).draw()]:
        image, _ = displayable._repr_png_()
        assert imread(io.BytesIO(image)).min() < 0.7
    for large_circuit in [ll.Circuit(10_000), build_encoding_circuit(24)]:
        assert large_circuit._repr_png_() is None
        assert str(large_circuit).startswith(repr(large_circuit))


def test_matplotlib_and_pydantic_load_only_when_needed_and_pyplot_never():
    script = """
import sys, lightloom as ll
str(ll.Circuit(2).mesh())
ll.PhotonicLayer(ll.Circuit(2).mesh(), [1, 0])
assert not {"matplotlib", "perceval", "pydantic"} & set(sys.modules)
ll.Circuit(2).mesh()._repr_png_()
assert "matplotlib.pyplot" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda c: c.to_text(5), ValueError, "width must be at least 20"),
        (lambda c: c.draw(width=0), ValueError, "width must be at least 2 inches"),
        (lambda c: c.draw([1, 0]), ValueError, "state must hold 3 counts"),
        (lambda c: c.draw([1, -1, 0]), ValueError, r"state\[1\] must be at least 0"),
        (lambda c: c.draw(ax=Figure()), TypeError, "ax must be a matplotlib Axes"),
        (lambda c: ll.Circuit(1000).draw(), ValueError, "up to 256 modes"),
    ],
)
def test_invalid_arguments(build, error, message):
    with pytest.raises(error, match=message):
        build(ll.Circuit(3))


def test_cells_that_start_with_phases_stay_in_rows():
    circuit = ll.Circuit(12).mesh(depth=2, cell=("ps", "ps2", "h", "ps"))
    assert len(build_columns(circuit.modes, circuit.gates)) == 6


@pytest.mark.parametrize(
    ("name", "options", "expected_name", "signature"),
    [
        ("c.svg", {}, "c.svg", b"<?xml"),
        ("c.PDF", {}, "c.PDF", b"%PDF"),
        ("c", {}, "c.png", b"\x89PNG"),
        ("c.image", {"format": "svg"}, "c.image", b"<?xml"),
    ],
)
def test_savefig_expands_the_home_directory(
    tmp_path, monkeypatch, name, options, expected_name, signature
):
    monkeypatch.setenv("HOME", str(tmp_path))
    ll.Circuit(2).bs(0).draw().savefig(f"~/{name}", **options)
    assert os.listdir(tmp_path) == [expected_name]
    assert (tmp_path / expected_name).read_bytes().startswith(signature)


def test_failed_savefig_keeps_the_old_file(tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "c.svg"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match=r"No space.*c\.svg"):
        ll.Circuit(2).bs(0).draw().savefig(path)
    assert os.listdir(tmp_path) == ["c.svg"]
    assert path.read_text() == "old"
