"""Staging in the database, and changing where files are staged."""

import hashlib
import os
import tracemalloc

import pytest
from django.core import checks
from django.core.management import call_command
from django.db import connection, transaction

from outbox.files import api, staging, sweeping, testing
from outbox.files.chunks import SIZE
from outbox.files.models import Node, PendingOp, StagedChunk, StagingFolder
from tests.files.support import owed, read, the_op
from tests.support.helpers import in_background
from tests.support.processes import PATIENCE

CONTENTS = {"empty": b"", "one chunk": b"\0\xff" * (SIZE // 2), "more": bytes(range(251)) * 6000}


@pytest.fixture
def use(settings, cloud):
    """Change some settings. The cache is off, so that every read needs the staged bytes."""

    def use(**values):
        settings.OUTBOX = settings.OUTBOX | {"FILE_CACHE_BYTES": 0} | values

    return use


@pytest.fixture
def rows(use):
    use(STAGING_DIR=None)
    return StagedChunk.objects.all()


def test_files_are_read_and_uploaded_from_the_database_on_shared_connections(transactional_db, cloud, remote, rows):
    cloud.write("more", b"replaced")
    for name, content in CONTENTS.items():
        cloud.write(name, content)
    assert ({name: read(cloud, name) for name in CONTENTS}, rows.count()) == (CONTENTS, 14)
    with cloud.open("more") as opened_before:
        testing.drain()
        assert (remote.tree(), rows.count(), opened_before.read()) == (CONTENTS, 0, CONTENTS["more"])


def test_a_rollback_or_a_refusal_leaves_no_rows(transactional_db, cloud, rows):
    cloud.write("a/b", b"kept")
    with transaction.atomic():
        cloud.write("a/b", b"rolled back")
        transaction.set_rollback(True)
    with pytest.raises(api.IsAFolder):
        cloud.write("a", b"refused")
    assert (rows.count(), read(cloud, "a/b")) == (1, b"kept")


def test_the_sweep_deletes_the_rows_that_a_crash_has_left(cloud, rows):
    # In a test's transaction, nothing runs after a commit.
    cloud.write("a", b"old")
    cloud.write("a", b"new")
    assert (sweeping.sweep(), rows.count(), read(cloud, "a")) == (1, 1, b"new")


def test_a_file_over_the_limit_is_refused_without_reading_it_all(cloud, rows, use):
    use(MAX_FILE_BYTES=10)
    cloud.write("fits", bytes(10))
    with pytest.raises(api.StagingError, match=r"at most 10 bytes. Raise OUTBOX\['MAX_FILE_BYTES'\]"):
        cloud.write("endless", iter(lambda: b"x", None))
    assert (owed(), rows.count()) == ([("create", "fits")], 1)


def test_memory_stays_flat_even_with_debug_on(cloud, rows, settings):
    settings.DEBUG, piece = True, bytes(range(256)) * 4096
    cloud.write("warm", b"")
    tracemalloc.start()
    try:
        cloud.write("large", (piece for _ in range(24)))
        with cloud.open("large") as file:
            digest = hashlib.file_digest(file, "sha256")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 6 * len(piece)
    assert digest.digest() == hashlib.sha256(piece * 24).digest()


@pytest.mark.parametrize("damage", [lambda rows: rows.delete(), lambda rows: rows.update(data=bytes(SIZE))])
def test_damaged_rows_are_never_uploaded(cloud, remote, rows, damage):
    cloud.write("a", CONTENTS["more"])
    damage(rows.filter(number=1))
    testing.drain()
    assert (remote.tree(), "missing or damaged" in the_op().last_error) == ({}, True)


def test_staged_files_survive_dumpdata_and_loaddata(transactional_db, cloud, remote, rows, tmp_path):
    for name, content in CONTENTS.items():
        cloud.write(name, content)
    call_command("dumpdata", "outbox_files", output=tmp_path / "dump.json", verbosity=0)
    with transaction.atomic(), connection.cursor() as cursor:
        for model in (StagedChunk, PendingOp, Node):
            cursor.execute(f"DELETE FROM {model._meta.db_table}")
    call_command("loaddata", tmp_path / "dump.json", verbosity=0)
    cloud.write("later", b"later")
    testing.drain()
    assert (remote.tree(), rows.count()) == (CONTENTS | {"later": b"later"}, 0)


@pytest.mark.only_on("postgres")
def test_staging_the_same_bytes_and_sweeping_wait_for_no_open_transaction(transactional_db, cloud, rows):
    def others():
        with staging.staged(1, b"same"):
            pass
        return sweeping.sweep()

    with staging.staged(1, b"same"), in_background(others) as swept:
        assert (swept.result(PATIENCE), rows.count()) == (1, 1)


@pytest.mark.only_on("postgres")
def test_the_folder_is_swept_while_other_writes_are_open(transactional_db, cloud, clock):
    with transaction.atomic():
        cloud.write("a", b"rolled back")
        transaction.set_rollback(True)
    (left,) = staging.folder().iterdir()
    os.utime(left, (0, 0))
    with transaction.atomic():
        cloud.write("b", b"open")
        clock.shift(3700)
        with in_background(sweeping.sweep) as swept:
            assert swept.result(PATIENCE) == 1
    assert (left.exists(), read(cloud, "b")) == (False, b"open")


def test_what_is_staged_is_uploaded_whatever_the_setting_says_later(transactional_db, cloud, remote, use, tmp_path):
    places = {"first": tmp_path / "first", "database": "database", "second": tmp_path / "second"}
    for last in (None, tmp_path / "third"):
        for name, place in places.items():
            use(STAGING_DIR=place)
            cloud.write(name, f"{name} {last}")
        use(STAGING_DIR=last)
        assert read(cloud, "first") == f"first {last}".encode()
        testing.drain()
        assert remote.tree() == {name: f"{name} {last}".encode() for name in places}
        assert (*places["first"].iterdir(), *places["second"].iterdir(), *StagedChunk.objects.all()) == ()


def test_a_copy_of_the_database_deletes_nothing_from_the_originals_folder(transactional_db, cloud, use, settings):
    cloud.write("a", b"the only copy")
    original = settings.OUTBOX["STAGING_DIR"]
    use(STAGING_DIR=None)
    settings.SECRET_KEY = "a copy"
    cloud.trash("a")
    assert (sweeping.sweep(), len(list(original.iterdir()))) == (0, 1)


def test_migrate_records_the_folder_of_an_earlier_version_or_stops(transactional_db, cloud, remote, use, settings):
    cloud.write("a", b"old")
    StagingFolder.objects.all().delete()
    original = settings.OUTBOX["STAGING_DIR"]
    use(STAGING_DIR=None)
    (problem,) = checks.run_checks(tags=["database"], databases=["default"])
    assert (problem.id, problem.is_serious()) == ("outbox_files.E002", True)
    testing.drain()
    assert "Set OUTBOX['STAGING_DIR'] to that folder" in the_op().last_error

    use(STAGING_DIR=original)
    call_command("migrate", verbosity=0)
    use(STAGING_DIR=None)
    assert checks.run_checks(tags=["database"], databases=["default"]) == []
    testing.drain()
    assert remote.tree() == {"a": b"old"}
