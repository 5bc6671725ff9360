from outbox.documents.models.log import Document, Envelope
from outbox.documents.models.peers import Delivery, Session
from outbox.documents.models.peers import Presence as Presence
from outbox.documents.models.repairs import Repair as Repair

__all__ = ["Delivery", "Document", "Envelope", "Session"]
