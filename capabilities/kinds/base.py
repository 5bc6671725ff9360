"""What projections and drift checks have in common."""

import threading
from collections.abc import Mapping
from datetime import datetime
from typing import Any, TypeVar

from django.db import transaction

from capabilities import registry
from capabilities.options import options
from capabilities.wire import TaskResult
from outbox.core import sql
from outbox.core.leases import Owed
from outbox.engine.kinds import Kind
from outbox.engine.results import Result
from outbox.models import Remote
from outbox.remotes import lookup

Row = TypeVar("Row", bound=Owed)

ACKNOWLEDGER = "waybill-acknowledge"


def acknowledge_on_commit(result: Result) -> None:
    """Confirm the receipt of a try's replies once they are recorded. A thread does it, so that no turn waits for it."""
    for acknowledge in TaskResult.of(result).acknowledgements:
        transaction.on_commit(threading.Thread(target=acknowledge, name=ACKNOWLEDGER).start, robust=True)


class RegistryWork(Kind[Row]):
    """Work whose rows have no `remote` field, because all of it goes to the registry.

    Lock order: the registry's remote, then the drift check, then decisions. A turn never waits for a decision, because
    an application's transaction may lock several in any order, and the check after them.
    """

    retry, lingers = registry.RETRY, False

    def due_times(self) -> Mapping[int, datetime]:
        if not options().registry:
            return {}
        [(first,)] = sql.run(f"SELECT min(due_at) FROM {self.model._meta.db_table} WHERE due_at IS NOT NULL")
        due_at = sql.moment(first)
        return {remote.pk: due_at} if due_at and (remote := lookup.find_remote(options().registry)) else {}

    def of_remote(self, remote: Remote) -> Any:
        return self.rows.all() if remote.name == options().registry else self.rows.none()

    def remote_of(self, row: Row) -> Remote:
        return Remote.objects.filter(name=options().registry).first() or Remote(name=options().registry)

    def blocked_by(self, row: Row) -> tuple[str, None] | None:
        return (why, None) if row.due_at and (why := registry.why_missing()) else None
