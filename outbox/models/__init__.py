from outbox.engine.heartbeats import Heartbeat
from outbox.models.alert import Alert, Attention, Overview
from outbox.models.groups import ReadyGroup
from outbox.models.logs import Attempt, AuditEntry
from outbox.models.message import Message, StreamLock
from outbox.models.remote import Remote
from outbox.models.snapshot import Snapshot
from outbox.models.tally import Tally

__all__ = [
    "Alert",
    "Attempt",
    "Attention",
    "AuditEntry",
    "Heartbeat",
    "Message",
    "Overview",
    "ReadyGroup",
    "Remote",
    "Snapshot",
    "StreamLock",
    "Tally",
]
