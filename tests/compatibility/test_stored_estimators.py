"""Estimators pickled by 0.3.0 load, give the same values, and can be fitted again.

`write_estimators.py` wrote the fixtures.
"""

import io
import lzma
import pickle
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file
from sklearn.base import clone

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures" / "estimators"
PICKLES = pickle.loads(lzma.decompress((FIXTURE_DIRECTORY / "estimators.pickle.xz").read_bytes()))
EXPECTED = load_file(FIXTURE_DIRECTORY / "expected.safetensors")
# A new fit differs from 0.3.0's: noise no longer regroups outcomes or trains out of its range.
CHANGED_FITS = {"features_grouped_loss", "classifier_grouped_loss", "classifier_noise_trainable"}

# Every name under `lightloom` that the pickles hold, with the attributes stored for each class.
# `Fold` and `Instruction` are stored as tuples, so the order of their fields is fixed. `Fidelities`
# and `simulation` are called with positional arguments.
STORED_NAMES = {
    "backends.fidelities:Fidelities": "",
    "backends.measurement:Columns": "columns modes",
    "backends.program:Fold": "",
    "backends.program:Instruction": "",
    "backends.program:Program": "blocks digest features folds instructions modes weights width",
    "backends.simulation:simulation": "",
    "estimators._classifier:PhotonicClassifier": (
        "_bias _fitted_on _head _is_fitted _seed alpha bandwidth batch_size circuit class_weight "
        "classes_ device layer_ learning_rate loss_curve_ max_iter n_features_in_ n_iter_ noise "
        "phases_ random_state readout shots state train_projection"
    ),
    "estimators._features:PhotonicFeatures": (
        "_centre _fitted_on _gain _is_fitted _n_features_out _seed bandwidth circuit device layer_ "
        "n_features_in_ noise normalise phases_ random_state readout shots state"
    ),
    "estimators._kernels:Echo": "peak",
    "estimators._kernels:Kernel": "device function needs_repair phases shape takes_tensors",
    "estimators._phases:Phases": "centre projection scale",
    "estimators._svc:QuantumSVC": (
        "C _fitted_on _is_fitted _kernel _seed _vectors bandwidth circuit class_weight classes_ "
        "device image_shape kernel n_features_in_ noise random_state shots state svc_"
    ),
    "fock.detectors:Detector": "dark_count efficiency max_count wires",
    "fock.noise:Noise": (
        "brightness g2 g2_distinguishable indistinguishability overlaps phase_error "
        "phase_imprecision transmittance"
    ),
    "fock.states:Superposition": "_table amplitudes",
    "images._frqi:FRQI": "depolarising fit seed shots size white",
    "images._neqr:NEQR": "bits depolarising fit seed shots size white",
    "images._qpie:QPIE": "blank depolarising fit seed shots size white",
    "images._tnr:TNR": "blank bond depolarising fit seed shots size white",
    "nn.assembly:Choices": (
        "computer detectors gradient heralds min_photons postselect readout shots state"
    ),
    "nn.bins:BinCounts": "_bins",
    "nn.bins:Marginal": "_bins",
    "nn.fidelity:FidelityKernel": (
        "_circuit _columns _fidelities _lit _occupied _state generator in_features psd shots"
    ),
    "nn.grouping:Grouped": "groups readout",
    "nn.layer:PhotonicLayer": (
        "_block_sizes _choices _circuit estimator in_amplitudes in_features noise out_features"
    ),
    "nn.readouts:Amplitudes": "",
    "nn.readouts:CollisionFree": "",
    "nn.readouts:DualRail": "",
    "nn.readouts:Outcomes": "_table",
    "nn.readouts:Probabilities": "",
    "nn.statistics:Correlations": "",
    "nn.statistics:MeanCounts": "",
    "optics.angles:Feature": "index scale",
    "optics.angles:Weight": "initial",
    "optics.circuit:Circuit": "_features _history _modes",
    "optics.gates:BeamSplitter": "angle convention gain mode",
    "optics.gates:Block": "matrix mode",
    "optics.gates:Detection": "branches modes otherwise record",
    "optics.gates:Injection": "mode photons",
    "optics.gates:Permutation": "mode order",
    "optics.gates:PhaseShifter": "angle gain mode",
}


class NameRecorder(pickle.Unpickler):
    """Load a pickle with stubs for Lightloom's classes, and record their names and attributes."""

    def __init__(self, content, attributes):
        super().__init__(io.BytesIO(content))
        self.attributes = attributes

    def find_class(self, module, name):
        if not module.startswith("lightloom."):
            return super().find_class(module, name)
        recorded = self.attributes[f"{module.removeprefix('lightloom.')}:{name}"]
        return type(name, (Stub,), {"recorded": recorded})


class Stub:
    # Pickles hold these two as bound methods of an image representation.
    kernel = None
    overlaps = None

    def __new__(cls, *arguments):
        return super().__new__(cls)

    def __setstate__(self, state):
        self.recorded.update(state)


def compute_output(estimator, rows=EXPECTED["new_rows"]):
    if hasattr(estimator, "transform"):
        return estimator.transform(rows)
    return estimator.decision_function(rows)


def assert_same_output(estimator, name):
    assert_allclose(compute_output(estimator), EXPECTED[name], rtol=1e-7, atol=1e-9)
    if hasattr(estimator, "predict"):
        assert_array_equal(estimator.predict(EXPECTED["new_rows"]), EXPECTED[f"{name}.predict"])


@pytest.mark.parametrize("name", PICKLES)
def test_fitted_estimator_gives_the_same_values(name):
    estimator = pickle.loads(PICKLES[name]["fitted"])
    assert_same_output(estimator, name)
    assert_same_output(pickle.loads(pickle.dumps(estimator)), name)
    # A new fit clips these rows, but a stored one has no training range to clip them to.
    outlier_output = compute_output(estimator, EXPECTED["outlier_rows"])
    assert_allclose(outlier_output, EXPECTED[f"{name}.outliers"], rtol=1e-7, atol=1e-9)
    assert type(estimator).__name__ in repr(estimator)


@pytest.mark.parametrize("name", PICKLES)
def test_estimator_can_be_fitted_again(name):
    unfitted = pickle.loads(PICKLES[name]["unfitted"])
    fitted = pickle.loads(PICKLES[name]["fitted"])
    for estimator in (unfitted, clone(fitted), fitted):
        estimator.fit(EXPECTED["rows"], EXPECTED["labels"])
        if name in CHANGED_FITS:
            output = compute_output(estimator)
            assert output.shape == EXPECTED[name].shape
            assert np.isfinite(output).all()
        elif name.startswith("svc"):
            # libsvm stops at a tolerance of 1e-3, and rounding in the kernel decides where.
            assert_allclose(compute_output(estimator), EXPECTED[name], rtol=0, atol=1e-3)
        else:
            assert_same_output(estimator, name)


def test_stored_names_are_listed():
    attributes = defaultdict(set)
    for pickles in PICKLES.values():
        for content in pickles.values():
            NameRecorder(content, attributes).load()
    module_attributes = vars(torch.nn.Module()).keys()
    actual = {name: " ".join(sorted(keys - module_attributes)) for name, keys in attributes.items()}
    assert actual == STORED_NAMES
