import multiprocessing
import os
import pickle
import re
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import perceval as pcvl
import pytest
import requests
import torch
from fake_platform import EXPECTED, SHOTS, X, build_splitter_layer
from oracles import assert_close
from perceval.serialization import serialize

import lightloom as ll
from lightloom.interop import RunError, Usage


def run_layer(platform, x=X, **options):
    """Run on a new `PercevalComputer`, as a new process would."""
    return build_splitter_layer(platform.create_computer(**{"rows_per_job": 2} | options))(x)


def create_failing_method(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize("is_legacy_worker", [False, True])
def test_rows_are_batched_and_a_rerun_is_free(platform, is_legacy_worker):
    if is_legacy_worker:
        platform.specs = pcvl.PlatformSpecs(available_commands=["sample_count"])
    first = run_layer(platform)
    assert_close(first, EXPECTED, 3e-3)
    assert torch.equal(run_layer(platform, X.flip(0), rows_per_job=3, budget=0), first.flip(0))
    assert [job["rows"] for job in platform.jobs] == [2, 2, 1]


def test_repeats_are_independent_and_replay_in_order(platform):
    layer = build_splitter_layer(platform.create_computer())
    rerun = build_splitter_layer(platform.create_computer())
    first = torch.cat([layer(X[[0, 0]]), layer(X[[0]])])
    assert len(first[:, 0].unique()) == 3
    assert torch.equal(rerun(X[[0, 0, 0]]), first)
    assert platform.billed_shots == 3 * SHOTS


def test_journal_distinguishes_experiments(platform):
    platform.kind = "simulator"
    noisy = ll.Noise(transmittance=0.5)
    variants = [
        {},
        {"state": (0, 1)},
        {"shots": 10},
        {"detectors": ll.Detector(efficiency=0.5)},
        {"noise": noisy},
    ]
    results = [
        build_splitter_layer(platform.create_computer(), **options)(X[0]) for options in variants
    ]
    assert len(platform.jobs) == len(variants)
    assert_close(results[-1], build_splitter_layer(None, noise=noisy, shots=None)(X[0]), 3e-3)
    # Neither the calibration nor the readout is part of a row's key.
    platform.perfs = {"Transmittance (%)": 7}
    layer = build_splitter_layer(platform.create_computer(budget=0), readout=ll.MeanCounts())
    assert_close(layer(X[0]), results[0], 1e-6)


def test_rejected_row_keeps_its_index(platform):
    layer = build_splitter_layer(
        platform.create_computer(), (1, 1), readout=ll.CollisionFree(), shots=1000
    )
    x = torch.tensor([[0], [torch.pi / 2], [torch.pi]])
    with pytest.raises(RunError, match="no accepted shot"):
        layer(x)
    values, success, accepted = layer.measure(x)
    assert accepted.tolist() == [1000, 0, 1000]
    assert_close(success, [1, 0, 1], 1e-6)
    assert values.isfinite().all()


@pytest.mark.parametrize("empty_result", [serialize(pcvl.BSCount()), None])
def test_empty_row_is_flagged_and_not_resubmitted(platform, empty_result):
    empty_row = {"results": empty_result, "global_perf": 0}
    platform.result_editors[0] = lambda rows: [rows[0], empty_row, rows[2]]
    for _ in range(2):
        with pytest.raises(RunError, match="no accepted shot"):
            build_splitter_layer(platform.create_computer())(X[:3])
        values, _, accepted = build_splitter_layer(platform.create_computer()).measure(X[:3])
        assert accepted.tolist() == [SHOTS, 0, SHOTS]
        assert_close(values[::2], EXPECTED[:3:2], 3e-3)
    assert len(platform.jobs) == 1


def test_the_budget_is_checked_first_and_spans_reruns(platform):
    with pytest.raises(
        RunError, match="needs 5,000,000 more shots, but 0 of a budget of 4,999,999"
    ):
        run_layer(platform, budget=5 * SHOTS - 1)
    computer = platform.create_computer(budget=5 * SHOTS)
    assert computer.cost(build_splitter_layer(computer), X) == 5 * SHOTS
    assert platform.billed_shots == 0
    run_layer(platform, budget=5 * SHOTS)
    with pytest.raises(RunError, match="5,000,000 of a budget"):
        run_layer(platform, X[:1] + 1, budget=5 * SHOTS)
    assert computer.spent == platform.billed_shots == 5 * SHOTS


def test_two_clients_of_one_journal_cannot_both_spend_its_budget(platform):
    layers = [build_splitter_layer(platform.create_computer(budget=7 * SHOTS)) for _ in range(2)]
    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(layer, X + offset) for offset, layer in enumerate(layers)]
        errors = [future.exception() for future in futures]
    assert {type(error) for error in errors} == {type(None), RunError}
    assert platform.billed_shots == 5 * SHOTS


