import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from uuid import UUID

from django.core.management.base import CommandError, CommandParser

from outbox.documents import api, peers, reasons
from outbox.documents.models import Document
from outbox.documents.models.peers import Setback
from outbox.documents.options import our_node
from outbox.documents.protocol import MAX_UPDATE_BYTES
from outbox.management.subcommands import Subcommands, actor, add_subcommand
from outbox.remotes import get_remote, get_row

SHOWN = 50


class Command(Subcommands):
    help = "List, start and steer shared documents."

    def add_arguments(self, parser: CommandParser) -> None:
        group = parser.add_subparsers(required=True, metavar="subcommand")
        listing = add_subcommand(group, "list", list_documents)
        listing.add_argument("--state", type=str.lower, choices=Document.State.values)
        listing.add_argument("--peer")
        add_subcommand(group, "show", show).add_argument("document", help="its id")
        add_subcommand(group, "lookup", lookup).add_argument("peer")

        proposing = add_subcommand(group, "propose", propose)
        proposing.add_argument("peer")
        proposing.add_argument("title")
        publishing = add_subcommand(group, "publish", publish)
        publishing.add_argument("document", help="its id")
        publishing.add_argument("file", help="whose bytes are the update; - for standard input")

        for name, run in (("resume", resume), ("retry", retry), ("close", close)):
            steering = add_subcommand(group, name, run)
            steering.add_argument("document", help="its id")
            steering.add_argument("--reason", default="", required=name == "close", help="for the audit log")


def _find(text: str) -> Document:
    try:
        return Document.objects.get(uid=UUID(text.strip()))
    except (ValueError, Document.DoesNotExist):
        raise CommandError(f"No document has the id {text!r}. `documents list` shows them.") from None


def list_documents(command: Subcommands, *, state: str | None, peer: str | None, **options: Any) -> None:
    """Show each document, and why it waits."""
    rows = Document.objects.select_related("peer").order_by("pk")
    rows = rows.filter(state=state) if state else rows
    rows = rows.filter(peer=get_row(peer.strip())) if peer else rows
    command.table(
        ["ID", "PEER", "STATE", "OWED", "TITLE", "WHY"],
        [
            [row.uid, row.peer, row.state, row.envelopes.owed().count(), row, reasons.of_document(row)[0]]
            for row in rows
        ],
    )


def show(command: Subcommands, *, document: str, **options: Any) -> None:
    """Show a document, its peer and its newest envelopes."""
    row = _find(document)
    command.stdout.write(f"{row}: {row.state}. {reasons.of_document(row)[0]}".strip())
    command.stdout.write(f"{row.peer}: {reasons.last_seen(row)}\n\n")
    newest = list(row.envelopes.defer("update").order_by("-pk")[:SHOWN])
    command.table(
        ["ENVELOPE", "STATE", "SENDS", "WHY"],
        [[each, each.state, each.sends if each.is_ours else "", reasons.of_envelope(each)[0]] for each in newest[::-1]],
    )


def lookup(command: Subcommands, *, peer: str, **options: Any) -> None:
    """Look a peer up now, which checks its URL, both names and the secret. Exits 1 unless it is there."""
    remote = get_remote(peer.strip())
    receipt = peers.transport_to(remote, our_node()).look_up()
    if receipt.error:
        raise CommandError(f"{Setback(receipt.setback or Setback.LOOKUP_FAILED).label}: {receipt.error}")
    command.stdout.write(f"{remote} is there.")


def propose(command: Subcommands, *, peer: str, title: str, **options: Any) -> None:
    """Start a document with a peer, and print its id."""
    command.stdout.write(str(api.propose(peer.strip(), title=title).uid))


def publish(command: Subcommands, *, document: str, file: str, **options: Any) -> None:
    """Append one update to a document."""
    row = _find(document)
    try:
        with nullcontext(sys.stdin.buffer) if file == "-" else Path(file).open("rb") as stream:
            update = stream.read(MAX_UPDATE_BYTES + 1)
    except OSError as error:
        raise CommandError(f"Cannot read {file}: {error.strerror}.") from None
    if len(update) > MAX_UPDATE_BYTES:
        raise CommandError(f"An update may have up to {MAX_UPDATE_BYTES:,} bytes, and this has more.")
    command.stdout.write(f"Published as {api.publish(row, update)}.")


def resume(command: Subcommands, *, document: str, reason: str, **options: Any) -> None:
    """Have a stalled document send again."""
    if not api.resume(row := _find(document), actor=actor(), reason=reason):
        raise CommandError(f"It is not stalled: it is {row.state}.")
    command.stdout.write("Resumed.")


def retry(command: Subcommands, *, document: str, reason: str, **options: Any) -> None:
    """End a document's backoff, and send again what awaits an answer."""
    changed = api.retry(_find(document), actor=actor(), reason=reason)
    command.stdout.write("It is due now." if changed else "It has nothing to retry.")


def close(command: Subcommands, *, document: str, reason: str, **options: Any) -> None:
    """Close a document for good, abandoning what has no answer."""
    changed = api.close(_find(document), actor=actor(), reason=reason)
    command.stdout.write("Closed." if changed else "It was already over.")
