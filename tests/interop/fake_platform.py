"""In-process stand-ins for a remote platform and its HTTP APIs, and shared test layers."""

import json
import time
from collections import defaultdict, deque
from typing import NamedTuple
from urllib.parse import urlsplit

import perceval as pcvl
import requests
import torch
from perceval.providers.rpc_based_communication_layer import RPCBasedCommunicationLayer
from perceval.runtime.platform_specs import serialize_specs_backward_compatibility
from perceval.serialization import InputArchive, Serialization, deserialize, serialize

import lightloom as ll

SHOTS = 10**6
X = torch.linspace(0.3, 2.8, 5)[:, None]
# The output of `build_splitter_layer` for `X`.
EXPECTED = torch.cat([(X / 2).cos() ** 2, (X / 2).sin() ** 2], 1)


def build_splitter_layer(computer, state=(1, 0), shots=SHOTS, **options):
    circuit = ll.Circuit(2).bs(0, ll.Feature(0))
    return ll.PhotonicLayer(circuit, state, computer=computer, shots=shots, **options)


def create_local_computer(backend="SLOS", budget=None, **noise):
    simulator = pcvl.SimulatedComputer(backend)
    simulator.noise = pcvl.NoiseModel(**noise)
    return ll.PercevalComputer(simulator, budget=budget, rows_per_job=2)


class FakePlatform:
    """An RPC handler for Perceval's `RemoteComputer`. Its jobs are files, which outlive a client.

    Attributes:
        job_statuses: The status of a job by its number, if that is not "completed".
        result_editors: A function on a job's list of results, by the job's number.
    """

    name = "qpu:test"
    url = ""
    proxies = None
    token = "made-up-token-5d41402a"

    def __init__(self, directory):
        self.job_directory = directory / "platform"
        self.job_directory.mkdir()
        self.journal = directory / "client" / "jobs.sqlite"
        self.simulator = pcvl.SimulatedComputer("SLOS")
        self.kind = "qpu"
        self.perfs = {}
        self.specs = pcvl.PlatformSpecs()
        self.specs.commands = [pcvl.CommandFactory.sample_count]
        self.job_statuses = {}
        self.result_editors = {}

    def create_remote(self):
        return pcvl.RemoteComputer(RPCBasedCommunicationLayer(self))

    def create_computer(self, remote=None, **options):
        defaults = {"budget": 10**9, "journal": self.journal}
        return ll.PercevalComputer(remote or self.create_remote(), **defaults | options)

    def set_detectors(self, detectors):
        self.specs.architecture = pcvl.Experiment(len(detectors))
        for mode, detector in enumerate(detectors):
            self.specs.architecture.add(mode, detector)

    def set_transmittance(self, transmittance):
        self.simulator.noise = pcvl.NoiseModel(transmittance=transmittance)
        self.perfs["Transmittance (%)"] = 100 * transmittance

    @property
    def jobs(self):
        paths = sorted(self.job_directory.iterdir(), key=lambda path: int(path.name))
        return [json.loads(path.read_text()) for path in paths]

    @property
    def billed_shots(self):
        return sum(job["shots"] for job in self.jobs)

    def fetch_platform_details(self):
        specs = serialize_specs_backward_compatibility(self.specs)
        return {"status": "available", "type": self.kind, "specs": specs, "perfs": self.perfs}

    def create_job(self, request):
        payload = json.loads(json.dumps(request["payload"]))
        if "computation" in payload:
            payload = {
                key: Serialization.deserialize(InputArchive.from_text(payload[key]))
                for key in ("computation", "noise", "mitigations")
                if key in payload
            }
        else:
            payload = pcvl.PayloadUpdater.update_payload(deserialize(payload), self.simulator)
        computation = payload["computation"]
        if self.specs.architecture is not None:  # A chip has its own detectors.
            detectors = computation.experiment.detectors
            chip_detectors = self.specs.architecture.detectors[: len(detectors)]
            detectors[: len(chip_detectors)] = chip_detectors
        self.simulator.mitigations = self.specs.default_mitigations
        with pcvl.PayloadGenerator.payload_applier(self.simulator, payload):
            results = self.simulator.execute(computation)
        job = {
            "name": request["job_name"],
            "rows": len(computation),
            "shots": len(computation) * computation.parameters["max_shots"],
            "results": serialize(results),
        }
        job_id = str(len(list(self.job_directory.iterdir())))
        (self.job_directory / job_id).write_text(json.dumps(job))
        return job_id

    def get_job_status(self, job_id):
        times = {"creation_datetime": time.time(), "start_time": time.time(), "duration": 0}
        progress = {"progress": 0, "progress_message": "", "status_message": "the laser\nis off"}
        return {"status": self.job_statuses.get(int(job_id), "completed"), **times, **progress}

    def get_job_results(self, job_id):
        rows = json.loads((self.job_directory / job_id).read_text())["results"]["results_list"]
        if int(job_id) in self.result_editors:
            rows = self.result_editors[int(job_id)](rows)
        return {"results": None if rows is None else json.dumps({"results_list": rows})}


