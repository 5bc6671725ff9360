"""Everything that an application calls. See docs/api.md."""

from outbox.errors import InvalidArgument, InvalidMessage, InvalidRemote, OutboxError, UnknownRemote, UnusableRemote
from outbox.messages.actions import discard, replay, reschedule, retry, send_test
from outbox.messages.emitting import aemit, emit, emit_many
from outbox.messages.handlers import Delivered, Park, Retry, reply_handler
from outbox.messages.kinds import flush
from outbox.remotes.actions import (
    RemoteCheck,
    check_remote,
    rename_remote,
    retire_secrets,
    rotate_secret,
    save_remote,
    set_mode,
)
from outbox.remotes.deleting import delete_remote
from outbox.remotes.lookup import is_enabled
from outbox.snapshots.kinds import push_snapshot, snapshot_provider
from outbox.transport.reply import Reply

__all__ = [
    "Delivered",
    "InvalidArgument",
    "InvalidMessage",
    "InvalidRemote",
    "OutboxError",
    "Park",
    "RemoteCheck",
    "Reply",
    "Retry",
    "UnknownRemote",
    "UnusableRemote",
    "aemit",
    "check_remote",
    "delete_remote",
    "discard",
    "emit",
    "emit_many",
    "flush",
    "is_enabled",
    "push_snapshot",
    "rename_remote",
    "replay",
    "reply_handler",
    "reschedule",
    "retire_secrets",
    "retry",
    "rotate_secret",
    "save_remote",
    "send_test",
    "set_mode",
    "snapshot_provider",
]
