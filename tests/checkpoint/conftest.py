import os

import pytest


@pytest.fixture(autouse=True)
def without_waiting_for_the_disk(monkeypatch):
    """No test here cuts the power. Those about syncing watch the calls."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
