"""The remote that decisions are copied to, and whether anything may be sent to it."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, TypeVar

from django.utils.translation import gettext as _

from capabilities.options import options
from outbox import options as outbox_options
from outbox.core import sql
from outbox.core.backoff import RetryPolicy
from outbox.core.leases import Owed
from outbox.engine import reasons
from outbox.engine.kinds import Kind
from outbox.models import Remote
from outbox.remotes import lookup

Row = TypeVar("Row", bound=Owed)

PROJECT = "capabilities.project"
DRIFT = "capabilities.drift"

HOUR = 3600
# Nothing is given up: even a refusal is tried again at the cap, in case the registry relents.
RETRY = RetryPolicy(base=10, cap=HOUR, jitter=0.2)


def missing() -> str:
    """Why there is no remote to send to, in a sentence; empty if there is one."""
    name = options().registry
    if not name:
        return _("No registry is set in CAPABILITIES['REGISTRY'].")
    if name not in outbox_options.options().remotes and not lookup.find_remote(name):
        return _("There is no remote named %(name)r, which CAPABILITIES['REGISTRY'] names.") % {"name": name}
    return ""


def hold() -> str:
    """Why nothing is being sent, in a sentence; empty if nothing stands in the way. It writes nothing."""
    remote = Remote.objects.filter(name=options().registry).first()
    return missing() or (reasons.of_remote(remote) if remote else "")


class RegistryWork(Kind[Row]):
    """Rows that have no remote of their own, since all go to the registry.

    Lock order: the registry's remote, then decisions by their primary key, then the drift check.
    """

    retry, lingers = RETRY, False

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
        return (why, None) if row.due_at and (why := missing()) else None
