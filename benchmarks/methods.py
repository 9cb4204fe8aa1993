"""The training time of each challenge method, and the share of its circuits."""

import time
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import torch

import lightloom as ll
from benchmarks.timing import format_duration, measure_best_seconds, start_table
from lightloom.challenge import METHODS, Task, train
from lightloom.challenge.graph_permanents import SubgraphPermanents
from lightloom.data import LabelledImages, load_dataset

EPOCH_SIZE = 6000
_TEST_IMAGE_COUNT = 600
_BUDGET_SECONDS = 0.4
# These run their circuits outside the training steps. Each is timed over a run with these settings.
_RUN_SETTINGS = {
    "kernel-svm": {},
    "quantum-train": {"epochs": 1},
    "annotator": {},
    "graph-permanents": {},
}


@contextmanager
def _intercept_calls(methods, intercept):
    """Route the calls of each (class, method name) through `intercept(original, ...)`."""

    def wrap_method(original):
        return lambda *inputs, **options: intercept(original, *inputs, **options)

    with ExitStack() as stack:
        for owner, name in methods:
            stack.enter_context(patch.object(owner, name, wrap_method(getattr(owner, name))))
        yield


def _record_layer_calls(run_step):
    """Return the calls of photonic layers that `run_step` makes, with detached inputs."""
    calls = []

    def record_call(original, layer, *inputs, **options):
        copies = [x.detach().requires_grad_(x.requires_grad) for x in inputs]
        calls.append(partial(original, layer, *copies, **options))
        return original(layer, *inputs, **options)

    with _intercept_calls([(ll.PhotonicLayer, "forward"), (ll.PhotonicLayer, "run")], record_call):
        run_step()
    return calls


def _replay_with_backward(calls):
    for call in calls:
        result = call()
        values = result[0] if isinstance(result, tuple) else result
        if values.requires_grad:
            values.backward(values.detach())


def _measure_run(plan, dataset):
    """Return the seconds of a whole run, and of its circuits."""
    circuit_times = []

    def time_call(original, *inputs, **options):
        start = time.perf_counter()
        result = original(*inputs, **options)
        circuit_times.append(time.perf_counter() - start)
        return result

    methods = [(ll.PhotonicLayer, "forward"), (SubgraphPermanents, "compute_permanents")]
    with _intercept_calls(methods, time_call):
        run_start = time.perf_counter()
        train(plan, dataset)
        return time.perf_counter() - run_start, sum(circuit_times)


def _limit_test_images(dataset, count):
    test = LabelledImages(dataset.test.images[:count], dataset.test.labels[:count])
    return replace(dataset, test=test)


def _print_run_times(dataset):
    title = "Methods whose circuits run outside the steps"
    print_row = start_table(title, "Method", "Run", "Share of its circuits")
    for name, settings in _RUN_SETTINGS.items():
        plan = METHODS[name].plan("paper").changed(**settings)
        # The warm-up has other test images, so that the timed run shares no features with it.
        train(plan.changed(epochs=0, train_images=100), _limit_test_images(dataset, 10))
        seconds, circuit_seconds = _measure_run(
            plan, _limit_test_images(dataset, _TEST_IMAGE_COUNT)
        )
        print_row(name, format_duration(seconds), f"{circuit_seconds / seconds:.1%}")


def _print_step_times(digits):
    headings = "Method", "Batch", "Step", f"Epoch of {EPOCH_SIZE:,}", "Share of its circuits"
    print_row = start_table("Challenge methods", *headings)
    images = torch.from_numpy(digits.images)
    labels = torch.from_numpy(digits.labels)
    for name, method in METHODS.items():
        if name in _RUN_SETTINGS or not method.controls:
            continue
        # The quick settings of `transfer` have the same head, and need no download.
        settings = method.plan("paper", quick=name == "transfer").settings
        batch_size = settings.batch_size
        model = method.build(Task((28, 28), 10), settings)
        model.prepare(images, labels)
        with torch.no_grad():
            features = model.features(images[:batch_size])
        run_step = partial(method.learner(model, settings).step, features, labels[:batch_size])
        run_circuits = partial(_replay_with_backward, _record_layer_calls(run_step))
        step_seconds = measure_best_seconds(run_step, _BUDGET_SECONDS)
        circuit_seconds = measure_best_seconds(run_circuits, _BUDGET_SECONDS)
        print_row(
            name,
            batch_size,
            format_duration(step_seconds),
            format_duration(step_seconds * EPOCH_SIZE / batch_size),
            f"{circuit_seconds / step_seconds:.0%}",
        )


def run_methods():
    dataset = load_dataset()
    _print_step_times(dataset.train)
    _print_run_times(dataset)
