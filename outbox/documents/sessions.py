"""Sessions that an application opens, and which one a delivery travels in."""

from outbox.core import clock
from outbox.core.db import write_transaction
from outbox.core.leases import write
from outbox.documents import states
from outbox.documents.errors import InvalidDocument
from outbox.documents.models import Document, Session
from outbox.models import Remote
from outbox.remotes import lookup


def open_session(peer: str | Remote) -> Session:
    """Deliveries to the peer reuse it, and leave it open, until `seal_session`. This uses no network."""
    return Session.objects.create(peer=lookup.with_url(lookup.get_remote(peer)), opener=Session.Opener.APP)


def seal_session(session: Session) -> bool:
    """Stop deliveries from using it. Returns whether it was open."""
    _check_opened_by_app(session)
    return bool(Session.objects.filter(pk=session.pk, sealed_at=None).update(sealed_at=clock.now()))


def hint_session(document: Document, session: Session | None) -> None:
    """Have this document, and no other, prefer a session while it is open. None removes the hint."""
    with write_transaction():
        row = states.lock(document)
        if session is not None:
            _check_opened_by_app(session)
            if session not in _open_with(row.peer_id):
                raise InvalidDocument(f"The session {session} is not an open one with {row.peer}.")
        write(row, hinted_session_id=session and session.pk)


def find_open(document: Document) -> Session | None:
    """The hinted session, or else the oldest. Only the application's are reused, since a visit seals its own."""
    found = _open_with(document.peer_id)
    return next((each for each in found if each.pk == document.hinted_session_id), found[0] if found else None)


def _open_with(peer_id: int) -> list[Session]:
    return list(Session.objects.filter(peer_id=peer_id, opener=Session.Opener.APP, sealed_at=None).order_by("pk"))


def _check_opened_by_app(session: Session) -> None:
    if not isinstance(session, Session) or session.opener != Session.Opener.APP:
        raise InvalidDocument("Expected a session from open_session().")
