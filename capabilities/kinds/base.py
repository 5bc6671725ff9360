"""What projections and drift checks have in common."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, TypeVar

from capabilities import registry
from capabilities.options import options
from outbox.core import sql
from outbox.core.leases import Owed
from outbox.engine.kinds import Kind
from outbox.models import Remote
from outbox.remotes import lookup

Row = TypeVar("Row", bound=Owed)


class RegistryWork(Kind[Row]):
    """Work whose rows have no `remote` field, because all of it goes to the registry.

    Lock order: the registry's remote, then decisions by their primary key, then the drift check.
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
