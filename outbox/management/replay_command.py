"""`outbox replay`."""

from argparse import ArgumentTypeError
from datetime import datetime
from typing import Any

from django.core.management.base import CommandError

from outbox import api, remotes
from outbox.management.subcommands import Subcommands, actor, add_subcommand
from outbox.models import Message
from outbox.times import read_time


def _time(text: str) -> datetime:
    try:
        return read_time(text)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a time like 2030-01-31T14:00") from None


def add_to(group: Any) -> None:
    parser = add_subcommand(group, "replay", replay)
    parser.add_argument("remote")
    parser.add_argument("keys", nargs="*", metavar="KEY", help="the keys of delivered messages")
    parser.add_argument("--since", type=_time, metavar="TIME", help="all that were emitted from this time on")
    parser.add_argument("--until", type=_time, metavar="TIME", help="and before this one")
    parser.add_argument("--dry-run", action="store_true", help="only say how many")
    parser.add_argument("--reason", default="", help="for the audit log")


def replay(command: Subcommands, *, remote: str, keys: list[str], reason: str, dry_run: bool, **options: Any) -> None:
    """Send delivered messages again, with the same ids."""
    if not (keys or options["since"]):
        raise CommandError("Give the keys of messages, or --since.")
    limits = {"key__in": keys, "created_at__gte": options["since"], "created_at__lt": options["until"]}
    rows = Message.objects.replayable().filter(remote=remotes.get_row(remote))
    rows = rows.filter(**{name: value for name, value in limits.items() if value})
    if keys and (missing := set(keys) - set(rows.values_list("key", flat=True))):
        raise CommandError(f"No delivered message with a payload has the key {min(missing)!r}. Nothing was changed.")
    if dry_run:
        command.stdout.write(f"{rows.count()} would be sent again.")
    else:
        command.stdout.write(f"{api.replay(rows, actor=actor(), reason=reason)} owed again.")
