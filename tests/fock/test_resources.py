"""Large calls are split into chunks or refused first, and long ones can be interrupted."""

import _thread
import threading

import numpy as np
import pytest
import torch
from goodness_of_fit import assert_fits
from oracles import assert_close, enumerate_states, sample_unitary

import lightloom as ll
from lightloom.backends import memory
from lightloom.fock import basis, dilation, generating, moments, sampling, selection, states, tables
from lightloom.fock.columns import LayerInputs
from lightloom.fock.experiment import Experiment
from lightloom.fock.interference import PartialInterference
from lightloom.fock.resources import run_interruptibly

HUGE_BATCH = 10**8
CIRCUIT = ll.Circuit(4).mesh().encode().mesh()
LOSS = ll.Noise(transmittance=0.8, indistinguishability=0.9)


@pytest.fixture
def _limited_memory(monkeypatch):
    monkeypatch.setattr(memory, "get_free_bytes", lambda _: 300 << 20)


def build_experiment(circuit=CIRCUIT, state=(1, 0, 1, 0), noise=LOSS, detectors=None, heralds=None):
    return Experiment(circuit, state, noise or ll.Noise(), detectors, heralds, None, 0)


def expand_batch(tensor):
    """Return a huge batch that takes no memory."""
    return tensor.expand(HUGE_BATCH, *tensor.shape)


@pytest.mark.usefixtures("_limited_memory")
@pytest.mark.parametrize(
    "call",
    [
        lambda U: ll.probabilities(U, [1, 0, 1, 0]),
        lambda U: ll.mean_counts(U, [1, 0, 1, 0]),
        lambda U: ll.sample(U, [1, 0, 1, 0], 1),
        lambda U: ll.permanent(U),
        lambda U: ll.permanent(U[:100_000], [60, 60, 60, 60], [60, 60, 60, 60]),
        lambda U: ll.dilate(U),
        lambda U: ll.partial_measurement(U[:, 0], ll.fock_states(4, 1), [0]),
        lambda _: ll.dual_rail_states(24),
        lambda _: ll.Detector.threshold().compute_response_matrix(10**6),
    ],
)
def test_functions_refuse_what_does_not_fit(call):
    with pytest.raises(MemoryError, match="would need about"):
        call(expand_batch(sample_unitary(4)))


@pytest.mark.usefixtures("_limited_memory")
def test_functions_of_columns_refuse_what_does_not_fit():
    experiment = build_experiment()
    arguments = experiment.sources, experiment.detector_array
    bins = np.eye(4, dtype=np.int64)[:, :1]
    functions = [
        lambda columns: moments.compute_mean_counts(columns, *arguments),
        lambda columns: moments.compute_correlations(columns, *arguments),
        lambda columns: sampling.sample_detections(columns, *arguments, 10),
        generating.SelectedAmplitudes(np.array([[1, 1, 0, 0]]), (1, 1)),
        generating.BinProbabilities(*arguments, bins, np.array([[2], [1], [0]])),
        generating.VacuumHeraldedMeans(*arguments, np.arange(4) == 0),
        PartialInterference(*arguments, bins, True),
    ]
    for function in functions:
        with pytest.raises(MemoryError, match="would need about"):
            function(expand_batch(sample_unitary(4)[:, :2]))


@pytest.mark.usefixtures("_limited_memory")
@pytest.mark.parametrize(
    "options",
    [
        {"noise": None, "detectors": ll.Detector.threshold(dark_count=0.1)},
        {"noise": None, "heralds": {0: 1}},
        {"noise": None, "circuit": CIRCUIT.pool().mesh()},
        {"circuit": CIRCUIT.pool().mesh()},
    ],
)
def test_distributions_refuse_intermediate_tensors_that_do_not_fit(options):
    """The kernel's own result would fit: 10 outcomes for each row."""
    experiment = build_experiment(**options)
    features = torch.zeros(4).expand(5_000_000, 4)
    inputs = LayerInputs(features, torch.zeros(len(experiment.circuit.weights)))
    with pytest.raises(MemoryError, match="The distribution of outcomes for a batch of 5,000,000"):
        experiment.build_distribution().evaluate(inputs)


