"""Why a document or an envelope is not moving, in a sentence, and the row that it waits for."""

from django.utils.translation import gettext as _

from outbox.core.times import moment
from outbox.documents import lines
from outbox.documents.models import Document, Envelope, Presence
from outbox.documents.models.peers import Setback
from outbox.engine.kinds import Reason
from outbox.models import Remote

State, Line = Document.State, Envelope.Line


def of_document(document: Document) -> Reason:
    if document.state == State.STALLED:
        return _("%(seen)s Sending and publishing have stopped.") % {"seen": document.reason}, None
    if document.due_at is None:
        return (document.reason if document.is_over else ""), None
    if held := _held(document):
        return held
    if document.setback:
        return _backing_off(document, document)
    if document.state == State.PROPOSED:
        return _("Its proposal is due, and waiting its turn."), None
    awaiting = lines.in_line(document, Envelope.Direction.OUT, Line.AWAITING).first()
    if awaiting and awaiting.due_at == document.due_at:
        return _awaiting(awaiting), awaiting
    return _("Due, and waiting its turn."), None


def of_envelope(envelope: Envelope) -> Reason:
    document = envelope.document
    if envelope.state == Envelope.State.UNDECIDED:
        return _("Waiting for the application to admit or reject it."), None
    if envelope.due_at is None:
        unheard = envelope.last_error and envelope.answered_at
        return (_("The peer refused our answer: %s") % envelope.last_error if unheard else envelope.reason), None
    sentence, blocker = _of_owed(envelope, document)
    return (sentence if envelope.is_ours else _("The peer has not heard our answer. %s") % sentence), blocker


def _of_owed(envelope: Envelope, document: Document) -> Reason:
    if envelope.is_ours and document.state == State.STALLED:
        return _("Its document is stalled."), document
    if held := _held(document):
        return held
    if document.state == State.PROPOSED:
        return _("The proposal has not been answered yet."), document
    if envelope.line == Line.TIMED:
        return _backing_off(envelope, document)
    if envelope.line == Line.AWAITING:
        return _awaiting(envelope), None
    if document.setback and (head := lines.in_line(document, envelope.direction, Line.TIMED).first()):
        return _("Behind an earlier envelope. %s.") % document.get_setback_display(), head
    return _("Due, and waiting its turn."), None


def _held(document: Document) -> Reason | None:
    if document.peer.mode != Remote.Mode.ACTIVE:
        paused = document.peer.mode == Remote.Mode.PAUSED
        return (_("Its peer is paused.") if paused else _("Its peer is switched off.")), document.peer
    return (_("Its document is being delivered now."), None) if document.is_in_flight else None


def _backing_off(row: Document | Envelope, document: Document) -> Reason:
    setback = Setback(document.setback or Setback.SEND_FAILED)
    values = {"setback": setback.label, "error": row.last_error.rstrip("."), "time": moment(row.due_at)}
    blocker = None if setback == Setback.SEND_FAILED else document.peer
    return _("%(setback)s: %(error)s. The next try is at %(time)s.") % values, blocker


def _awaiting(envelope: Envelope) -> str:
    values = {"sends": envelope.sends, "limit": envelope.send_limit, "time": moment(envelope.due_at)}
    if envelope.sends < envelope.send_limit:
        return _("Awaiting an answer to send %(sends)d of %(limit)d. It is sent again at %(time)s.") % values
    return _("Awaiting an answer to send %(sends)d of %(limit)d. The document stalls at %(time)s.") % values


def last_seen(document: Document) -> str:
    presence = Presence.objects.filter(peer=document.peer, node=document.node).first() or Presence()
    said, values = [], {"time": moment(presence.looked_at), "error": presence.error.rstrip(".")}
    if presence.setback:
        values["setback"] = presence.get_setback_display()
        said.append(_("%(setback)s, as of %(time)s: %(error)s.") % values)
    elif presence.looked_at:
        said.append(_("Present when looked up at %(time)s.") % values)
    if presence.heard_at:
        said.append(_("Last heard from at %s.") % moment(presence.heard_at))
    return " ".join(said) or _("Not looked up or heard from yet.")
