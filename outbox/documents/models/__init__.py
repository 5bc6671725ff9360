from outbox.documents.models.log import Document, Envelope
from outbox.documents.models.peers import Delivery, Presence, Session

__all__ = ["Delivery", "Document", "Envelope", "Presence", "Session"]
