"""After a restore: comparing our crossings with the remote's record, and booking those that were lost."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from django.db import transaction
from django.db.models.functions import Lower

from escrow import accounts, crossings, locks, records, wallets, wire
from escrow.crossings import Terms
from escrow.errors import InvalidRecord, InvalidTransfer, TransferConflict, UnknownAccount
from escrow.models import Crossing
from escrow.models.offers import BUYIN, CASHOUT, in_any_case
from escrow.records import Line
from escrow.values import NO_FLOOR, Amount, checked_name, positive_cents
from outbox.core import bulk
from outbox.core.db import write_transaction
from outbox.core.leases import write
from outbox.models import AuditEntry, Remote
from outbox.remotes import lookup

State = Crossing.State


def recover(
    remote: str | Remote, guid: str, *, kind: str, account: str, amount: Amount, actor: object, reason: str
) -> bool:
    """After a restore, settle a lost crossing from the remote's record, even into debt. False if already settled.

    Unlike a correction it is stored under its guid, so an earlier or later offer of it moves no more money.
    """
    terms = Terms(checked_name(account, "account"), kind, cents := positive_cents(amount))
    if kind not in {BUYIN, CASHOUT}:
        raise InvalidTransfer(f"The kind must be buyin or cashout, not {kind!r}.")
    if cents % 100 or not reason.strip():
        raise InvalidTransfer("A recovered crossing needs an amount in whole units, and a reason.")
    source = lookup.get_remote(remote)
    offer = wire.dumps({"guid": checked_name(guid, "guid"), "matrix_user": account, "kind": kind, "amount": amount})
    with write_transaction():
        accounts.lock(account)
        locks.guid("crossing", guid)
        rows = Crossing.objects.select_for_update(no_key=True)
        crossing, is_new = rows.get_or_create(remote=source, guid=guid, defaults={"offer": offer})
        if is_new:
            _refuse_other_case(guid, terms, Crossing.objects.filter(in_any_case("guid", guid)), source)
        if not _is_lost(crossing, terms):
            transaction.set_rollback(True)
            return False
        write(crossing, **vars(terms), flag="", last_error="", queued=False)
        # The remote has already moved the chips, so no floor applies. `decide` then reuses this transfer.
        change = -cents if kind == BUYIN else cents
        crossings.book_of(source).post(account, change, guid, reason=kind, floor=NO_FLOOR)
        crossings.decide(crossing)
        AuditEntry.of(crossing, "recovered", actor=actor, reason=reason, terms=str(terms)).save()
    return True


def _refuse_other_case(guid: str, terms: Terms, alike: Iterable[Crossing], remote: Remote) -> None:
    """Guids may differ only in letter case. But on the same terms, an export has more likely changed the case."""
    for other in alike:
        is_same = other.account_name.lower() == terms.account_name.lower() and other.cents in {None, terms.cents}
        if other.remote_id == remote.pk and other.guid != guid and is_same:
            raise InvalidRecord(
                f"The guid {guid!r} is {other.guid!r} here. Use the letter case that the remote offers."
            )


def _decision(crossing: Crossing) -> Crossing:
    return crossing.original if crossing.is_duplicate and crossing.original else crossing


def _is_lost(crossing: Crossing, terms: Terms) -> bool:
    """Whether one that the remote has settled on these terms is yet to be booked. It may raise TransferConflict."""
    if crossing.decided_at:
        decided = _decision(crossing)
        if decided.state == State.SETTLED and Terms.of(decided) == terms:
            return False
        raise TransferConflict(f"{crossing.guid!r} is already {decided.state}, as a {Terms.of(decided)}.")
    # A restore pauses every remote, so a pause does not suggest that this one has replaced another.
    wanted = Crossing(remote=crossing.remote, guid=crossing.guid, **vars(terms))
    original = crossings.original_of(wanted, paused_is_polled=True)
    return not (original and original.state == State.SETTLED and Terms.of(original) == terms)


@dataclass
class Comparison:
    # Settled at the remote, and not here.
    lost: list[Line] = field(default_factory=list)
    # A sentence for each difference that booking cannot mend.
    conflicts: list[str] = field(default_factory=list)
    # The guids of those that are settled here, and that the record leaves out.
    unlisted: list[str] = field(default_factory=list)


def compare(remote: Remote, lines: Sequence[Line]) -> Comparison:
    """Find what differs, and change nothing."""
    found = Comparison()
    for line, crossing in _paired(remote, lines):
        if line.terms:
            try:
                if _is_lost(crossing, line.terms):
                    wallets.cents_of(line.terms.account_name)
                    found.lost.append(line)
            except (TransferConflict, UnknownAccount) as error:
                found.conflicts.append(f"Line {line.number} has a settled {line.terms}. {error}")
        elif line.state == records.REFUSED and _decision(crossing).state == State.SETTLED:
            found.conflicts.append(f"Line {line.number} has {line.guid!r} as unpaid, but it is settled here.")
        elif line.state == records.REFUSED and crossing.state in {State.REVIEW, State.APPROVED}:
            found.conflicts.append(f"Line {line.number} has {line.guid!r} as unpaid, but it is undecided here.")
    listed = {line.guid for line in lines}
    settled = Crossing.objects.filter(remote=remote, state=State.SETTLED).order_by("-offered_at", "-pk")
    found.unlisted = [guid for guid in settled.values_list("guid", flat=True).iterator() if guid not in listed]
    _refuse_numbers(found)
    return found


def _refuse_numbers(found: Comparison) -> None:
    """A spreadsheet takes a guid of digits for a number: it drops leading zeros, and zeroes all after 15 digits."""
    numbers = {guid: guid.lstrip("0") or "0" for guid in found.unlisted if guid.isdigit()}
    as_saved = {digits[:15].ljust(len(digits), "0"): guid for guid, digits in numbers.items()}
    for line in found.lost:
        if ours := as_saved.get(line.guid):
            raise InvalidRecord(
                f"Line {line.number}: The guid {line.guid!r} is {ours!r} here. Export that column as text."
            )


def _paired(remote: Remote, lines: Sequence[Line]) -> Iterator[tuple[Line, Crossing]]:
    """Each line with our crossing, which is unsaved if we have none."""
    for start in range(0, len(lines), bulk.BATCH // 2):
        batch = lines[start : start + bulk.BATCH // 2]
        # SQLite lowers only ASCII letters, so the guids are also matched as they are.
        rows = Crossing.objects.alias(lower=Lower("guid")).select_related("remote", "original")
        guids = [line.guid for line in batch]
        alike: dict[str, list[Crossing]] = {}
        for row in rows.filter(lower__in=[guid.lower() for guid in guids]) | rows.filter(guid__in=guids):
            if row.remote_id == remote.pk:
                alike.setdefault(row.guid.lower(), []).append(row)
        for line in batch:
            others = alike.get(line.guid.lower(), [])
            ours = next((row for row in others if row.guid == line.guid), None)
            if ours is None and line.terms:
                _refuse_other_case(line.guid, line.terms, others, remote)
            yield line, ours or Crossing(remote=remote, guid=line.guid)
