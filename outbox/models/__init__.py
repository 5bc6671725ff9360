from outbox.models.alert import Alert
from outbox.models.alert import Attention as Attention
from outbox.models.alert import Overview as Overview
from outbox.models.bulk import BulkAction as BulkAction
from outbox.models.bulk import BulkBatch as BulkBatch
from outbox.models.confirmation import Confirmation as Confirmation
from outbox.models.groups import ReadyGroup as ReadyGroup
from outbox.models.heartbeat import Heartbeat as Heartbeat
from outbox.models.logs import Attempt, AuditEntry
from outbox.models.message import Message
from outbox.models.message import StreamLock as StreamLock
from outbox.models.remote import Remote
from outbox.models.snapshot import Snapshot as Snapshot
from outbox.models.tally import Tally as Tally

__all__ = ["Alert", "Attempt", "AuditEntry", "Message", "Remote"]
