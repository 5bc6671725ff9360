"""Why a document or an envelope is not moving, in a sentence, and the row that it waits for."""

from django.utils.translation import gettext as _

from outbox.core import clock
from outbox.core.english import translated
from outbox.core.times import moment
from outbox.documents import queue
from outbox.documents.models import Document, Envelope, Presence
from outbox.documents.models.peers import Setback
from outbox.engine.kinds import Reason
from outbox.engine.reasons import of_remote, of_row

State, Queue = Document.State, Envelope.Queue


def of_document(document: Document) -> Reason:
    if document.state == State.STALLED:
        return _("%(reason)s Sending and publishing have stopped.") % {"reason": translated(document.reason)}, None
    repair = getattr(document, "repair", None)
    if repair and repair.due_at and not (document.is_over or of_remote(document.peer)):
        if repair.last_error:
            values = {"error": translated(repair.last_error.rstrip(".")), "time": moment(repair.due_at)}
            return _("Healing failed: %(error)s. The next try is at %(time)s.") % values, None
        return _("Fetching whatever the peer has of it that we lack."), None
    return of_row(document)


def blocked_by(document: Document) -> Reason | None:
    """What a document waits for that the executor does not know of."""
    if document.due_at is None:
        return (translated(document.reason), None) if document.reason else None
    if document.due_at <= clock.now():
        return None
    if document.setback:
        error, time = translated(document.last_error.rstrip(".")), moment(document.due_at)
        values = {"setback": document.get_setback_display(), "error": error, "time": time}
        blocker = None if document.setback == Setback.SEND_FAILED else document.peer
        return _("%(setback)s: %(error)s. The next try is at %(time)s.") % values, blocker
    awaiting = queue.awaiting(document).first()
    return (_awaiting(awaiting), awaiting) if awaiting else None


def of_envelope(envelope: Envelope) -> Reason:
    if envelope.state == Envelope.State.UNDECIDED:
        return _("Waiting for the application or staff to admit or reject it."), None
    if envelope.due_at is None:
        is_refused = envelope.last_error and envelope.answered_at
        return (
            _("The peer refused our answer: %(error)s") % {"error": translated(envelope.last_error)}
            if is_refused
            else envelope.reason
        ), None
    sentence, blocker = _of_owed(envelope, envelope.document)
    return (
        sentence if envelope.is_ours else _("The peer has not heard our answer. %(sentence)s") % {"sentence": sentence}
    ), blocker


def _of_owed(envelope: Envelope, document: Document) -> Reason:
    if envelope.is_ours and document.state == State.STALLED:
        return _("Its document is stalled."), document
    if document.is_in_flight or of_remote(document.peer):
        return of_row(document)
    if document.state == State.PROPOSED:
        return _("The proposal has not been answered yet."), document
    if envelope.line == Queue.AWAITING and not envelope.last_error:
        return _awaiting(envelope), None
    return of_row(document)


def _awaiting(envelope: Envelope) -> str:
    values = {"sends": envelope.sends, "limit": envelope.send_limit, "time": moment(envelope.due_at)}
    if envelope.sends < envelope.send_limit:
        return _("Awaiting an answer to send %(sends)d of %(limit)d. It is sent again at %(time)s.") % values
    return _("Awaiting an answer to send %(sends)d of %(limit)d. The document stalls at %(time)s.") % values


def last_seen(document: Document) -> str:
    presence = Presence.objects.filter(peer=document.peer, node=document.node).first() or Presence()
    sentences, values = [], {"time": moment(presence.looked_at), "error": translated(presence.error.rstrip("."))}
    if presence.setback:
        values["setback"] = presence.get_setback_display()
        sentences.append(_("%(setback)s, as of %(time)s: %(error)s.") % values)
    elif presence.looked_at:
        sentences.append(_("Present when looked up at %(time)s.") % values)
    if presence.heard_at:
        sentences.append(_("Last heard from at %(time)s.") % {"time": moment(presence.heard_at)})
    return " ".join(sentences) or _("Not looked up or heard from yet.")
