"""Perceval's Quandela and Scaleway handlers, with HTTP served in this process."""

import perceval as pcvl
import pytest
import requests
import torch
import urllib3
from fake_platform import EXPECTED, SHOTS, Failure, X, build_splitter_layer
from oracles import assert_close

import lightloom as ll
from lightloom.interop import RunError, Usage, _retries

HTML = b"<html>Bad Gateway</html>"
CONSTRAINTS = [
    "min_mode_count",
    "max_mode_count",
    "min_photon_count",
    "max_photon_count",
    "max_sample_count",
    "support_multi_photon",
    "accepted_state_kinds",
]


@pytest.fixture(params=["quandela", "scaleway"])
def remote(request, server):
    remote = server.create_remote(request.param)
    with remote.acquire():
        yield remote


@pytest.fixture(autouse=True)
def _short_delays(monkeypatch):
    monkeypatch.setattr(_retries, "_INITIAL_DELAY_SECONDS", 0.001)


def run_layer(platform, remote, **options):
    return build_splitter_layer(platform.create_computer(remote, **options))(X)


def assert_billed_once(platform):
    assert platform.billed_shots == len(X) * SHOTS
    assert platform.create_computer().usage == Usage(len(X) * SHOTS, len(X), 1)


def create_refused_connection():
    """Chain the exceptions as `requests` does when it cannot connect."""
    error = requests.ConnectionError("Max retries exceeded")
    error.__context__ = urllib3.exceptions.MaxRetryError(None, "/")
    error.__context__.__cause__ = urllib3.exceptions.NewConnectionError(None, "Connection refused")
    return error


@pytest.mark.parametrize(
    "specs",
    [
        pytest.param(
            {
                "commands": [pcvl.CommandFactory.sample_count],
                "architecture": pcvl.Experiment(24),
                "constraints": {
                    "max_mode_count": 24,
                    "max_photon_count": 12,
                    "max_sample_count": None,
                },
            },
            id="belenos",
        ),
        pytest.param(
            {
                "available_commands": ["sample_count"],
                "specific_circuit": pcvl.Circuit(12) // pcvl.BS(),
                "detector": "threshold",
                "constraints": {"max_mode_count": 12, "max_photon_count": 6, "min_mode_count": 1},
            },
            id="ascella",
        ),
        pytest.param(
            {"available_commands": ["sample_count"], "constraints": dict.fromkeys(CONSTRAINTS)},
            id="unlimited",
        ),
    ],
)
@pytest.mark.parametrize("provider", ["quandela", "scaleway"])
def test_platform_specifications(platform, server, specs, provider):
    platform.specs = pcvl.PlatformSpecs(specs)
    platform.set_transmittance(0.06)
    remote = server.create_remote(provider)
    with remote.acquire():
        assert_close(run_layer(platform, remote), EXPECTED, 3e-3)
    assert_billed_once(platform)


@pytest.mark.parametrize("operation", ["status", "results"])
def test_transient_errors_while_polling_are_retried(platform, server, remote, operation):
    server.failures[operation] += [
        Failure(requests.ConnectionError("Connection aborted")),
        Failure(requests.ReadTimeout("Read timed out")),
        Failure(requests.exceptions.ChunkedEncodingError("Connection broken")),
        Failure(502, body=HTML),
        Failure(200, body=HTML),
        Failure(503),
        Failure(429),
    ]
    assert_close(run_layer(platform, remote), EXPECTED, 3e-3)
    assert not server.failures[operation]
    assert_billed_once(platform)


@pytest.mark.parametrize("operation", ["availability", "details"])
def test_transient_errors_before_submission_are_retried(platform, server, monkeypatch, operation):
    monkeypatch.setattr(pcvl.QuandelaCommunicationLayer, "MINIMUM_FETCH_INTERVAL", -1)
    layer = build_splitter_layer(platform.create_computer(server.create_remote("quandela")))
    server.failures[operation] += [Failure(requests.ReadTimeout("Read timed out")), Failure(502)]
    assert_close(layer(X), EXPECTED, 3e-3)
    assert not server.failures[operation]


def test_retry_delay_doubles_up_to_a_maximum(platform, server, remote, monkeypatch):
    delays = []
    monkeypatch.setattr(_retries.time, "sleep", delays.append)
    server.failures["status"] += [Failure(502)] * 15
    run_layer(platform, remote)
    assert delays == [min(0.001 * 2**attempt, 5) for attempt in range(15)]


def test_lasting_outage_times_out_and_resumes(platform, server, remote):
    server.failures["status"] += [Failure(502)] * 1000
    with pytest.raises(TimeoutError, match=r"requests still fail \(HTTP 502\)"):
        run_layer(platform, remote, timeout=0.05)
    server.failures.clear()
    assert_close(run_layer(platform, remote), EXPECTED, 3e-3)
    assert_billed_once(platform)


