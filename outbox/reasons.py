"""Why a message is not moving, in a sentence, and the row that it waits for."""

from django.db.models import Model
from django.utils import timezone
from django.utils.translation import gettext as _

from outbox.models import Message, Remote
from outbox.times import moment

Reason = tuple[str, Model | None]


def of_remote(remote: Remote) -> str:
    """Why none of a remote's work is moving, if a person has stopped it."""
    if remote.mode != Remote.Mode.ACTIVE:
        return _("Its remote is paused.") if remote.mode == Remote.Mode.PAUSED else _("Its remote is off.")
    return _("Its remote is no longer in the settings.") if remote.is_withdrawn else ""


def of_message(message: Message) -> Reason:
    remote, error = message.remote, message.last_error.rstrip(".")
    if message.finished_at:
        return "", None
    if message.due_at is None:
        return _("Parked after: %(error)s. It waits for a person.") % {"error": error}, None
    if message.is_in_flight:
        return _("Being sent now."), None
    if stopped := of_remote(remote):
        return stopped, remote
    if message.line == Message.Line.BEHIND:
        return _("Behind an earlier message of its stream."), getattr(message, "stream_head", None)
    if message.due_at > timezone.now():
        text = _("Backing off until %(time)s after: %(error)s.") if error else _("Not before %(time)s.")
        return text % {"time": moment(message.due_at), "error": error}, None
    if remote.is_held:
        return _("Its remote asked for nothing more until %(time)s.") % {"time": moment(remote.held_until)}, remote
    if remote.is_down:
        return _("Its remote is down: %(error)s.") % {"error": remote.last_error.rstrip(".")}, remote
    if remote.config.rate_limit:
        return _("Due, and waiting its turn under the rate limit."), remote
    return _("Due, and waiting its turn."), None
