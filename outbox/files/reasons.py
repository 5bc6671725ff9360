"""Why an operation is not moving, in a sentence, and the row that it waits for."""

from django.utils import timezone
from django.utils.translation import gettext as _

from outbox.core.times import moment
from outbox.engine.kinds import Reason
from outbox.engine.reasons import of_remote
from outbox.files.models import PendingOp


def of_operation(op: PendingOp) -> Reason:
    remote, error = op.remote, op.last_error.rstrip(".")
    if op.finished_at:
        return (_("A later change made it needless.") if op.state == PendingOp.State.DROPPED else ""), None
    if op.is_in_flight:
        return _("Being carried out now."), None
    if op.due_at is None:
        return str(op.get_waits_for_display()), op.blocked_by
    if stopped := of_remote(remote):
        return stopped, remote
    if remote.is_down or remote.is_held:
        text = _("Its remote is down: %(error)s.") if remote.is_down else _("Its remote is full: %(error)s.")
        return text % {"error": remote.last_error.rstrip(".")}, remote
    if op.due_at > timezone.now():
        text = _("Waiting until %(time)s after: %(error)s.") if error else _("Settling, in case of more writes.")
        return text % {"time": moment(op.due_at), "error": error}, None
    return _("Due, and waiting its turn."), None
