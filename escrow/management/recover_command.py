"""`escrow recover`, for one crossing or for a remote's whole record."""

import sys
from collections import Counter
from typing import Any

from django.core.management.base import CommandError

from escrow import api, records, recovery
from escrow.models import Account
from escrow.models.offers import BUYIN
from escrow.options import options as escrow_options
from escrow.values import to_units
from outbox.management import inputs
from outbox.management.subcommands import Subcommands, actor, misuse, shown
from outbox.models import Remote
from outbox.remotes.lookup import get_remote

# How many of the crossings that the record leaves out are named.
_NAMED = 5


def recover(command: Subcommands, *, remote: str, guid: str | None, file: str | None, **options: Any) -> None:
    """After a restore, book the crossings that the remote has settled and this database has forgotten."""
    source, terms = get_remote(remote), {name: options[name] for name in ("kind", "account", "amount")}
    if not options["reason"].strip():
        raise misuse("The reason must not be empty.")
    if file is not None and guid is None:
        _recover_record(command, source, file, **options)
    elif file is None and guid is not None and None not in terms.values() and not options["dry_run"]:
        done = api.recover(source, guid, actor=actor(), reason=options["reason"], **terms)
        command.stdout.write("Recovered." if done else "It was settled already. Nothing moved.")
    else:
        raise misuse("Give either GUID KIND ACCOUNT AMOUNT, or --file. --dry-run goes only with --file.")


def _recover_record(command: Subcommands, remote: Remote, file: str, **options: Any) -> None:
    lines = records.read(inputs.read_text(file, limit=records.MAX_BYTES))
    found = recovery.compare(remote, lines)
    _show(command, lines, found)
    failures = len(found.conflicts)
    if not found.lost:
        command.stdout.write("There is nothing to book.")
    elif options["dry_run"]:
        command.stdout.write(f"{len(found.lost):,} would be booked.")
    elif options["yes"] or _confirmed(command, len(found.lost), file):
        failures += _book(command, remote, found.lost, options["reason"])
    else:
        raise CommandError("Nothing was booked. To book them, answer yes or add --yes.")
    if failures:
        raise CommandError(f"Differences that are left for you to settle: {failures:,}.")


def _show(command: Subcommands, lines: list[records.Line], found: recovery.Comparison) -> None:
    write = command.stdout.write
    write(f"Crossings in the file: {len(lines):,}.")
    if lines[0].state is None:
        write("The file has no column named state, so EVERY line is taken as settled.")
    if lost := [(line, line.terms) for line in found.lost if line.terms]:
        write("Settled there, and not here:")
        rows = [[line.number, line.guid, it.kind, it.account_name, to_units(it.cents or 0)] for line, it in lost]
        command.table(["line", "guid", "kind", "account", "amount"], rows)
        changes = Counter[str]()
        for _line, terms in lost:
            changes[terms.account_name] += (terms.cents or 0) * (-1 if terms.kind == BUYIN else 1)
        write("Booking them changes these balances:")
        command.table(["account", "now", "after", "note"], [_change(*each) for each in sorted(changes.items())])
    for conflict in found.conflicts:
        write(shown(conflict))
    if found.unlisted:
        newest = shown(found.unlisted[:_NAMED])
        write(f"Settled here, and not in the file: {len(found.unlisted):,}. They stay so. The newest: {newest}.")


def _change(name: str, cents: int) -> list[object]:
    now = api.balance(name)
    is_new = not escrow_options().wallet and not Account.objects.filter(name=name, system=False).exists()
    notes = ["new account"] * is_new + ["in debt"] * (now + to_units(cents) < 0)
    return [name, now, now + to_units(cents), notes]


def _confirmed(command: Subcommands, count: int, file: str) -> bool:
    if file == inputs.STDIN or not (sys.stdin and sys.stdin.isatty()):
        return False
    command.stdout.write(f"Book {count:,}? Type yes to go on: ", ending="")
    command.stdout.flush()
    return sys.stdin.readline().strip().lower() in {"y", "yes"}


def _book(command: Subcommands, remote: Remote, lost: list[records.Line], reason: str) -> int:
    """Each has its own transaction, so a run that is cut off can simply be repeated. Returns how many failed."""
    booked = failed = 0
    for line, terms in ((line, line.terms) for line in lost if line.terms):
        given: dict[str, Any] = {"kind": terms.kind, "account": terms.account_name, "amount": (terms.cents or 0) // 100}
        try:
            booked += api.recover(remote, line.guid, **given, actor=actor(), reason=reason)
        except api.EscrowError as error:
            command.stdout.write(shown(f"Line {line.number} was not booked. {error}"))
            failed += 1
    command.stdout.write(f"Booked: {booked:,}.")
    return failed
