"""The estimators' circuits, readouts, noise and kernels, compared with closed forms."""

import pickle
from copy import copy

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits, make_moons
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import cosine_similarity, rbf_kernel
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC

import lightloom as ll
from lightloom.estimators import PhotonicClassifier, PhotonicFeatures, QuantumSVC, _svc
from lightloom.images import FRQI, NEQR, QPIE, TNR

X, y = make_moons(60, noise=0.1, random_state=0)
X_TEST, Y_TEST = make_moons(50, noise=0.1, random_state=1)
PIXELS, DIGITS = load_digits(return_X_y=True)
CIRCUIT = ll.Circuit(4).mesh().encode([0, 2]).mesh()
STATE = [1, 0, 1, 0]
NOISE = ll.Noise(transmittance=0.8, indistinguishability=0.9)
# One photon in a Mach-Zehnder interferometer: it leaves by mode 0 with probability sin²(x/2).
MACH_ZEHNDER = ll.Circuit(2).bs(0).encode([0]).bs(0)


def assert_matches_svc(model, kernel, train=X, test=X_TEST, labels=y):
    oracle = SVC(kernel="precomputed").fit(kernel(train, train), labels)
    expected = oracle.decision_function(kernel(test, train))
    # The solver stops at a tolerance of 1e-3, and rounding may change its path.
    np.testing.assert_allclose(
        model.fit(train, labels).decision_function(test), expected, atol=5e-3
    )


def test_raw_features_are_the_interferometers_fringes():
    phase = X[:, :1]
    model = PhotonicFeatures(MACH_ZEHNDER, [1, 0], bandwidth=None, normalise=False)
    fringes = np.hstack([np.sin(phase / 2) ** 2, np.cos(phase / 2) ** 2])
    np.testing.assert_allclose(model.fit_transform(phase), fringes, atol=1e-12)
    model.set_params(readout=ll.MeanCounts(), noise=ll.Noise(transmittance=0.5))
    np.testing.assert_allclose(model.fit_transform(phase), fringes / 2, atol=1e-12)


def test_shots_are_counts_that_repeat_only_for_the_same_rows():
    model = PhotonicFeatures(
        MACH_ZEHNDER, [1, 0], shots=100, bandwidth=None, normalise=False, random_state=0
    )
    half = np.full((400, 1), np.pi / 2)
    counts = 100 * model.fit_transform(half)[:, 0]
    np.testing.assert_allclose(counts, counts.round(), atol=1e-9)
    assert counts.std() == pytest.approx(5, rel=0.15)
    assert np.array_equal(100 * model.transform(half)[:, 0], counts)
    assert abs(np.corrcoef(model.transform(half + 1e-9)[:, 0], counts)[0, 1]) < 0.2


@pytest.mark.parametrize("width", [1, 2, 9])
def test_phases_have_the_bandwidth_whatever_the_units(width):
    table = np.random.default_rng(0).normal(size=(30, width))
    unscaled, scaled = (
        PhotonicFeatures(CIRCUIT, bandwidth=0.3, random_state=0).fit(rows).phases_(rows)
        for rows in (table, 5 + table * 10.0 ** np.arange(width))
    )
    assert float(unscaled.square().mean().sqrt()) == pytest.approx(0.3)
    torch.testing.assert_close(unscaled, scaled)
    if width == CIRCUIT.features:
        np.testing.assert_allclose(unscaled, 0.3 * (table - table.mean(0)) / table.std(0))


@pytest.mark.parametrize(
    "parameters",
    [
        {"state": [1, 0, 1, 0, 1]},
        {"circuit": CIRCUIT, "noise": NOISE, "shots": 500},
        {"circuit": CIRCUIT, "readout": ll.Amplitudes()},
        {"circuit": CIRCUIT, "state": ll.Superposition({(2, 0, 0, 0): 1, (0, 1, 1, 0): 1j})},
    ],
    ids=lambda parameters: "-".join(parameters),
)
def test_a_classifier_learns_a_nonlinear_boundary(parameters):
    model = PhotonicClassifier(
        **parameters, bandwidth=1.5, alpha=0.01, learning_rate=0.1, random_state=0
    ).fit(X, y)
    assert model.score(X_TEST, Y_TEST) > 0.95
    restored = pickle.loads(pickle.dumps(model))
    assert np.array_equal(restored.predict_proba(X_TEST), model.predict_proba(X_TEST))


