import socket

import perceval as pcvl
import pytest
import requests
from fake_platform import FakeHTTPServer, FakePlatform


@pytest.fixture
def platform(tmp_path):
    return FakePlatform(tmp_path)


@pytest.fixture
def server(platform, monkeypatch):
    """Serve every request of the `requests` library from `platform`, in this process."""
    server = FakeHTTPServer(platform)
    monkeypatch.setattr(requests.Session, "send", lambda _, request, **__: server.respond(request))
    return server


@pytest.fixture(autouse=True)
def _offline_and_seeded(monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("a socket was opened"))
    pcvl.random_seed(0)
