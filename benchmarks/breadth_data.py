"""The cases of `breadth` for image representations, estimators and readers."""

import json
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from sklearn.datasets import make_classification
from sklearn.kernel_approximation import Nystroem
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVC

from benchmarks.cases import SEED, Case, Reference, bind_input
from lightloom.data import load_dataset, read_images, read_text
from lightloom.estimators import PhotonicClassifier, PhotonicFeatures, QuantumSVC
from lightloom.images import FRQI, NEQR, QPIE, TNR

SIDE = 15
_SHAPE = (SIDE, SIDE)
_CLASS_COUNT = 4
_SHOT_COUNT = 700
_FIT_ROW_COUNT = 190


def _draw_labels(count):
    return np.arange(count) % _CLASS_COUNT


def draw_images(count, side=SIDE):
    """Return noise on vertical stripes, whose offset is the class."""
    stripes = 120 * (np.arange(side) % _CLASS_COUNT == _draw_labels(count)[:, None, None])
    noise = np.random.default_rng(SEED).integers(1, 130, (count, side, side))
    return (noise + stripes).astype(np.uint8)


@cache
def write_dataset(count, layout="arrays.npz"):
    """Write `count` images into the working directory, and return their path."""
    images = draw_images(count)
    labels = _draw_labels(count)
    rows = images.reshape(count, -1)
    path = Path(f"{count}-{layout}")
    if layout == "arrays.npz":
        np.savez(path, images=images, labels=labels)
    elif layout == "columns.csv":
        pd.DataFrame(rows).add_prefix("pixel").assign(label=labels).to_csv(path, index=False)
    elif layout == "lists.csv":
        columns = {"image": (rows / 255).round(4).tolist(), "label": labels}
        pd.DataFrame(columns).to_csv(path, index=False)
    else:
        for index, (image, label) in enumerate(zip(images, labels, strict=True)):
            (path / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(path / str(label) / f"{index}.png")
    return path


def write_image_files(count):
    return list(write_dataset(count, "directories").glob("*/*.png"))


def _write_text(line_count):
    path = Path("text.jsonl")
    path.write_text((json.dumps({"text": "some words of a line " * 17}) + "\n") * line_count)
    return path


def _read_with_pillow(directory):
    return [np.asarray(Image.open(path)) for path in directory.glob("*/*.png")]


def _read_with_numpy(path):
    return np.load(path)["images"] / np.float32(255)


def _read_pixel_lists(path):
    return np.array([json.loads(cell) for cell in pd.read_csv(path)["image"]])


def _draw_state_matrix(count):
    return np.random.default_rng(SEED).random((count, 256))


def _draw_one_image(pixel_count):
    return draw_images(1, 4 if pixel_count < 100 else 12)[0]


def _build_representation_cases(representation):
    def prepare_multinomial(count):
        probabilities = representation.state(draw_images(count)) ** 2
        return partial(np.random.default_rng(SEED).multinomial, _SHOT_COUNT, probabilities)

    def prepare_retrieval(count):
        counts = representation.sample(draw_images(count), _SHOT_COUNT)
        return partial(representation.retrieve, counts, _SHAPE)

    def build_case(method, size, reference=None, **options):
        function = partial(getattr(representation, method), **options)
        return Case(
            f"{name}.{method}", size, "images", bind_input(draw_images, function), reference
        )

    def build_circuit_case(method):
        prepare = bind_input(_draw_one_image, getattr(representation, method))
        return Case(f"{name}.{method}", 16, "pixels", prepare)

    name = type(representation).__name__
    # An NEQR state has 256 amplitudes for each pixel.
    state_count = 7 if isinstance(representation, NEQR) else 110
    copy = Reference(
        "a copy of the result", lambda count: representation.state(draw_images(count)).copy
    )
    product = Reference(
        "NumPy's product", bind_input(_draw_state_matrix, lambda rows: rows @ rows.T)
    )
    spectrum = Reference(
        "product and eigvalsh",
        bind_input(_draw_state_matrix, lambda rows: np.linalg.eigvalsh(rows @ rows.T)),
    )
    multinomial = Reference("NumPy's multinomial", prepare_multinomial)
    return [
        build_case("state", state_count, copy),
        build_case("kernel", 110, product),
        build_case("entropy", 35, spectrum),
        build_case("sample", state_count, multinomial, shots=_SHOT_COUNT),
        Case(f"{name}.retrieve", state_count, "images", prepare_retrieval),
        build_circuit_case("circuit"),
        build_circuit_case("gate_counts"),
    ]


def _draw_table(row_count):
    return make_classification(
        row_count, 23, n_informative=9, n_classes=_CLASS_COUNT, random_state=SEED
    )


def _prepare_fit(model, row_count):
    return partial(model.fit, *_draw_table(row_count))


def _prepare_inference(model, method, row_count):
    model.fit(*_draw_table(_FIT_ROW_COUNT))
    return partial(getattr(model, method), _draw_table(row_count)[0])


def _build_estimator_cases(estimator_type, method, peer_type):
    name = estimator_type.__name__
    model = estimator_type(random_state=SEED)
    peer = peer_type(random_state=SEED)
    return [
        Case(
            f"{name}.fit",
            _FIT_ROW_COUNT,
            "rows",
            partial(_prepare_fit, model),
            Reference(peer_type.__name__, partial(_prepare_fit, peer)),
        ),
        Case(
            f"{name}.{method}",
            700,
            "rows",
            partial(_prepare_inference, model, method),
            Reference(peer_type.__name__, partial(_prepare_inference, peer, method)),
        ),
    ]


def _build_reader_case(layout, image_count, peer_name, read_with_peer):
    write = partial(write_dataset, layout=layout)
    reference = Reference(peer_name, bind_input(write, read_with_peer))
    prepare = bind_input(write, load_dataset)
    return Case(f"load_dataset, {layout}", image_count, "images", prepare, reference)


IMAGE_CASES = [
    case
    for representation in (QPIE(), FRQI(), NEQR(), TNR())
    for case in _build_representation_cases(representation)
]
ESTIMATOR_CASES = [
    *_build_estimator_cases(PhotonicClassifier, "predict", MLPClassifier),
    *_build_estimator_cases(PhotonicFeatures, "transform", Nystroem),
    *_build_estimator_cases(QuantumSVC, "predict", SVC),
]
READER_CASES = [
    _build_reader_case("arrays.npz", 700, "NumPy", _read_with_numpy),
    _build_reader_case("columns.csv", 350, "pandas", pd.read_csv),
    _build_reader_case("lists.csv", 350, "pandas and json", _read_pixel_lists),
    _build_reader_case("directories", 80, "Pillow", _read_with_pillow),
    Case(
        "read_images",
        80,
        "images",
        bind_input(write_image_files, lambda paths: read_images(paths, _SHAPE)),
        Reference(
            "Pillow", bind_input(partial(write_dataset, layout="directories"), _read_with_pillow)
        ),
    ),
    Case(
        "read_text",
        1100,
        "lines",
        bind_input(_write_text, lambda path: list(read_text(path))),
        Reference("pandas", bind_input(_write_text, partial(pd.read_json, lines=True))),
    ),
]
