import pytest
from command_line import Project

from qplug.compress import disk_store, source_files
from qplug.run import piecewise


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def all_in_files(monkeypatch):
    """Treat a tiny model as one that is far too large, under `ulimit -d`."""
    monkeypatch.setattr(disk_store, "HELD_BYTES", 0)
    monkeypatch.setattr(disk_store, "_MIN_BYTES", 1)
    monkeypatch.setattr(source_files, "data_limit", lambda: 0)
    monkeypatch.setattr(piecewise, "free_memory", lambda: 0)
