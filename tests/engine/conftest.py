import pytest
from django.db import connections

from outbox.core import jobs, silence
from outbox.engine import cluster


@pytest.fixture
def register(transactional_db, monkeypatch):
    """Register a job, in a registry that holds no others."""
    monkeypatch.setattr(jobs, "registry", {})

    def register(run=lambda budget: {}, name="probe", **options):
        jobs.register(job := jobs.Job(name=name, run=run, **{"every": 3600} | options))
        cluster.sync_schedules()
        return job

    return register


@pytest.fixture
def watched_connections(monkeypatch):
    # So that the watching ends with the test.
    backend = type(connections["default"])
    monkeypatch.setattr(backend, "init_connection_state", backend.init_connection_state)
    silence.watch_connections()
