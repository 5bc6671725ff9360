"""`outbox retry`, `reschedule`, `discard` and `replay`, which choose their messages alike."""

from datetime import datetime
from functools import partial
from typing import Any

from django.core.management.base import CommandError

from outbox import api
from outbox.core import clock
from outbox.core.english import in_english
from outbox.core.times import moment
from outbox.management import arguments
from outbox.management.subcommands import Group, Subcommands, actor, misuse
from outbox.models import Message
from outbox.models.message import MessageQuerySet
from outbox.remotes import lookup


def add_to(group: Group) -> None:
    for run in (retry, reschedule, discard, replay):
        parser = group.add(run.__name__, run)
        parser.add_argument("keys", nargs="*", metavar="KEY", help="the keys of the messages")
        if run is replay:
            arguments.add_time(parser, "--since", help="all of one remote's that were emitted from then on")
            arguments.add_time(parser, "--until", help="and before then")
        else:
            parser.add_argument("--parked", action="store_true", help="every parked message")
        if run is reschedule:
            arguments.add_time(parser, "--not-before", help="the new earliest time to send them", required=True)
        arguments.add_remote(parser, "--remote", help="only those of this remote")
        arguments.add_dry_run(parser)
        arguments.add_reason(parser, required=run is discard)


def retry(command: Subcommands, **options: Any) -> None:
    """End the backoffs of owed messages. A parked one gets all of its attempts again."""
    rows = _owed(Message.objects.owed(), "owed message", **options)
    if scheduled := rows.filter(owed_from__gt=clock.now()).first():
        with in_english():
            problem = f"{scheduled.key!r} is not to be sent before {moment(scheduled.owed_from)}"
        raise CommandError(f"{problem}, and a retry ends only backoffs. Nothing was changed.")
    _change_and_report(command, api.retry, rows, "due now", **options)


def reschedule(command: Subcommands, *, not_before: datetime, **options: Any) -> None:
    """Give owed messages another earliest time. A parked one gets all of its attempts again."""
    rows = _owed(Message.objects.reschedulable(), "message that can be rescheduled", **options)
    _change_and_report(command, partial(api.reschedule, not_before=not_before), rows, "rescheduled", **options)


def discard(command: Subcommands, **options: Any) -> None:
    """Give owed messages up for good."""
    rows = _owed(Message.objects.discardable(), "message that can be discarded", **options)
    _change_and_report(command, api.discard, rows, "discarded", **options)


def replay(command: Subcommands, *, since: datetime | None, until: datetime | None, **options: Any) -> None:
    """Send delivered messages again, with the same ids. An expired one is sent only if its key is given."""
    if not (options["keys"] or (since and options["remote"])):
        raise misuse("Give the keys of messages, or --since and --remote.")
    if since and until and until <= since:
        raise misuse("--until must be later than --since.")
    limits = {"created_at__gte": since, "created_at__lt": until}
    rows = Message.objects.replayable().filter(**{name: value for name, value in limits.items() if value})
    rows = rows if options["keys"] else rows.filter(state=Message.State.DELIVERED)
    rows = _chosen(rows, "expired or delivered message with a payload", **options)
    _change_and_report(command, api.replay, rows, "owed again", **options)


def _owed(rows: MessageQuerySet, what: str, *, parked: bool, **options: Any) -> MessageQuerySet:
    if bool(options["keys"]) == parked:
        raise misuse("Give either the keys of messages, or --parked.")
    return _chosen(rows.needing_attention() if parked else rows, what, **options)


def _chosen(rows: MessageQuerySet, what: str, *, keys: list[str], remote: str | None, **_: Any) -> MessageQuerySet:
    if remote is not None:
        rows = rows.filter(remote=lookup.get_row(remote))
    if not keys:
        return rows
    rows = rows.filter(key__in=keys)
    found = set(rows.values_list("key", "remote_id"))
    if missing := set(keys) - {key for key, _remote in found}:
        raise CommandError(f"No {what} has the key {min(missing)!r}. Nothing was changed.")
    if len(found) > len(set(keys)):
        raise CommandError("More than one remote has a message with such a key. Add --remote.")
    return rows


def _change_and_report(command: Subcommands, change: Any, rows: MessageQuerySet, done: str, **options: Any) -> None:
    chosen = rows.count()
    if options["dry_run"]:
        command.stdout.write(f"{chosen} would be {done}.")
        return
    changed = change(rows, actor=actor(), reason=options["reason"])
    command.stdout.write(f"{changed} {done}.")
    if options["keys"] and changed < chosen:
        raise CommandError(f"{chosen - changed} in flight, and left to a worker.")