def test_training_updates_the_circuit_and_only_the_requested_parameters():
    noise = ll.Noise(transmittance=torch.nn.Parameter(torch.tensor(0.5)))
    model = PhotonicClassifier(CIRCUIT, noise=noise, random_state=0)
    short = copy(model).set_params(max_iter=1, train_projection=False).fit(X, y)
    free = copy(model).set_params(max_iter=20, train_projection=True).fit(X, y)
    fixed = copy(model).set_params(max_iter=20, train_projection=False).fit(X, y)
    assert not torch.allclose(short.layer_.weights, fixed.layer_.weights, atol=0.01)
    assert torch.equal(short.phases_(X), fixed.phases_(X))
    assert not torch.allclose(free.phases_(X), fixed.phases_(X), atol=0.01)
    assert noise.transmittance.item() == 0.5 != fixed.layer_.noise.transmittance.item()


def test_svc_on_an_interferometer_matches_its_closed_form():
    def compute_kernel(first, second):
        return np.cos((first - second.T) / 2) ** 2

    for model in [
        QuantumSVC(ll.FidelityKernel(MACH_ZEHNDER, [1, 0])),
        QuantumSVC(circuit=MACH_ZEHNDER, state=[1, 0], bandwidth=None),
        QuantumSVC(
            circuit=MACH_ZEHNDER, state=[1, 0], bandwidth=None, noise=ll.Noise(transmittance=0.1)
        ),
    ]:
        assert_matches_svc(model, compute_kernel, X[:, 1:], X_TEST[:, 1:])


def test_distinguishable_photons_give_the_classical_kernel():
    def compute_kernel(first, second):
        return 1 - np.sin(first - second.T) ** 2 / 2

    model = QuantumSVC(
        circuit=MACH_ZEHNDER, state=[1, 1], bandwidth=None, noise=ll.Noise(indistinguishability=0)
    )
    assert_matches_svc(model, compute_kernel, X[:, 1:], X_TEST[:, 1:])


@pytest.mark.parametrize("noise", [None, ll.Noise(transmittance=0.9)])
def test_a_given_kernel_keeps_its_weights_and_its_generator(noise):
    exact = ll.FidelityKernel(CIRCUIT, STATE)
    assert_matches_svc(
        QuantumSVC(exact, noise=noise),
        lambda *sets: exact(*map(torch.tensor, sets)).detach().numpy(),
    )
    generator = torch.Generator()
    sampled = ll.FidelityKernel(CIRCUIT, STATE, shots=20, generator=generator)
    before = generator.get_state()
    first, repeated, other = (
        QuantumSVC(sampled, noise=noise, random_state=seed).fit(X, y).decision_function(X_TEST)
        for seed in (0, 0, 1)
    )
    assert np.array_equal(first, repeated)
    assert not np.allclose(first, other)
    assert torch.equal(generator.get_state(), before)


def test_function_and_module_kernels_are_evaluated_in_chunks(monkeypatch):
    class Gaussian(torch.nn.Module):
        def forward(self, first, second):
            return (-torch.cdist(first, second).square() / 2).exp()

    monkeypatch.setattr(_svc, "CHUNK_SIZE", 100)
    for kernel in (rbf_kernel, Gaussian()):
        assert_matches_svc(QuantumSVC(kernel), rbf_kernel, labels=np.arange(60) % 2 + 2 * y)


def compute_squared_cosine(first, second):
    return cosine_similarity(first, second) ** 2


@pytest.mark.parametrize(
    ("representation", "shape", "formula"),
    [
        (QPIE(), None, compute_squared_cosine),
        (QPIE(), (4, 4, 3), compute_squared_cosine),
        (TNR(bond=6), (8, 8), compute_squared_cosine),  # No bond of so small an image is cut.
        (FRQI(), (4, 12), lambda a, b: np.cos(np.pi / 510 * (a[:, None] - 1.0 * b)).mean(2) ** 2),
        (NEQR(), None, lambda a, b: (a[:, None] == b).mean(2) ** 2),
        (QPIE().kernel, (8, 8), compute_squared_cosine),
    ],
)
def test_image_kernels_take_rows_of_pixels(representation, shape, formula):
    pixels = (15 * PIXELS[:, : np.prod(shape or 64)]).astype(np.uint8)
    assert_matches_svc(
        QuantumSVC(representation, image_shape=shape),
        formula,
        pixels[:60],
        pixels[60:90],
        DIGITS[:60] % 2,
    )


def test_an_image_kernels_shots_follow_random_state():
    first, repeated, other = (
        model.fit(PIXELS[:40], DIGITS[:40]).decision_function(PIXELS[40:50])
        for model in [
            QuantumSVC(QPIE(white=16), shots=30, random_state=0),
            QuantumSVC(QPIE(white=16, shots=30, seed=7), random_state=0),
            QuantumSVC(QPIE(white=16, shots=30, seed=7), random_state=1),
        ]
    )
    assert np.array_equal(first, repeated)
    assert not np.allclose(first, other)


