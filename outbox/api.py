"""Everything that an application calls. See docs/api.md."""

from outbox.errors import InvalidMessage, InvalidRemote, OutboxError, UnknownRemote
from outbox.messages.drain import flush
from outbox.messages.emitting import emit, emit_many
from outbox.messages.steering import discard, retry
from outbox.remotes import is_enabled, save_remote, set_mode
from outbox.snapshots import push_snapshot, snapshot_provider

__all__ = [
    "InvalidMessage",
    "InvalidRemote",
    "OutboxError",
    "UnknownRemote",
    "discard",
    "emit",
    "emit_many",
    "flush",
    "is_enabled",
    "push_snapshot",
    "retry",
    "save_remote",
    "set_mode",
    "snapshot_provider",
]