@pytest.mark.parametrize(
    ("status", "edit", "message", "resent_count"),
    [
        ("error", lambda rows: None, r"failed \(the laser\\nis off\)", 2),
        ("error", lambda rows: [rows[0], {"results": "RuntimeError: too hot"}], "failed", 1),
        ("canceled", lambda rows: rows[:1], "was cancelled", 1),
        ("canceled", create_failing_method(requests.HTTPError("no results")), "was cancelled", 2),
        ("completed", lambda rows: None, "no result", 2),
        ("completed", lambda rows: rows[1:], "no result", 2),
    ],
)
def test_only_the_missing_rows_of_a_failed_job_are_resubmitted(
    platform, status, edit, message, resent_count
):
    platform.job_statuses[1] = status
    platform.result_editors[1] = edit
    with pytest.raises(RunError, match=rf"\(id 1\) on qpu:test .*{message}"):
        run_layer(platform)
    assert_close(run_layer(platform), EXPECTED, 3e-3)
    assert platform.create_computer().spent == platform.billed_shots == (5 + resent_count) * SHOTS


def test_slow_job_times_out_and_resumes_at_no_cost(platform):
    layer = build_splitter_layer(platform.create_computer(timeout=0.05))
    platform.job_statuses[1] = "running"
    with pytest.raises(TimeoutError, match=r"after 0.05 s .*\(id 1\) is not done"):
        [layer(rows) for rows in X.split(2)]
    platform.job_statuses.clear()
    assert_close(torch.cat([layer(rows) for rows in X.split(2)]), EXPECTED, 3e-3)
    assert platform.billed_shots == 5 * SHOTS


def test_polling_continues_after_a_transient_error(platform, monkeypatch):
    get_status = platform.get_job_status
    steps = iter(["waiting", ConnectionError(), "running", "completed"])

    def get_next_status(job_id):
        if isinstance(step := next(steps), Exception):
            raise step
        return get_status(job_id) | {"status": step}

    monkeypatch.setattr(platform, "get_job_status", get_next_status)
    assert_close(run_layer(platform, X[:1]), EXPECTED[:1], 3e-3)


def test_full_queue_times_out(platform, monkeypatch):
    remote = platform.create_remote()
    monkeypatch.setattr(
        remote._communication_layer, "get_availability", lambda: int(not platform.jobs)
    )
    with pytest.raises(TimeoutError, match="queue is full"):
        run_layer(platform, remote=remote, timeout=0.05)
    assert_close(run_layer(platform), EXPECTED, 3e-3)
    assert platform.billed_shots == 5 * SHOTS


@pytest.mark.parametrize("method", ["create_job", "get_job_status", "get_job_results"])
def test_a_refusal_loses_nothing(platform, monkeypatch, method):
    response = requests.Response()
    response.status_code = 400
    error = requests.HTTPError("refused", response=response)
    with monkeypatch.context() as patch:
        patch.setattr(platform, method, create_failing_method(error))
        with pytest.raises(requests.HTTPError, match="refused"):
            run_layer(platform)
    assert_close(run_layer(platform), EXPECTED, 3e-3)
    assert platform.billed_shots == 5 * SHOTS


