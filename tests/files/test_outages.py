"""Retry-After, throttling, faults of this machine, and drives that are locked or hang."""

import errno
import os
import socket
import threading
from unittest.mock import Mock

import pytest
from django.db import OperationalError, connection

from outbox.core.budget import Budget
from outbox.files import api, cleanup, kinds, steps
from outbox.files.backends import backend_for
from outbox.files.backends.base import Full, LocalFault, Offline, Throttled
from outbox.files.models import PendingOp
from outbox.models import Remote
from outbox.transport.reply import OUTAGE_STATUSES
from tests import clocks
from tests.files import fixtures
from tests.files.calls import every_call
from tests.files.gateway import answer
from tests.files.support import committing, read, run_once, synced, the_op
from tests.support.helpers import in_background
from tests.support.processes import PATIENCE, free_port

clock = clocks.clock

gateway = fixtures.gateway


def on(*names):
    return pytest.mark.parametrize(
        "store", [pytest.param(name, marks=[fixtures.ONCE, pytest.mark.slow]) for name in names], indirect=True
    )


@pytest.fixture
def behind_gateway(cloud, gateway, declare):
    declare("cloud", URL=gateway.endpoint.url)


def health():
    remote = Remote.objects.get(name="cloud")
    return "down" if remote.is_down else "held" if remote.is_waiting else remote.last_error or "well"


@on("wsgidav", "s3")
def test_every_outage_status_is_an_outage(store, gateway):
    for status in OUTAGE_STATUSES:
        gateway.intercept = lambda head, status=status: answer(status)
        with pytest.raises(Offline):
            gateway.backend.read("a", print)


@on("wsgidav", "s3")
@pytest.mark.parametrize("status", [403, 429, 503])
def test_every_call_stops_at_a_retry_after(store, gateway, status):
    gateway.intercept = lambda head: answer(status, Retry_After=90)
    for call in every_call(gateway.backend):
        gateway.heads.clear()
        with pytest.raises(Throttled) as caught:
            call()
        assert (caught.value.retry_after, len(gateway.heads)) == (90, 1)


@on("wsgidav", "s3")
def test_a_retry_after_to_a_read_stops_reads_uploads_and_cleanup(
    store, gateway, cloud, behind_gateway, clock, settings
):
    settings.OUTBOX = settings.OUTBOX | {"FILE_CACHE_BYTES": 0}
    synced(cloud, a=b"a")
    gateway.intercept = lambda head: answer(429, Retry_After=600)
    with committing():
        assert cloud.listdir() == ["a"]
    gateway.intercept, sent = lambda head: None, len(gateway.heads)
    cloud.write("b", b"b")
    api.retry(PendingOp.objects.owed(), actor="ann")
    assert (cloud.listdir(), run_once(), cleanup.tidy(Budget(30))) == (["a", "b"], {}, {})
    with pytest.raises(api.Unavailable, match="HTTP 429"):
        cloud.open("a")
    assert (len(gateway.heads), health()) == (sent, "held")
    clock.shift(600)
    assert (run_once(), read(cloud, "a")) == ({"synced": 1}, b"a")


@on("s3")
@pytest.mark.parametrize(
    ("status", "code"), [(503, "SlowDown"), (503, "SlowDownWrite"), (400, "KMS.ThrottlingException"), (429, "")]
)
def test_throttled_writes_count_against_no_file(store, gateway, cloud, behind_gateway, declare, clock, status, code):
    declare("cloud", CONCURRENCY=1)
    refusal = answer(status, f"<Error><Code>{code}</Code></Error>".encode())
    gateway.intercept = lambda head: refusal if head.startswith("PUT") else None
    for name in "abc":
        cloud.write(name, b"1")
    for _ in range(3):
        assert (run_once(), health()) == ({"deferred": 1}, "held")
        clock.shift(5)
    assert set(PendingOp.objects.values_list("attempts", flat=True)) == {0}
    gateway.intercept = lambda head: None
    clock.shift(5)
    assert (run_once(), health()) == ({"synced": 3}, "well")


