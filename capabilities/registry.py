"""The remote that decisions are copied to, and whether anything may be sent to it."""

from datetime import datetime

from django.utils.translation import gettext as _

from capabilities.options import options
from capabilities.wire import Answer
from outbox import options as outbox_options
from outbox import remotes
from outbox.engine import sql
from outbox.engine.backoff import Backoff
from outbox.engine.outcomes import Retry
from outbox.engine.rows import Leased
from outbox.models import Remote

PROJECT = "capabilities.project"
DRIFT = "capabilities.drift"

HOUR = 3600
# 5 s times 2 to the power of the attempts made.
_BACKOFF = Backoff(base=10, cap=HOUR, jitter=0.2)
_AT_THE_CAP = Backoff(base=HOUR, cap=HOUR, jitter=0.2)


def active_remote() -> Remote | None:
    remote = remotes.find_remote(options().registry)
    return remote if remote and remote.mode == Remote.Mode.ACTIVE else None


def hold() -> str:
    """Why nothing is being sent, in a sentence; empty if nothing stands in the way. It writes nothing."""
    name = options().registry
    if not name:
        return _("No registry is set in CAPABILITIES['REGISTRY'].")
    remote = Remote.objects.filter(name=name).first()
    if name not in outbox_options.options().remotes and (remote is None or remote.is_withdrawn):
        return _("There is no remote named %(name)r, which CAPABILITIES['REGISTRY'] names.") % {"name": name}
    if remote and remote.mode != Remote.Mode.ACTIVE:
        paused = remote.mode == Remote.Mode.PAUSED
        return _("The registry's remote is paused.") if paused else _("The registry's remote is off.")
    return ""


def next_due(model: type[Leased]) -> datetime | None:
    """When a row is next due, unless there is a hold. The broker asks all the time, so it is one plain query."""
    name = options().registry
    if not name:
        return None
    row = f"SELECT 1 FROM {Remote._meta.db_table} WHERE name = %s"
    # A declared remote has no row until its first use.
    if name in outbox_options.options().remotes:
        unheld = f"NOT EXISTS ({row} AND mode <> 'active')"
    else:
        unheld = f"EXISTS ({row} AND mode = 'active' AND source <> 'settings')"
    found = sql.run(f"SELECT min(due_at) FROM {model._meta.db_table} WHERE due_at IS NOT NULL AND {unheld}", [name])
    return sql.moment(found[0][0])


def retry(answer: Answer, attempts: int) -> Retry:
    """Nothing is given up: even a refusal is tried again at the cap, in case the registry relents."""
    backoff = _AT_THE_CAP if answer.permanent else _BACKOFF
    return Retry(error=answer.error, delay=max(backoff.delay(attempts), answer.retry_after))