@pytest.mark.parametrize(("batch_size", "shots"), [(2, 6000), (40, 300)])
def test_chunked_detections_fit_the_exact_distribution(batch_size, shots, monkeypatch):
    monkeypatch.setattr(sampling, "_CHUNK_SIZE", 4 * 1000)
    options = {"noise": LOSS, "detectors": ll.Detector.ppnr(2, dark_count=0.1)}
    experiment = build_experiment(**options)
    layer = ll.PhotonicLayer(CIRCUIT, [1, 0, 1, 0], **options)
    x = torch.rand(2, 4) * 6
    columns = layer.unitary(x)[..., [0, 2]].repeat(batch_size // 2, 1, 1)
    readings = sampling.sample_detections(
        columns, experiment.sources, experiment.detector_array, shots
    )
    assert readings.shape == (batch_size, shots, 4)
    for row in range(2):
        assert_fits(readings[row::2].flatten(0, 1), layer.outcomes, layer(x[row]))


@pytest.mark.parametrize("state", [[1, 1], [1200, 0], [0, 0]])
def test_chunked_shots_fit_the_exact_means(state, monkeypatch):
    monkeypatch.setattr(sampling, "_CHUNK_SIZE", 700)
    unitary = sample_unitary(2)
    counts = ll.sample(unitary, state, 20_000).double()
    assert (counts.sum(1) == sum(state)).all()
    error = (counts.mean(0) - ll.mean_counts(unitary, state)).abs()
    assert (error <= 4.5 * counts.std(0) / 20_000**0.5).all()


@pytest.mark.parametrize("chunk_size", [4, 20])
def test_chunked_dilation_is_unchanged(chunk_size, monkeypatch):
    matrices = (torch.rand(2, 3, 3, 3, dtype=torch.float64) / 3).requires_grad_()
    direction = torch.randn(2, 3, 6, 6, dtype=torch.complex128)
    expected = ll.dilate(matrices)
    monkeypatch.setattr(dilation, "_CHUNK_SIZE", chunk_size)
    actual = ll.dilate(matrices)
    assert_close(actual, expected)
    assert_close(
        *(torch.autograd.grad(item, matrices, direction)[0] for item in (actual, expected))
    )
    with torch.no_grad():
        assert not ll.dilate(matrices).requires_grad
    with pytest.raises(ValueError, match="spectral norm of at most 1"):
        ll.dilate(matrices * 9)


def test_large_tables_give_the_same_results(monkeypatch):
    options = {"detectors": ll.Detector.threshold(), "min_photons": 1, "heralds": {0: 0}}
    expected = ll.PhotonicLayer(CIRCUIT, [1, 0, 2, 0], noise=LOSS, **options)
    qubit_states = ll.dual_rail_states(3)
    for module in (basis, selection, states, tables):
        monkeypatch.setattr(module, "LARGE_TABLE_SIZE", 18)
    assert list(map(tuple, ll.fock_states(4, 3).tolist())) == enumerate_states(4, 3)
    assert torch.equal(ll.dual_rail_states(3), qubit_states)
    actual = expected.variant()
    x = torch.rand(3, 4)
    assert torch.equal(actual.outcomes, expected.outcomes)
    assert torch.equal(actual(x), expected(x))
    table = qubit_states.numpy()
    assert tables.find_row_indices(table[::-2], table[:6]).tolist() == [6, 5, 3, 1]


def test_an_interrupt_does_not_wait_for_the_call():
    is_released = threading.Event()
    is_finished = threading.Event()

    def block():
        _thread.interrupt_main()
        is_released.wait(60)
        is_finished.set()

    with pytest.raises(KeyboardInterrupt):
        run_interruptibly(block)
    assert not is_finished.is_set()
    is_released.set()