class Failure(NamedTuple):
    """An exception to raise or an HTTP status to return, before or after serving the request."""

    error: Exception | int
    is_served: bool = False
    body: bytes = b'{"message": "failed"}'


class FakeHTTPServer:
    """The Quandela and Scaleway HTTP APIs, as Perceval's handlers use them, on a `FakePlatform`.

    Attributes:
        failures: The `Failure`s of the next requests, by operation: "details", "availability",
            "create", "status" or "results".
    """

    url = "https://platform.invalid"

    def __init__(self, platform):
        self.platform = platform
        self.failures = defaultdict(deque)
        self.is_session_open = False

    def create_remote(self, provider):
        name = self.platform.name
        options = {"token": self.platform.token, "url": self.url}
        if provider == "quandela":
            return pcvl.RemoteComputer(pcvl.QuandelaCommunicationLayer(name, **options))
        return pcvl.RemoteComputer(pcvl.ScalewayCommunicationLayer(name, "project", **options))

    def respond(self, request):
        operation, serve = self._route(request)
        failure = self.failures[operation].popleft() if self.failures[operation] else None
        response = requests.Response()
        response.url = request.url
        response.status_code = 200
        if failure is None and operation == "create" and self._needs_session(request):
            failure = Failure(412)
        if failure is None or failure.is_served:
            response._content = json.dumps(serve()).encode()
        if failure is not None:
            if isinstance(failure.error, Exception):
                raise failure.error
            response.status_code = failure.error
            response._content = failure.body
        return response

    def _needs_session(self, request):
        return "/qaas/" in request.url and not self.is_session_open

    def _route(self, request):
        platform = self.platform
        body = json.loads(request.body or "null")
        match urlsplit(request.url).path.strip("/").split("/"):
            case ["api", "platform" | "platforms", *_]:
                return "details", platform.fetch_platform_details
            case ["api", "jobs", "availability"]:
                return "availability", lambda: {"max_jobs_in_queue": 2, "num_jobs_in_queue": 0}
            case ["api", "job"]:
                return "create", lambda: {"job_id": platform.create_job(body)}
            case ["api", "job", "status", job_id]:
                return "status", lambda: platform.get_job_status(job_id)
            case ["api", "job", "result", job_id]:
                return "results", lambda: platform.get_job_results(job_id)
            case ["qaas", _, "platforms"]:
                return "details", self._list_scaleway_platforms
            case ["qaas", _, "sessions", *action]:
                self.is_session_open = not action
                return "session", lambda: {"id": "session"}
            case ["qaas", _, "jobs"]:
                payload = json.loads(body["circuit"]["percevalCircuit"])
                job = {"job_name": body["name"], "payload": payload}
                return "create", lambda: {"id": platform.create_job(job)}
            case ["qaas", _, "jobs", job_id]:
                times = dict.fromkeys(["created_at", "started_at"], "2026-01-01T00:00:00Z")
                return "status", lambda: platform.get_job_status(job_id) | times
            case ["qaas", _, "jobs", job_id, "results"]:
                result = platform.get_job_results(job_id)["results"]
                return "results", lambda: {"job_results": [{"result": result}]}
        raise AssertionError(f"unexpected request: {request.url}")

    def _list_scaleway_platforms(self):
        details = self.platform.fetch_platform_details()
        metadata = json.dumps(details.pop("specs"))
        return {"platforms": [{"id": "platform", "metadata": metadata, **details}]}
