"""What applications and staff do to the work of any kind."""

from typing import Any

from django.db.models import Model, Q, QuerySet

from outbox.core import bulk, clock
from outbox.core.db import write_transaction
from outbox.engine.cluster import wake
from outbox.engine.kinds import Row, kind_of
from outbox.models import Remote
from outbox.models.logs import audit, audit_together
from outbox.remotes import lookup
from outbox.remotes.health import Health
from outbox.remotes.lookup import DRAIN


def enqueue(model: type[Row], remote: str | Remote, **fields: Any) -> Row:
    """Write a row that is due now, in the caller's transaction, and have the commit wake its job."""
    row = model._default_manager.create(remote=lookup.get_remote(remote), due_at=clock.now(), **fields)
    wake(kind_of(model).job_name)
    return row


@audit_together()
def retry(rows: Model | QuerySet[Any], *, actor: object, reason: str = "") -> int:
    """End the backoffs of rows that have failed. One that was given up gets its attempts again. Returns how many."""
    kind, count = kind_of(type(rows) if isinstance(rows, Model) else rows.model), 0
    failed = kind.rows.owed().not_in_flight().filter(~Q(last_error=""))
    for remote_pk, pks in bulk.by_remote(failed.filter(pk__in=bulk.keys_of(rows))):
        with write_transaction():
            remote, now = kind.lock(remote_pk), clock.now()
            taken = failed.filter(pk__in=pks).take()
            audit(((row, {}) for row in taken), "retried", actor=actor, reason=reason)
            kind.rows.write((row, {"due_at": now, **({} if row.due_at else {"attempts": 0})}) for row in taken)
            hurry(remote)
            wake(kind.job_name)
            count += len(taken)
    return count


def hurry(remote: Remote) -> None:
    """A person has asked for a locked remote's work to go, so have its open breakers probe now."""
    if remote.is_down:
        health = Health(remote, "")
        health.probe_now()
        health.save()
    wake(DRAIN)


def probe_now(remote: Remote) -> None:
    with write_transaction():
        hurry(lookup.lock(remote.pk))
