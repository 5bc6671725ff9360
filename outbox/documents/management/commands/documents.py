import re
from typing import Any
from uuid import UUID

from django.core.management.base import CommandError

from outbox.core.english import in_english
from outbox.core.schema import setting_name
from outbox.documents import api, identity, peers, reasons, repairs
from outbox.documents.models import Document, Envelope
from outbox.documents.models.peers import Setback
from outbox.documents.options import our_node
from outbox.documents.protocol import MAX_UPDATE_BYTES
from outbox.management import arguments, inputs
from outbox.management.subcommands import Group, Subcommands, actor, shown
from outbox.remotes.lookup import get_remote, get_row

SHOWN = 50


class Command(Subcommands):
    help = "List, start and look after shared documents, and decide their envelopes."

    def add_subcommands(self, group: Group) -> None:
        parser = group.add("list", list_documents)
        parser.add_argument("--state", type=arguments.word, choices=Document.State.values, help="only those in it")
        arguments.add_remote(parser, "--peer", help="only those shared with this peer")
        arguments.add_json(parser)
        arguments.add_remote(group.add("test", check), "peer", help="the peer's remote")
        arguments.add_remote(group.add("compare", compare), "peer", help="the peer's remote")
        parser = group.add("propose", propose)
        arguments.add_remote(parser, "peer", help="the peer's remote")
        parser.add_argument("title", metavar="TITLE", help="one line, which both sides see")
        for run in (show, publish, admit, reject, resume, retry, close):
            parser = group.add(run.__name__, run)
            parser.add_argument("document", metavar="DOCUMENT", help="its id, as `documents list` shows it")
            if run in {admit, reject}:
                parser.add_argument("position", metavar="POSITION", help="of the peer's envelope: 3 for paris #3")
            if run is publish:
                parser.add_argument("file", metavar="FILE", help="whose bytes are the update; - for standard input")
            elif run is not show:
                arguments.add_reason(parser, required=run in {close, reject})


def _find(text: str) -> Document:
    try:
        return Document.objects.get(uid=UUID(text.strip()))
    except (ValueError, Document.DoesNotExist):
        raise CommandError(f"No document has the id {text!r}. `documents list` shows them.") from None


def _find_envelope(document: str, position: str) -> Envelope:
    row = _find(document)
    number = re.fullmatch(rf"(?:{re.escape(row.peer_node)})? ?#?([0-9]{{1,16}})", position.strip(), re.IGNORECASE)
    found = number and row.envelopes.filter(direction=Envelope.Direction.IN, position=int(number[1])).first()
    if not found:
        raise CommandError(f"{row.peer} has sent it no envelope at position {position!r}. `documents show` lists them.")
    return found


@in_english()
def list_documents(command: Subcommands, *, state: str | None, peer: str | None, **options: Any) -> None:
    """Show each document, and why it waits."""
    rows = Document.objects.select_related("peer", "repair").order_by("pk")
    rows = rows.filter(state=state) if state else rows
    rows = rows.filter(peer=get_row(peer)) if peer else rows
    command.table(
        ["id", "peer", "state", "owed", "title", "why"],
        [
            [row.uid, row.peer.name, row.state, row.envelopes.owed().count(), row.title, reasons.of_document(row)[0]]
            for row in rows
        ],
        as_json=options["as_json"],
    )


@in_english()
def show(command: Subcommands, *, document: str, **options: Any) -> None:
    """Show a document, its peer, its newest envelopes and those that are undecided."""
    row = _find(document)
    command.stdout.write(shown(f"{row}: {row.state}. {reasons.of_document(row)[0]}".strip()))
    command.stdout.write(f"{row.peer}: {reasons.last_seen(row)}\n\n")
    envelopes = row.envelopes.defer("update")
    listed = {*envelopes.order_by("-pk")[:SHOWN], *envelopes.undecided().order_by("pk")[:SHOWN]}
    command.table(
        ["envelope", "state", "sends", "why"],
        [
            [each, each.state, each.sends if each.is_ours else None, reasons.of_envelope(each)[0]]
            for each in sorted(listed, key=lambda each: each.pk)
        ],
    )


def check(command: Subcommands, *, peer: str, **options: Any) -> None:
    """Look a peer up now, which checks its URL, both names and the secret. Exits 1 unless it is there."""
    remote = get_remote(peer)
    receipt = peers.transport_to(remote, our_node(), identity.node_of(remote)).look_up()
    if receipt.error:
        with in_english():
            raise CommandError(f"{Setback(receipt.setback or Setback.LOOKUP_FAILED).label}: {receipt.error}")
    command.stdout.write(f"{remote} is there.")


def compare(command: Subcommands, *, peer: str, **options: Any) -> None:
    """Have a worker compare our documents with a peer's now, and fetch what we lack."""
    our_node()
    if not identity.is_peer(remote := get_remote(peer)):
        raise CommandError(f"{remote} is not a peer. List it in {setting_name('OUTBOX', 'PEERS')}.")
    repairs.request(remote)
    command.stdout.write("The comparison is due. The audit log will show anything that is healed.")


def propose(command: Subcommands, *, peer: str, title: str, **options: Any) -> None:
    """Start a document with a peer, and print its id."""
    command.stdout.write(str(api.propose(peer, title=title).uid))


def publish(command: Subcommands, *, document: str, file: str, **options: Any) -> None:
    """Append one update to a document."""
    row = _find(document)
    update = inputs.read_bytes(file, limit=MAX_UPDATE_BYTES)
    command.stdout.write(f"Published as {api.publish(row, update)}.")


def admit(command: Subcommands, *, document: str, position: str, reason: str, **options: Any) -> None:
    """Admit an undecided envelope of the peer's."""
    changed = api.admit(envelope := _find_envelope(document, position), actor=actor(), reason=reason)
    command.stdout.write(f"Admitted {envelope}." if changed else f"{envelope} was already admitted.")


def reject(command: Subcommands, *, document: str, position: str, reason: str, **options: Any) -> None:
    """Reject an undecided envelope of the peer's, for good. The peer is told the reason."""
    changed = api.reject(envelope := _find_envelope(document, position), actor=actor(), reason=reason)
    command.stdout.write(f"Rejected {envelope}." if changed else f"{envelope} was already rejected.")


def resume(command: Subcommands, *, document: str, reason: str, **options: Any) -> None:
    """Have a stalled document send again."""
    if not api.resume(row := _find(document), actor=actor(), reason=reason):
        raise CommandError(f"It is not stalled: it is {row.state}.")
    command.stdout.write("Resumed.")


def retry(command: Subcommands, *, document: str, reason: str, **options: Any) -> None:
    """End a document's backoff."""
    if not api.retry(_find(document), actor=actor(), reason=reason):
        raise CommandError("It has nothing to retry: its last try did not fail, or a try is in progress.")
    command.stdout.write("It is due now.")


def close(command: Subcommands, *, document: str, reason: str, **options: Any) -> None:
    """Close a document for good, abandoning what has no answer."""
    changed = api.close(_find(document), actor=actor(), reason=reason)
    command.stdout.write("Closed." if changed else "It was already closed or declined.")
