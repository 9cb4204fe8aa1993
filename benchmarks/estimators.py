"""The accuracy and fit time of the default scikit-learn estimators, beside classical baselines."""

from functools import partial

import numpy as np
from sklearn.datasets import (
    load_breast_cancer,
    load_digits,
    load_iris,
    load_wine,
    make_classification,
)
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import RepeatedStratifiedKFold
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from benchmarks.timing import format_duration, measure_best_seconds, start_table
from lightloom.estimators import PhotonicClassifier, PhotonicFeatures, QuantumSVC

# Each builds the steps of a pipeline from a seed.
_MODELS = {
    "`PhotonicClassifier`": lambda seed: [PhotonicClassifier(random_state=seed)],
    "`PhotonicFeatures`, then logistic": lambda seed: [
        PhotonicFeatures(random_state=seed),
        LogisticRegression(),
    ],
    "`QuantumSVC`": lambda seed: [QuantumSVC(random_state=seed)],
    "RBF `SVC`": lambda seed: [SVC()],
    "`LogisticRegression`": lambda seed: [LogisticRegression()],
}
_TIMED_MODELS = _MODELS | {"`MLPClassifier`": lambda seed: [MLPClassifier(random_state=seed)]}
_LOADERS = {"Iris": load_iris, "Wine": load_wine, "Breast cancer": load_breast_cancer}
_FOLD_COUNT = 5
_REPEAT_COUNT = 10


def _cross_validate(build_steps, X, y):
    """Format the mean and the standard deviation between repeats. Each fit has its own seed."""
    folds = RepeatedStratifiedKFold(n_splits=_FOLD_COUNT, n_repeats=_REPEAT_COUNT, random_state=0)
    scores = []
    for seed, (train, test) in enumerate(folds.split(X, y)):
        model = make_pipeline(StandardScaler(), *build_steps(seed))
        scores.append(model.fit(X[train], y[train]).score(X[test], y[test]))
    percentages = 100 * np.reshape(scores, (_REPEAT_COUNT, _FOLD_COUNT)).mean(1)
    return f"{percentages.mean():.1f} ± {percentages.std(ddof=1):.1f}"


def _print_accuracies():
    print_row = start_table("Cross-validated accuracy, %", "Model", *_LOADERS)
    tables = [load(return_X_y=True) for load in _LOADERS.values()]
    for name, build_steps in _MODELS.items():
        print_row(name, *(_cross_validate(build_steps, X, y) for X, y in tables))


def _print_fit_times():
    tables = [load(return_X_y=True) for load in (load_iris, load_breast_cancer, load_digits)]
    for shape in [(1000, 2000), (5000, 20)]:
        tables.append(make_classification(*shape, n_informative=10, random_state=0))
    tables = [(StandardScaler().fit_transform(X), y) for X, y in tables]
    shapes = (f"{len(X):,} x {X.shape[1]:,}" for X, _ in tables)
    print_row = start_table("Time to fit, by rows and columns", "Model", *shapes)
    for name, build_steps in _TIMED_MODELS.items():
        model = make_pipeline(*build_steps(0))
        times = [
            measure_best_seconds(partial(model.fit, X, y), budget=0.3, min_calls=2)
            for X, y in tables
        ]
        print_row(name, *map(format_duration, times))


def run_estimators():
    _print_accuracies()
    _print_fit_times()