def test_transient_error_does_not_discard_the_rows_of_a_cancelled_job(platform, server, remote):
    platform.job_statuses[0] = "canceled"
    platform.result_editors[0] = lambda rows: rows[:3]
    server.failures["results"].append(Failure(502))
    with pytest.raises(RunError, match="was cancelled"):
        run_layer(platform, remote)
    run_layer(platform, remote)
    assert [job["rows"] for job in platform.jobs] == [5, 2]


@pytest.mark.parametrize(
    "failure",
    [
        Failure(504),
        Failure(502, body=HTML),
        Failure(500),
        Failure(408),
        Failure(200, body=HTML),
        Failure(requests.ReadTimeout("Read timed out")),
        Failure(requests.ConnectionError("Connection aborted")),
    ],
    ids=lambda failure: repr(failure.error),
)
def test_job_that_may_exist_is_not_submitted_again(platform, server, remote, failure):
    server.failures["create"].append(failure._replace(is_served=True))
    for _ in range(2):
        with pytest.raises(RunError, match="may exist and be billed") as caught:
            run_layer(platform, remote)
        assert platform.jobs[0]["name"] in str(caught.value)
    platform.create_computer(remote).settle(platform.jobs[0]["name"], "0")
    assert_close(run_layer(platform, remote), EXPECTED, 3e-3)
    assert_billed_once(platform)


def test_error_that_the_caller_is_handling_is_not_taken_for_a_refusal(platform, server, remote):
    server.failures["create"].append(Failure(requests.ReadTimeout("timed out"), is_served=True))
    try:
        raise requests.ConnectTimeout("an unrelated request")
    except requests.ConnectTimeout:
        with pytest.raises(RunError, match="may exist and be billed"):
            run_layer(platform, remote)
    assert_billed_once(platform)


@pytest.mark.parametrize("failure", [Failure(400), Failure(413, body=HTML), Failure(422)])
def test_definite_refusal_charges_nothing(platform, server, remote, failure):
    server.failures["create"].append(failure)
    with pytest.raises(requests.RequestException):
        run_layer(platform, remote)
    assert platform.create_computer().usage == Usage(0, 0, 0)
    assert_close(run_layer(platform, remote), EXPECTED, 3e-3)
    assert_billed_once(platform)


def test_submission_that_had_no_effect_is_retried(platform, server, remote):
    errors = [429, requests.ConnectTimeout("Connection timed out"), create_refused_connection()]
    server.failures["create"] += map(Failure, errors)
    assert_close(run_layer(platform, remote, budget=len(X) * SHOTS), EXPECTED, 3e-3)
    assert_billed_once(platform)


@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize(
    ("provider", "operation"),
    [("quandela", "availability")]
    + [
        (provider, operation)
        for provider in ("quandela", "scaleway")
        for operation in ("create", "status", "results")
    ],
)
def test_rejected_token_fails_immediately(platform, server, provider, operation, status):
    remote = server.create_remote(provider)
    remote.start()
    server.failures[operation].append(Failure(status))
    with pytest.raises(RunError, match=rf"rejected the token \(HTTP {status}\)") as caught:
        run_layer(platform, remote)
    assert platform.token not in str(caught.value)
    assert_close(run_layer(platform, remote), EXPECTED, 3e-3)
    assert_billed_once(platform)


def test_scaleway_needs_a_session_only_for_new_rows(platform, server):
    remote = server.create_remote("scaleway")
    with pytest.raises(RunError, match=r"remote\.acquire\(\)"):
        run_layer(platform, remote)
    assert platform.create_computer().usage == Usage(0, 0, 0)
    with remote.acquire():
        values = run_layer(platform, remote)
    assert torch.equal(run_layer(platform, server.create_remote("scaleway")), values)
    with pytest.raises(requests.HTTPError):  # The session has ended.
        build_splitter_layer(platform.create_computer(remote))(X + 1)
    assert_billed_once(platform)


def test_training_survives_a_dropped_connection(platform, server, remote):
    computer = platform.create_computer(remote)
    circuit = ll.Circuit(2).bs(0, ll.Weight(1.0))
    layer = ll.PhotonicLayer(
        circuit, [1, 0], shots=SHOTS, computer=computer, gradient=ll.ParameterShift()
    )
    loss = layer()[0]
    server.failures["status"].append(Failure(requests.ConnectionError("Connection aborted")))
    loss.backward()
    assert_close(layer.weights.grad, -torch.sin(torch.tensor([1.0])) / 2, 5e-3)
