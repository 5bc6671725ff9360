"""Checking that the books are consistent. Each check is one query, so it is valid while money is moving."""

from collections.abc import Iterator
from typing import Any

from django.db.models import Count, F, OuterRef, Q, Subquery, Sum, Window
from django.db.models.functions import Coalesce

from escrow import accounts, actions, wire
from escrow.models import Account, Crossing, Entry, Hold, Order, Transfer
from escrow.models.offers import BUYIN
from escrow.values import to_units
from outbox.models import AuditEntry


def mismatches() -> Iterator[str]:
    """One sentence for each inconsistency."""
    for check in (_balances, _transfers, _holds, _crossings, _orders):
        yield from check()


def _balances() -> Iterator[str]:
    if total := Account.objects.aggregate(total=Sum("cents"))["total"]:
        yield f"All balances sum to {to_units(total)}, not to zero."
    parts = Account.objects.filter(part_of=OuterRef("pk")).values("part_of").annotate(sum=Sum("cents")).values("sum")
    whole = Account.objects.filter(part_of=None).annotate(
        held=F("cents") + Coalesce(Subquery(parts), 0), entered=Coalesce(Sum("entries__cents"), 0)
    )
    for account in whole.exclude(held=F("entered")):
        yield f"Account {account} holds {to_units(account.held)}, but its entries come to {to_units(account.entered)}."
    ordinary = Entry.objects.filter(account__system=False)
    running = ordinary.annotate(running=Window(Sum("cents"), partition_by="account_id", order_by="pk"))
    named = set()
    for entry in running.exclude(cents_after=F("running")).order_by("pk").iterator():
        if entry.account_id not in named:
            named.add(entry.account_id)
            yield f"The statement of {entry.account} goes wrong at transfer {entry.transfer}."


def _transfers() -> Iterator[str]:
    paid = Q(entries__account=F("payer"), entries__cents=-F("cents"))
    received = Q(entries__account=F("payee"), entries__cents=F("cents"))
    counted = Transfer.objects.annotate(sides=Count("entries"), right=Count("entries", filter=paid | received))
    for lopsided in counted.exclude(sides=2, right=2):
        yield f"Transfer {lopsided} does not match its entries."
    unclaimed = Q(scope__startswith="crossing:", crossing=None) | Q(scope__startswith="order:", order=None)
    for transfer in Transfer.objects.filter(unclaimed):
        yield f"Transfer {transfer} belongs to no crossing or order."


def _holds() -> Iterator[str]:
    is_its_own = Q(transfer__scope=Hold.SCOPE, transfer__external_id=F("external_id"), transfer__payer=F("account"))
    to_outside = Q(payee_name="", transfer__payee__system=True)
    is_paid = to_outside | Q(transfer__payee__name=F("payee_name"), transfer__payee__system=False)
    for hold in Hold.objects.exclude(transfer=None).exclude(is_its_own & is_paid & Q(transfer__cents__lte=F("cents"))):
        yield f"Hold {hold} does not match its transfer."
    for transfer in Transfer.objects.filter(scope=Hold.SCOPE, hold=None):
        yield f"Transfer {transfer} belongs to no hold."


def _read_verdict(verdict: bytes | memoryview | None) -> dict[str, Any]:
    try:
        return dict(wire.loads(bytes(verdict or b"").decode()))
    except (TypeError, ValueError):
        return {}


def _is_abandoned(crossing: Crossing) -> bool:
    return AuditEntry.objects.about(crossing).filter(action=actions.ABANDONED).exists()


def _is_booked(transfer: Transfer, account: Account, row: Crossing | Order, purpose: str) -> bool:
    """Whether this side of the transfer is the remote's account for such rows, and the scope is that account's."""
    is_right = (account.remote_id, account.purpose) == (row.remote_id, purpose)
    return is_right and transfer.scope == accounts.scope_of(account)


def _crossings() -> Iterator[str]:
    entry = Entry.objects.filter(account__system=False, transfer=OuterRef("transfer"))
    balance = entry.values(after=Coalesce("wallet_cents", "cents_after"))[:1]
    decided = Crossing.objects.filter(decided_at__isnull=False).annotate(cents_after=Subquery(balance))
    for crossing in decided.select_related("remote", "message", "transfer__payer", "transfer__payee").iterator():
        name, transfer, message = f"Crossing {crossing} of {crossing.remote}", crossing.transfer, crossing.message
        told = _read_verdict(crossing.verdict)
        done = {"guid": crossing.guid, "ok": transfer is not None, "reason": crossing.reason or None}
        if crossing.is_duplicate and crossing.original:
            done = _read_verdict(crossing.original.verdict)
        if transfer:
            sides = (transfer.payer, transfer.payee)
            player, chips = sides if crossing.kind == BUYIN else sides[::-1]
            moved = (transfer.external_id, transfer.cents, player.name, player.system)
            wanted = (crossing.guid, crossing.cents, crossing.account_name, False)
            if moved != wanted or not _is_booked(transfer, chips, crossing, Account.Purpose.CHIPS):
                yield f"{name} does not match its transfer."
            done["balance_after"] = to_units(vars(crossing)["cents_after"] or 0)
        if any(told.get(member) != value for member, value in done.items()):
            yield f"{name} has a verdict that does not say what the ledger did."
        if message is None or (message.state == message.State.DISCARDED and not _is_abandoned(crossing)):
            yield f"{name} has a verdict that will never be sent."
        elif message.body is not None and bytes(message.body) != bytes(crossing.verdict or b""):
            yield f"{name} has a message that differs from its verdict."


def _orders() -> Iterator[str]:
    for transfer in (
        Transfer.objects.filter(order__isnull=False).select_related("order__remote", "payer", "payee").iterator()
    ):
        order = transfer.order
        assert order is not None
        if not order.accepted:
            yield f"Order {order} of {order.remote} was not accepted, but moved {transfer.amount}."
        system = transfer.payer if transfer.payer.system else transfer.payee
        is_its_own = transfer.external_id.rpartition(":")[0] == order.guid
        if not (is_its_own and _is_booked(transfer, system, order, Account.Purpose.ORDERS)):
            yield f"Order {order} of {order.remote} does not match its transfer {transfer}."
    for order in Order.objects.filter(decided_at__isnull=False).select_related("remote").iterator():
        told = _read_verdict(order.verdict)
        if (told.get("guid"), told.get("status")) != (order.guid, order.status):
            yield f"Order {order} of {order.remote} has a verdict that does not say what was decided."
