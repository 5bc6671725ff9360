from outbox.engine.heartbeats import Heartbeat
from outbox.models.logs import Attempt, AuditEntry
from outbox.models.message import Message, StreamLock
from outbox.models.remote import Remote
from outbox.models.snapshot import Snapshot

__all__ = ["Attempt", "AuditEntry", "Heartbeat", "Message", "Remote", "Snapshot", "StreamLock"]
