"""Write `fixtures/estimators/`. Run it with Lightloom 0.3.0 (commit c8b9761) on the import path."""

import lzma
import pickle
from pathlib import Path

import numpy as np
import torch
from layer_kernel import LayerKernel
from safetensors.numpy import save_file
from scipy.stats import unitary_group

import lightloom as ll
from lightloom.estimators import PhotonicClassifier, PhotonicFeatures, QuantumSVC
from lightloom.images import FRQI, NEQR, QPIE, TNR

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures" / "estimators"
STATE = [1, 0, 1, 0]


def build_circuit():
    """Return a circuit with every linear gate and every kind of angle."""
    shared = ll.Weight()
    circuit = ll.Circuit(4).block(unitary_group.rvs(4, random_state=0)).encode(scale=0.8)
    circuit = circuit.bs(0, shared, "h").bs(2, ll.Weight(0.4), "ry").bs(1, ll.Feature(0, 0.5))
    circuit = circuit.permute([2, 0, 1], 1).ps(1, shared).ps(2, 0.3).bs(0).bs(2, 1.1)
    return circuit >> ll.Circuit(4).mesh("triangular", depth=2).inverse()


def build_adaptive_circuit():
    empty = ll.Circuit(4)
    branches = {1: empty.inject(3).bs(2, ll.Weight())}
    return build_circuit().measure([3], branches, empty.bs(0, ll.Weight()), record=True)


def build_noises():
    """Return noise models that together use every field, as numbers, lists and parameters."""
    trainable = ll.Noise(
        indistinguishability=torch.nn.Parameter(torch.tensor(0.7, dtype=torch.float64)),
        transmittance=torch.nn.Parameter(torch.full((4,), 0.6, dtype=torch.float64)),
    )
    overlaps = torch.tensor([[1.0, 0.6], [0.6, 1.0]], dtype=torch.float64)
    return {
        "loss": ll.Noise(transmittance=[0.9, 0.8, 0.7, 0.6]),
        "source": ll.Noise(brightness=0.9, indistinguishability=0.8, g2=0.02),
        "phase": ll.Noise(phase_imprecision=0.01, phase_error=0.05),
        "overlaps": ll.Noise(overlaps=overlaps),
        "tensor": ll.Noise(brightness=torch.tensor(0.8), g2=0.01, g2_distinguishable=False),
        "trainable": trainable,
        "trainable_overlaps": ll.Noise(overlaps=torch.nn.Parameter(overlaps.clone())),
    }