def run_and_kill(platform, method):
    """Run in a process that is killed as soon as the platform has served this method for job 1."""

    def run_client():
        serve = getattr(platform, method)

        def serve_and_kill(argument):
            response = serve(argument)
            if "1" in (argument, response):
                os.kill(os.getpid(), signal.SIGKILL)
            return response

        setattr(platform, method, serve_and_kill)
        torch.set_num_threads(1)
        run_layer(platform)

    process = multiprocessing.get_context("fork").Process(target=run_client, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == -signal.SIGKILL


@pytest.mark.parametrize("method", ["get_job_status", "get_job_results"])
def test_after_a_kill_a_rerun_pays_for_nothing_twice(platform, method):
    run_and_kill(platform, method)
    assert_close(run_layer(platform, budget=5 * SHOTS), EXPECTED, 3e-3)
    assert platform.billed_shots == 5 * SHOTS


@pytest.mark.parametrize(("job_id", "rows"), [("1", 5), (None, 7)])
def test_job_with_an_unknown_id_must_be_settled(platform, job_id, rows):
    run_and_kill(platform, "create_job")
    name = platform.jobs[1]["name"]
    with pytest.raises(RunError, match=re.escape(f"settle('{name}', its id or None)")):
        run_layer(platform)
    platform.create_computer().settle(name, job_id)
    assert_close(run_layer(platform), EXPECTED, 3e-3)
    assert platform.create_computer().spent == platform.billed_shots == rows * SHOTS


def test_seeded_training_replays_from_the_journal(platform):
    def train(steps):
        torch.manual_seed(1)
        circuit = ll.Circuit(2).bs(0, ll.Weight(1.5))
        layer = ll.PhotonicLayer(
            circuit, [1, 0], shots=1000, computer=platform.create_computer(), gradient=ll.SPSA(0.3)
        )
        optimizer = torch.optim.SGD(layer.parameters(), 1.0)
        for _ in range(steps):
            optimizer.zero_grad()
            layer()[0].backward()
            optimizer.step()
        return layer.weights.item()

    assert 1.5 < train(2) < train(4) < torch.pi
    assert platform.billed_shots == 4 * 3 * 1000


@pytest.mark.parametrize(
    ("constraints", "state", "message"),
    [
        ({"min_mode_count": 4}, (1, 0), "too small"),
        ({"max_mode_count": 1}, (1, 0), "too big"),
        ({"max_photon_count": 1}, (1, 1), "Too many photons"),
        ({"support_multi_photon": False}, (2, 0), "more than 1 photon per mode"),
        ({"max_mode_count": 12}, ll.Superposition({(1, 0): 1, (0, 1): 1}), "no superposed input"),
        ({"max_sample_count": 1000}, (1, 0), "at most 1,000"),
    ],
)
def test_platform_constraints_are_checked_before_submission(platform, constraints, state, message):
    platform.specs.constraints = constraints
    with pytest.raises(ValueError, match=message):
        build_splitter_layer(platform.create_computer(), state)(X)
    assert platform.create_computer().spent == platform.billed_shots == 0


def test_threshold_chip_refuses_number_resolving_readouts(platform):
    platform.set_detectors([pcvl.Detector.threshold()] * 2)
    for readout in (ll.Probabilities(), ll.MeanCounts()):
        with pytest.raises(ValueError, match="at most 1 in a mode, but this layer reads up to 2"):
            build_splitter_layer(platform.create_computer(), (1, 1), readout=readout)
    for options, column_count in [
        ({"readout": ll.CollisionFree()}, 1),
        ({"detectors": ll.Detector.threshold()}, 3),
    ]:
        supported_layer = build_splitter_layer(platform.create_computer(), (1, 1), **options)
        assert supported_layer.out_features == column_count


def test_nothing_is_sent_for_nan_or_with_local_mitigations(platform):
    with pytest.raises(ValueError, match="NaN"):
        run_layer(platform, torch.cat([X, X[:1] * torch.nan]))
    remote = platform.create_remote()
    remote.mitigations = [pcvl.CompilationAveraging(2)]
    with pytest.raises(ValueError, match="mitigations"):
        run_layer(platform, remote=remote)
    assert not platform.jobs


def test_the_token_reaches_no_file_and_no_output(platform, capfd, caplog):
    layer = build_splitter_layer(platform.create_computer())
    layer(X)
    with pytest.raises(TypeError, match="may hold a token"):
        pickle.dumps(layer)
    files = [path.read_bytes() for path in platform.journal.parent.iterdir()]
    texts = [repr(layer), caplog.text, *capfd.readouterr()]
    assert b"lightloom-" in b"".join(files)
    assert not any(platform.token.encode() in data for data in [*files, *map(str.encode, texts)])


@pytest.mark.parametrize("missing", ["budget", "journal"])
def test_a_remote_computer_needs_a_budget_and_a_journal(platform, missing):
    with pytest.raises(ValueError, match="cost money"):
        platform.create_computer(**{missing: None})


def test_other_files_are_refused_as_a_journal(platform, tmp_path):
    (tmp_path / "notes.txt").write_text("my notes")
    sqlite3.connect(tmp_path / "other.db").executescript("CREATE TABLE mine (a)").connection.close()
    for path in (tmp_path / "notes.txt", tmp_path / "other.db"):
        before = path.read_bytes()
        with pytest.raises(RunError, match="a journal"):
            platform.create_computer(journal=path)
        assert path.read_bytes() == before
    layer = build_splitter_layer(platform.create_computer())
    platform.journal.unlink()
    with pytest.raises(RunError, match="cannot use"):  # A new one would reset the budget.
        layer(X)


@pytest.mark.parametrize("status", ["canceled", "error"])
def test_truncated_row_of_a_stopped_job_is_incomplete(platform, status):
    truncated = {"results": serialize(pcvl.BSCount({pcvl.BasicState([1, 0]): 3})), "global_perf": 1}
    platform.job_statuses[0] = status
    platform.result_editors[0] = lambda rows: [rows[0], truncated]
    with pytest.raises(RunError, match="send only the rows that are missing"):
        run_layer(platform, X[:2])
    values, _, accepted = build_splitter_layer(platform.create_computer()).measure(X[:2])
    assert_close(values, EXPECTED[:2], 3e-3)
    assert accepted.tolist() == [SHOTS, SHOTS]
    assert [job["rows"] for job in platform.jobs] == [2, 1]


@pytest.mark.parametrize(
    ("performance", "expected"),
    [
        ({"physical_perf": 0.5, "logical_perf": 0.4}, 0.2),
        ({"physical_perf": 0.5, "logical_perf": 0.4, "global_perf": None}, 0.2),
        ({"physical_perf": 0.5, "logical_perf": 0.4, "global_perf": 0.25}, 0.25),
        ({"physical_perf": 0.5}, 0.5),
        ({}, 1),
    ],
)
def test_success_probability_from_each_form_of_performance(platform, performance, expected):
    platform.result_editors[0] = lambda rows: [{"results": rows[0]["results"], **performance}]
    _, success = build_splitter_layer(platform.create_computer()).run(X[0])
    assert_close(success, expected, 1e-6)


@pytest.mark.parametrize(
    ("parameter", "limit", "message"),
    [
        ("circuit_budget", 7, "needs 3 more circuits, but 5 of a budget of 7"),
        ("job_budget", 4, "needs 2 more jobs, but 3 of a budget of 4"),
    ],
)
def test_circuit_and_job_budgets_span_reruns(platform, parameter, limit, message):
    run_layer(platform, **{parameter: limit})
    with pytest.raises(RunError, match=f"{message}.*{parameter}"):
        run_layer(platform, X[:3] + 1, **{parameter: limit})
    assert_close(run_layer(platform, **{parameter: 0}), EXPECTED, 3e-3)
    assert platform.create_computer().usage == Usage(5 * SHOTS, 5, 3)
    run_layer(platform, X[:3] + 1, **{parameter: limit + 1})
    assert len(platform.jobs) == 5


def test_default_circuit_budget_stops_a_parameter_shift_step(platform):
    computer = platform.create_computer()
    circuit = ll.Circuit(6).mesh().encode().mesh()
    layer = ll.PhotonicLayer(
        circuit, [1, 0] * 3, shots=100, computer=computer, gradient=ll.ParameterShift()
    )
    x = torch.rand(32, 6)
    assert computer.estimate_usage(layer, x, backward=True) == Usage(1_155_200, 11_552, 361)
    with pytest.raises(RunError, match="more circuits, but 32 of a budget of 1,000"):
        layer(x)[:, 0].sum().backward()
    assert computer.usage == Usage(3200, 32, 1)


def test_journal_path_expands_the_home_directory(platform, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    run_layer(platform, journal="~/runs/jobs.sqlite")
    assert (tmp_path / "home" / "runs" / "jobs.sqlite").is_file()
    assert not (tmp_path / "~").exists()


def test_concurrent_clients_create_one_journal(platform):
    remote = platform.create_remote()
    with ThreadPoolExecutor(8) as pool:
        computers = list(pool.map(platform.create_computer, [remote] * 8))
    assert [computer.spent for computer in computers] == [0] * 8


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"circuit_budget": -1}, ValueError, "circuit_budget must be at least 0, got -1"),
        ({"job_budget": 2.5}, TypeError, "job_budget must be an integer, got 2.5"),
        ({"journal": 3}, TypeError, "journal must be a path, got int"),
        ({"remote": pcvl.Experiment(2)}, TypeError, r"got perceval\.[\w.]+\.Experiment$"),
    ],
)
def test_invalid_arguments_create_no_journal(platform, options, error, message):
    with pytest.raises(error, match=message):
        platform.create_computer(**options)
    assert not platform.journal.exists()
