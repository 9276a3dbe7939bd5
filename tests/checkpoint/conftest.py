import os

import pytest


@pytest.fixture(autouse=True)
def without_waiting_for_the_disk(monkeypatch):
    """No test here cuts the power. Those about syncing watch the calls."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture(scope="session")
def running_server():
    pytest.importorskip("obstore")
    pytest.importorskip("moto")
    from tests.checkpoint.server import Server

    server = Server()
    yield server
    server.stop()


@pytest.fixture
def server(running_server, monkeypatch):
    """An object store on the loopback address, whose bucket `runs` is empty."""
    running_server.reset()
    # Whatever ignored the endpoints would still come here.
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        for spelling in (name, name.upper()):
            monkeypatch.setenv(spelling, "127.0.0.1" if name == "no_proxy" else running_server.address)
    monkeypatch.setattr("funcnn.checkpoint.lease.SECONDS", 0.02)
    return running_server