def build_estimators():
    circuit = build_circuit()
    noises = build_noises()
    readouts = {
        "probabilities": ll.Probabilities(),
        "amplitudes": ll.Amplitudes(),
        "collision_free": ll.CollisionFree(),
        "outcomes": ll.Outcomes([[1, 1, 0, 0], [0, 0, 2, 0]]),
        "dual_rail": ll.DualRail(),
        "mean_counts": ll.MeanCounts(),
        "correlations": ll.Correlations(),
        "marginal": ll.Marginal([0, 2]),
        "bin_counts": ll.BinCounts([[0, 1], [3]]),
        "grouped": ll.Grouped(ll.Probabilities(), 3),
        "grouped_by_list": ll.Grouped(ll.MeanCounts(), [0, 1, 1, 0]),
    }
    superposition = ll.Superposition({(1, 0, 1, 0): 1, (0, 1, 0, 1): -1j})
    estimators = {
        f"features_{name}": PhotonicFeatures(circuit, STATE, readout)
        for name, readout in readouts.items()
    }
    # Not in a classifier: 0.3.0 trains overlaps to unphysical values, which are not preserved.
    trainable_overlaps = noises.pop("trainable_overlaps")
    estimators["features_trainable_overlaps"] = PhotonicFeatures(
        circuit, STATE, noise=trainable_overlaps
    )
    for name, noise in noises.items():
        estimators[f"classifier_noise_{name}"] = PhotonicClassifier(
            circuit, STATE, noise=noise, max_iter=20
        )
    grouped = readouts["grouped"]
    fidelity = ll.FidelityKernel(circuit, STATE)
    sampled_fidelity = ll.FidelityKernel(
        circuit, STATE, shots=500, generator=torch.Generator().manual_seed(1), psd=True
    )
    detected = ll.PhotonicLayer(
        circuit,
        STATE,
        detectors={0: ll.Detector.threshold(dark_count=0.01), 1: ll.Detector.ppnr(2)},
        heralds={3: 0},
        min_photons=1,
    )
    estimators |= {
        "features_default": PhotonicFeatures(state=[1, 0, 1, 0, 0], normalise=False),
        "features_superposition": PhotonicFeatures(circuit, superposition, bandwidth=None),
        "features_adaptive": PhotonicFeatures(build_adaptive_circuit(), STATE),
        "features_shots": PhotonicFeatures(circuit, STATE, shots=1000),
        "features_grouped_loss": PhotonicFeatures(circuit, STATE, grouped, noises["loss"]),
        "classifier_default": PhotonicClassifier(state=[1, 0, 1, 0, 0], max_iter=5),
        "classifier_grouped_loss": PhotonicClassifier(
            circuit, STATE, grouped, noises["loss"], max_iter=5
        ),
        "classifier_shots": PhotonicClassifier(
            circuit, STATE, ll.MeanCounts(), shots=1000, max_iter=5, class_weight="balanced"
        ),
        "svc_default": QuantumSVC(),
        "svc_circuit": QuantumSVC(circuit=circuit, state=[2, 0, 1, 0]),
        "svc_shots": QuantumSVC(circuit=circuit, shots=500),
        "svc_noise": QuantumSVC(circuit=circuit, noise=noises["source"]),
        "svc_noise_shots": QuantumSVC(circuit=circuit, noise=noises["loss"], shots=500),
        "svc_fidelity": QuantumSVC(fidelity),
        "svc_fidelity_shots": QuantumSVC(sampled_fidelity),
        "svc_module": QuantumSVC(LayerKernel(detected), C=100),
        "svc_qpie": QuantumSVC(QPIE(blank="uniform", depolarising=0.1)),
        "svc_frqi": QuantumSVC(FRQI(size=4, fit="pad", white=2), shots=500),
        "svc_neqr": QuantumSVC(NEQR(bits=2), image_shape=(1, 4)),
        "svc_tnr": QuantumSVC(TNR(bond=2, size=8)),
        "svc_bound_method": QuantumSVC(FRQI().overlaps, image_shape=(2, 2)),
    }
    return {name: model.set_params(random_state=0) for name, model in estimators.items()}


def write_fixtures():
    torch.manual_seed(0)
    generator = np.random.default_rng(0)
    labels = np.arange(18) % 3
    rows = 0.6 * generator.random((18, 4)) + 0.4 * np.eye(4)[labels]
    new_rows = generator.uniform(rows.min(0), rows.max(0), (5, 4))
    outlier_rows = np.array([[1.0, 1.0, 1.0, 1.0], [0.01, 0.01, 1.0, 1.0]])
    values = {"rows": rows, "labels": labels, "new_rows": new_rows, "outlier_rows": outlier_rows}
    pickles = {}
    for name, estimator in build_estimators().items():
        unfitted = pickle.dumps(estimator)
        estimator.fit(rows, labels)
        pickles[name] = {"unfitted": unfitted, "fitted": pickle.dumps(estimator)}
        if isinstance(estimator, PhotonicFeatures):
            values[name] = estimator.transform(new_rows)
            values[f"{name}.outliers"] = estimator.transform(outlier_rows)
        else:
            values[name] = estimator.decision_function(new_rows)
            values[f"{name}.outliers"] = estimator.decision_function(outlier_rows)
            values[f"{name}.predict"] = estimator.predict(new_rows)
    # The estimators are pickled separately, so that one that fails to load hides no other.
    (FIXTURE_DIRECTORY / "estimators.pickle.xz").write_bytes(lzma.compress(pickle.dumps(pickles)))
    values = {name: np.ascontiguousarray(array) for name, array in values.items()}
    save_file(values, FIXTURE_DIRECTORY / "expected.safetensors")


if __name__ == "__main__":
    write_fixtures()
