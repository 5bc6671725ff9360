"""Why a row of any kind is not moving, in a sentence, and the row that it waits for."""

from typing import Any

from django.utils.translation import gettext as _

from outbox.core import clock
from outbox.core.english import translated
from outbox.core.times import moment
from outbox.engine.kinds import Reason, registry
from outbox.models import Remote
from outbox.remotes.health import breakers_of


def of_remote(remote: Remote) -> str:
    """Why none of a remote's work is moving, if a person has stopped it."""
    if remote.mode != Remote.Mode.ACTIVE:
        return _("Its remote is paused.") if remote.mode == Remote.Mode.PAUSED else _("Its remote is off.")
    return _("Its remote is no longer in the settings.") if remote.is_withdrawn else ""


def of_row(row: Any) -> Reason:
    """The sentence is empty for a row that is not waiting for anything."""
    kind = next(kind for kind in registry.values() if kind.owns(row))
    if row.is_in_flight:
        return _("In progress now."), None
    blocked = kind.blocked_by(row)
    if row.due_at is None:
        return blocked or ("", None)
    remote = kind.remote_of(row)
    if stopped := of_remote(remote):
        return stopped, remote
    if blocked:
        return blocked
    if remote.is_waiting:
        said = {"time": moment(remote.held_until), "error": translated(remote.last_error.rstrip("."))}
        return _("Its remote is sent nothing until %(time)s, after: %(error)s.") % said, remote
    if (breaker := breakers_of(remote.breakers).get(kind.name)) and breaker.is_open:
        return _("Its remote is down: %(error)s.") % {"error": translated(breaker.error.rstrip("."))}, remote
    if row.due_at > clock.now():
        error = translated(row.last_error.rstrip("."))
        text = _("Backing off until %(time)s after: %(error)s.") if error else _("Not before %(time)s.")
        return text % {"time": moment(row.due_at), "error": error}, None
    return _("Due, and waiting its turn."), None
