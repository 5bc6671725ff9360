"""Everything that an application calls. See docs/documents.md."""

from outbox.documents.actions import admit, close, reject, resume, retry
from outbox.documents.errors import AlreadyAnswered, DocumentClosed, DocumentError, DocumentStalled, InvalidDocument
from outbox.documents.hooks import gate, proposal_hook
from outbox.documents.protocol import Admit, Later, Reject
from outbox.documents.publishing import decide, propose, publish, updates
from outbox.documents.sessions import hint_session, open_session, seal_session

__all__ = [
    "Admit",
    "AlreadyAnswered",
    "DocumentClosed",
    "DocumentError",
    "DocumentStalled",
    "InvalidDocument",
    "Later",
    "Reject",
    "admit",
    "close",
    "decide",
    "gate",
    "hint_session",
    "open_session",
    "proposal_hook",
    "propose",
    "publish",
    "reject",
    "resume",
    "retry",
    "seal_session",
    "updates",
]