def test_the_error_locates_a_blank_image_in_a_later_chunk(monkeypatch):
    monkeypatch.setattr(_svc, "CHUNK_SIZE", 100)
    model = QuantumSVC(QPIE(white=16)).fit(PIXELS[:40], DIGITS[:40])
    with pytest.raises(ValueError, match=r"(?s)image 3 .*from row 20"):
        model.predict(PIXELS[:30] * (np.arange(30) != 23)[:, None])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (PhotonicFeatures("mesh"), "circuit must be a Circuit"),
        (PhotonicFeatures(ll.Circuit(3).mesh()), "circuit must take features"),
        (PhotonicFeatures(state=[1]), "at least 2 modes"),
        (PhotonicFeatures(state=[0, 0]), "at least one photon"),
        (PhotonicFeatures(state=ll.Superposition({(1, 0): 1})), "needs a circuit"),
        (PhotonicFeatures(CIRCUIT, ll.AmplitudeEncoding(1)), "got AmplitudeEncoding"),
        (PhotonicFeatures(bandwidth=None), "the circuit's 32 features, got 2"),
        (PhotonicClassifier(max_iter=0), "max_iter must be at least 1"),
        (PhotonicClassifier(learning_rate=0), "learning_rate must be positive"),
        (PhotonicClassifier(alpha=-1), "alpha must be"),
        (QuantumSVC("rbf"), "kernel must be a FidelityKernel"),
        (QuantumSVC(QPIE), "kernel must be a FidelityKernel"),
        (QuantumSVC(QPIE()), "2 columns, which make no square"),
        (QuantumSVC(QPIE(), image_shape=(2, 2)), "image_shape must be"),
        (QuantumSVC(state=[1] * 30), "30 photons and 60 rows need 9.8e"),
        (QuantumSVC(C=0), "C must be positive"),
        (QuantumSVC(noise=0.9), "noise must be a Noise"),
        (QuantumSVC(state=STATE, noise=ll.Noise(transmittance=0)), "some shots return"),
        (QuantumSVC(rbf_kernel, shots=10), "shots does not apply"),
        (QuantumSVC(image_shape=(1, 2)), "image_shape does not apply"),
        (QuantumSVC(lambda first, second: first), r"shaped \(60, 60\), got \(60, 2\)"),
        (QuantumSVC(ll.FidelityKernel(MACH_ZEHNDER, [1, 0])), "takes 1 features, but X has 2"),
    ],
)
def test_bad_arguments_are_named(model, message):
    with pytest.raises((ValueError, TypeError), match=message):
        model.fit(X, y)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_column_that_overflows_is_named():
    with pytest.raises(ValueError, match="column 1 of X is too large"):
        PhotonicFeatures().fit(X * [1, 1e200])


def test_a_gram_matrix_that_cannot_fit_is_refused():
    with pytest.raises(MemoryError, match="Gram matrix of 1,000,000 rows"):
        QuantumSVC(rbf_kernel).fit(np.zeros((10**6, 1)), np.arange(10**6) % 2)


@pytest.mark.parametrize(
    "model",
    [
        PhotonicClassifier(random_state=0),
        make_pipeline(PhotonicFeatures(random_state=0), LogisticRegression()),
        QuantumSVC(random_state=0),
    ],
    ids=["classifier", "features", "svc"],
)
def test_outliers_keep_the_class_of_their_side(model):
    labels = np.arange(100) % 2
    rows = np.random.default_rng(0).normal(size=(100, 4))
    rows[:, 0] += 3 * labels - 1.5
    outliers = np.zeros((200, 4))
    outliers[:, 0] = np.outer([-1, 1], np.linspace(10, 200, 100)).ravel()
    assert model.fit(rows, labels).predict(outliers).tolist() == [0] * 100 + [1] * 100


def test_phases_saturate_one_deviation_beyond_the_training_range():
    model = PhotonicFeatures(MACH_ZEHNDER, [1, 0], bandwidth=0.5).fit([[-1.0], [1.0]])
    rows = np.array([[-50], [-1.5], [1.9], [2.1], [4 * np.pi]])
    np.testing.assert_allclose(model.phases_(rows)[:, 0], [-1, -0.75, 0.95, 1, 1])
    model.set_params(bandwidth=None).fit([[-1.0], [1.0]])
    np.testing.assert_array_equal(model.phases_(rows), rows)


def test_trained_noise_stays_physical():
    levels = {
        name: torch.nn.Parameter(torch.tensor(0.9, dtype=torch.float64))
        for name in ("transmittance", "indistinguishability")
    }
    model = PhotonicClassifier(CIRCUIT, noise=ll.Noise(**levels), learning_rate=0.2, random_state=0)
    layer = model.fit(X, y).layer_
    for name in levels:
        assert 0 <= getattr(layer.noise, name).item() <= 1
    assert layer.noise.transmittance.item() != 0.9
    np.testing.assert_allclose(layer(model.phases_(X)).detach().sum(1), 1)