def test_a_full_drive_can_be_read_and_retried(cloud, remote, tap):
    synced(cloud, a=b"a")
    cloud.write("large", b"1")
    tap.refuse("put", Full("HTTP 507"))
    run_once()
    remote.write("theirs", b"2")
    assert (health(), cloud.listdir(), read(cloud, "a")) == ("held", ["a", "large", "theirs"], b"a")
    tap.stop_refusing()
    api.retry(PendingOp.objects.owed(), actor="ann")
    assert run_once() == {"synced": 1}


def exhausted(*args, **kwargs):
    raise OSError(errno.EMFILE, "Too many open files")


@pytest.mark.parametrize("store", ["folder"], indirect=True)
def test_a_folder_reports_a_lack_of_descriptors_as_our_own(store, monkeypatch):
    calls = every_call(backend_for(store.endpoint))
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", exhausted)
        for call in calls:
            with pytest.raises(LocalFault):
                call()


@on("wsgidav", "s3")
def test_a_server_reports_a_lack_of_descriptors_as_our_own(store, gateway, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(socket.socket, "connect", exhausted)
        for call in every_call(gateway.backend):
            with pytest.raises(LocalFault) as caught:
                call()
            assert not caught.value.in_doubt


def test_a_blob_that_cannot_be_opened_is_never_blamed_on_the_remote(cloud, staging, monkeypatch, clock):
    cloud.write("a", b"1")
    with monkeypatch.context() as patch:
        patch.setattr(type(staging), "open", exhausted)
        assert (run_once(), the_op().attempts, health()) == ({"deferred": 1}, 0, "well")
    next(staging.iterdir()).unlink()
    clock.shift(1)
    assert (run_once(), the_op().attempts, health()) == ({"failed": 1}, 1, "well")


def test_the_end_of_an_outage_does_not_send_a_file_that_has_just_been_saved(cloud, remote, clock):
    synced(cloud, a=b"old")
    remote.stop()
    cloud.write("a", b"first")
    clock.shift(3)
    assert (run_once(), health()) == ({"deferred": 1}, "down")
    remote.start()
    clock.shift(60)
    cloud.write("a", b"half of a save")
    assert (run_once(), health(), remote.tree()) == ({}, "well", {"a": b"old"})


def count(rows):
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT count(*) FROM {rows}")
        return cursor.fetchone()[0]


@pytest.mark.only_on("postgres")
def test_many_hanging_operations_share_a_few_connections(transactional_db, cloud, tap, declare, monkeypatch):
    declare("cloud", CONCURRENCY=40)
    for number in range(40):
        cloud.write(f"{number}", b"1")
    # Each operation queries in a hook, and renews its lease before its change.
    api.access_hook(lambda operation, node: PendingOp.objects.exists())
    keep_lease = steps.Step.keep_lease
    monkeypatch.setattr(steps.Step, "keep_lease", lambda step, margin: keep_lease(step, margin=3600))
    sessions = "pg_stat_activity WHERE datname = current_database() AND backend_type = 'client backend'"
    before, hanging, over = count(sessions), threading.Barrier(41), threading.Event()

    def hang(when, method, paths):
        if (when, method) == ("after", "put"):
            hanging.wait(PATIENCE)
            over.wait(PATIENCE)

    tap.watch = hang
    with in_background(lambda: kinds.drain(Budget(PATIENCE))) as running:
        hanging.wait(PATIENCE)
        opened = count(sessions) - before
        over.set()
    # Of a worker's 8, one renews the lease of the job's run, and there is no such run here.
    assert (running.result(), opened <= 7) == ({"synced": 40}, True)


def test_a_read_names_the_outage_even_if_that_cannot_be_recorded(transactional_db, declare, monkeypatch):
    declare("cloud", URL=f"http://127.0.0.1:{free_port()}")
    monkeypatch.setattr("outbox.files.availability.report", Mock(side_effect=OperationalError))
    with pytest.raises(api.Unavailable):
        api.drive("cloud").open("a.txt")
