"""The estimators follow scikit-learn's conventions."""

from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer, load_iris, load_wine, make_blobs
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, StratifiedKFold, cross_val_score
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.utils import estimator_checks

import lightloom as ll
from lightloom.estimators import PhotonicClassifier, PhotonicFeatures, QuantumSVC

ESTIMATOR_TYPES = [PhotonicClassifier, PhotonicFeatures, QuantumSVC]
for_each_estimator = pytest.mark.parametrize("estimator_type", ESTIMATOR_TYPES)
X, y = make_blobs(40, 3, random_state=0)


def build_classifier(estimator_type):
    steps = [("model", estimator_type(random_state=0))]
    if estimator_type is PhotonicFeatures:
        steps.append(("linear", LogisticRegression()))
    return Pipeline(steps)


def compute_output(model, rows):
    return model.transform(rows) if hasattr(model, "transform") else model.decision_function(rows)


@estimator_checks.parametrize_with_checks([estimator_type() for estimator_type in ESTIMATOR_TYPES])
def test_scikit_learns_checks(estimator, check, monkeypatch):
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")  # Otherwise one check is skipped.
    check(estimator)


@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
def test_feature_name_checks_outside_the_default_suite():
    for estimator_type in ESTIMATOR_TYPES:
        estimator_checks.check_dataframe_column_names_consistency(
            estimator_type.__name__, estimator_type()
        )
    estimator_checks.check_transformer_get_feature_names_out_pandas(
        "PhotonicFeatures", PhotonicFeatures()
    )
    estimator_checks.check_set_output_transform_pandas("PhotonicFeatures", PhotonicFeatures())


@for_each_estimator
@pytest.mark.parametrize("load_data", [load_iris, load_wine, load_breast_cancer])
def test_defaults_are_within_three_points_of_an_rbf_svc(estimator_type, load_data):
    rows, labels = load_data(return_X_y=True)
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    accuracy, rbf_accuracy = (
        cross_val_score(make_pipeline(StandardScaler(), model), rows, labels, cv=folds).mean()
        for model in (build_classifier(estimator_type), SVC())
    )
    assert accuracy > rbf_accuracy - 0.03


@for_each_estimator
@pytest.mark.parametrize("width", [1, 16, 32, 64, 2000])
def test_frames_of_any_width_and_scale(estimator_type, width):
    """The classes differ by a shift of all columns, which must not become a global phase."""
    rng = np.random.default_rng(width)
    labels = np.array(["no", "yes"] * 40)
    table = rng.normal(size=(80, width)) + 6 * (labels == "yes")[:, None]
    frame = pd.DataFrame(table * 10.0 ** rng.integers(-6, 7, width) + 1e3).add_prefix("column ")
    model = build_classifier(estimator_type).set_output(transform="pandas")
    model.fit(frame[:50], labels[:50])
    assert model.score(frame[50:], labels[50:]) > 0.95
    assert list(model.feature_names_in_) == list(frame)


@for_each_estimator
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("width", [2, 70])
def test_a_constant_table_gives_constant_results(estimator_type, width):
    model = estimator_type(random_state=0).fit(np.full((40, width), 0.1), y)
    assert np.ptp(compute_output(model, np.arange(2.0 * width).reshape(2, -1)), axis=0).max() < 1e-9


def test_a_parallel_grid_search_matches_a_serial_one():
    circuit = ll.Circuit(4).mesh().encode().mesh()
    noise = ll.Noise(transmittance=0.9)
    grid = [
        {
            "model": [PhotonicClassifier(circuit, max_iter=5, random_state=0)],
            "model__shots": [None, 20],
        },
        {"model": [QuantumSVC(random_state=0)], "model__C": [0.01, 1]},
        {
            "scale": [PhotonicFeatures(circuit, noise=noise, random_state=0)],
            "scale__bandwidth": [0.1, 3],
        },
    ]
    pipeline = Pipeline([("scale", StandardScaler()), ("model", LogisticRegression())])
    searches = (
        GridSearchCV(pipeline, grid, cv=2, n_jobs=jobs, error_score="raise") for jobs in (1, 2)
    )
    with joblib.parallel_config("multiprocessing"):  # Fresh workers would spend seconds on imports.
        serial, parallel = (search.fit(X, y).cv_results_["mean_test_score"] for search in searches)
    assert parallel.tolist() == serial.tolist()
    assert len(set(serial)) > 2


@for_each_estimator
def test_results_depend_on_random_state_alone(estimator_type):
    model = estimator_type(
        state=[1, 0, 1, 0], noise=ll.Noise(phase_error=0.1), shots=50, random_state=1
    )
    if estimator_type is PhotonicClassifier:
        model.set_params(max_iter=5)

    def fit_and_evaluate(seed):
        return compute_output(clone(model).set_params(random_state=seed).fit(X, y), X)

    before = torch.get_rng_state()
    numpy_before = np.random.get_state()[1].copy()
    first = fit_and_evaluate(1)
    assert torch.equal(torch.get_rng_state(), before)
    assert np.array_equal(np.random.get_state()[1], numpy_before)
    torch.manual_seed(5)
    with torch.inference_mode():
        assert np.array_equal(fit_and_evaluate(1), first)
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(fit_and_evaluate, [1, 2, 1]))
    assert [np.array_equal(result, first) for result in results] == [True, False, True]


@for_each_estimator
def test_a_failed_fit_leaves_the_estimator_unfitted(estimator_type):
    model = estimator_type().fit(X, y).set_params(bandwidth=-1)
    with pytest.raises(ValueError, match="bandwidth must be positive"):
        model.fit(X, y)
    with pytest.raises(NotFittedError):
        compute_output(model, X)
