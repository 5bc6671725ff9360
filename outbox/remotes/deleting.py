"""Deleting a remote.

It is first marked as deleted, which frees its name and removes its secrets. Its history, which may be long, is then
deleted in batches, and last its row. A row that the ledger or another lasting record points at stays, marked.
"""

from typing import Any

from django.db.models import Model, QuerySet

from outbox.core.budget import Budget
from outbox.core.db import write_transaction
from outbox.core.english import gettext_noop, in_english
from outbox.core.schema import setting_name
from outbox.engine.kinds import kind_of
from outbox.errors import InvalidRemote, UnknownRemote
from outbox.models import Attempt, AuditEntry, Message, Remote, Snapshot, StreamLock, Tally
from outbox.monitoring import panels
from outbox.monitoring.panels import with_remote
from outbox.monitoring.retention import Trimmer
from outbox.options import options
from outbox.remotes.lookup import pk_of

# Seconds that the caller spends deleting history. The job `outbox.prune` deletes the rest.
PATIENCE = 3


def delete_remote(remote: str | Remote, *, actor: object, reason: str = "") -> None:
    """Delete a stored or withdrawn remote that is owed nothing and holds no money, with its messages and attempts."""
    mark_deleted(pk_of(remote), actor=actor, reason=reason)
    purge(Trimmer(Budget(PATIENCE), options().retention_days))


def mark_deleted(pk: int, *, actor: object, reason: str) -> None:
    with write_transaction():
        # This lock also waits for transactions that are publishing to it.
        remote = Remote.objects.select_for_update().exclude(source=Remote.Source.DELETED).filter(pk=pk).first()
        if remote is None:
            raise UnknownRemote(gettext_noop("That remote has been deleted already."))
        # Switch it off first, so that problems which only an active remote can have do not prevent the deletion.
        remote.write(mode=Remote.Mode.OFF)
        with in_english():
            problem = obstacle(remote)
        if problem:
            raise InvalidRemote(
                "remote",
                gettext_noop("{subject} {name} cannot be deleted: {error}.", name=repr(remote.name), error=problem),
            )
        AuditEntry.of(remote, "deleted", actor=actor, reason=reason, url=remote.url).save()
        forgotten = dict.fromkeys(("sealed_url", "sealed_secrets", "fingerprint", "username", "last_error"), "")
        # No other remote can have a name with a space.
        name = f"{remote.name[:32]} (deleted {remote.pk})"
        remote.write(name=name, source=Remote.Source.DELETED, breakers={}, down_since=None, probe_at=None, **forgotten)


def obstacle(remote: Remote) -> str:
    """Why a remote cannot be deleted, in English; empty if it can."""
    if remote.is_declared:
        return gettext_noop(
            "it is declared in {setting}; remove it there first", setting=setting_name("OUTBOX", "REMOTES")
        )
    for panel in panels.registry.values():
        if panel.in_use and (use := panel.in_use(remote)):
            return use
        owed = (
            [(gettext_noop("it has owed {work} ({count})"), panel.title, panel.owed, panel.remote)]
            if panel.owed
            else []
        )
        troubles = [(gettext_noop("it has {work} ({count})"), t.title, t.rows, t.remote) for t in panel.troubles]
        for text, title, rows, lookup in [*owed, *troubles]:
            if lookup and (count := with_remote(rows(), lookup).filter(remote_pk=remote.pk).count()):
                return text.format(work=str(title).lower(), count=f"{count:,}")
        # Rows with no remote of their own, such as module decisions, are owed to one that their kind knows.
        if panel.owed and not panel.remote and kind_of(panel.model).of_remote(remote).owed().exists():
            return gettext_noop("it has owed {work}", work=str(panel.title).lower())
    return ""


def purge(trimmer: Trimmer) -> None:
    """Delete the history of deleted remotes, and then each of them that nothing points at."""
    deleted = Remote.objects.filter(source=Remote.Source.DELETED)
    if not deleted.exists():
        return
    history: list[type[Model]] = [Attempt, Tally, StreamLock, Snapshot, Message]
    for model in history:
        rows: QuerySet[Any] = QuerySet(model).filter(remote__in=deleted)
        trimmer.delete("of_deleted_remotes", rows.exclude(finished_at=None) if model is Message else rows)
    trimmer.delete("remotes", deleted)
