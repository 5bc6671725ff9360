"""Deleting staged blobs.

An operation's row refers to its blob. A blob is deleted only after the commit that removes the last such reference.
"""

import contextlib
import os
import re
import time
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from django.db import transaction

from outbox.core import bulk, db, log, sql
from outbox.core.english import gettext_noop
from outbox.files import chunks, locks, staging
from outbox.files.errors import StagingError
from outbox.files.models import PendingOp
from outbox.files.options import staging_dir
from outbox.files.staging import Blob

# Seconds since its last byte before an unreferenced blob is deleted. Until then a call may still be writing it.
ABANDONED_AFTER = 3600


def confirm(blobs: Iterable[Blob]) -> None:
    """Check that the blobs still exist, and keep the sweep from them until the transaction ends."""
    if not (paths := [staging.folder() / blob.name for blob in blobs if not blob.is_in_database]):
        return
    with contextlib.suppress(FileNotFoundError):
        for minute in {int(path.stat().st_mtime // 60) for path in paths}:
            _lock_minute("pg_advisory_xact_lock_shared", minute)
    if not all(map(Path.exists, paths)):
        raise StagingError(
            gettext_noop("The write was idle for so long that its staged bytes were deleted. Write it again.")
        )
    staging.remember_folder()


def _lock_minute(function: str, minute: int) -> bool:
    """Lock the blobs that were written in one minute, so that a sweep of old blobs and new writes never meet."""
    statement = f"SELECT {function}(hashtext('outbox.files.staging'), %s::int)"
    return not locks.are_needed() or sql.run(statement, [minute])[0][0] is not False


def release(names: Collection[str]) -> None:
    """After the commit, delete those of these blobs that no owed operation refers to."""
    if names:
        transaction.on_commit(lambda: _delete_unclaimed(list(names)), robust=True)


def _delete_unclaimed(names: Sequence[str]) -> int:
    deleted = 0
    for some in bulk.chunks(names):
        owed = f'FROM {PendingOp._meta.db_table} WHERE finished_at IS NULL AND "blob" IN {sql.marks(len(some))}'
        unclaimed = set(some) - {name for (name,) in sql.run(f'SELECT "blob" {owed}', some)}
        in_database = {name for name in unclaimed if name.startswith(chunks.PREFIX)}
        chunks.delete(sorted(in_database))
        for name in unclaimed - in_database:
            with contextlib.suppress(StagingError):
                path = staging.find(name)
                # A copy of the database remembers the original's folder, and must not delete from it.
                if path.parent == staging_dir() or name.startswith(staging.owner()):
                    path.unlink(missing_ok=True)
        deleted += len(unclaimed)
    return deleted


def sweep() -> int:
    """Delete the blobs that a rollback or a crash has left, and count them."""
    # A blob in the database is committed with its operation, so it needs neither an age nor a lock.
    swept = _delete_unclaimed(chunks.names())
    swept += sum(
        _sweep_folder(path) for path in [staging_dir(), *staging.former_folders()] if path and os.access(path, os.R_OK)
    )
    if swept:
        log.info("files.swept", count=swept)
    return swept


def _sweep_folder(path: Path) -> int:
    old: dict[int, list[str]] = {}
    ours = re.compile(staging.owner() + r"-\d+-[0-9a-f]{32}")
    with os.scandir(path) as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):
                if ours.fullmatch(entry.name) and entry.stat().st_mtime < time.time() - ABANDONED_AFTER:
                    old.setdefault(int(entry.stat().st_mtime // 60), []).append(entry.name)
    swept = 0
    for minute, names in old.items():
        with contextlib.suppress(*db.UNAVAILABLE):
            for some in bulk.batches(names):
                with db.write_transaction():
                    # A transaction that may yet refer to a blob has this lock. If so, the next sweep tries again.
                    if _lock_minute("pg_try_advisory_xact_lock", minute):
                        swept += _delete_unclaimed(some)
    return swept
