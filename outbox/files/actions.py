"""Staff actions on operations and conflicts. Each is audited, and none changes an operation that is in flight."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

from django.db.models import Model, QuerySet

from outbox.core import bulk, clock, db
from outbox.core.english import gettext_noop
from outbox.engine.actions import hurry
from outbox.engine.cluster import wake
from outbox.errors import InvalidArgument
from outbox.files import availability, locks, queue, settlement
from outbox.files.errors import NotSettled
from outbox.files.models import Conflict, Node, PendingOp
from outbox.files.reader import Reader
from outbox.models import Remote
from outbox.models.logs import audit, audit_together
from outbox.remotes import lookup

M = TypeVar("M", bound=Model)
Keep = Conflict.Keep


def retry(operations: PendingOp | QuerySet[PendingOp], *, actor: object, reason: str = "") -> int:
    """End the backoffs of operations, and try a drive that is down or full at once. Returns how many."""

    def act(ops: list[PendingOp]) -> None:
        PendingOp.objects.filter(pk__in=[op.pk for op in ops]).update(due_at=clock.now())
        remote = lookup.lock(ops[0].remote_id)
        if availability.is_full(remote):
            remote.write(held_until=None)
        hurry(remote)
        wake(queue.DRAIN)

    return _each_batch(operations, retriable(PendingOp.objects.all()), act, "retried", actor, reason)


def retriable(operations: QuerySet[PendingOp]) -> QuerySet[PendingOp]:
    """This leaves out a revision during its debounce, because its file may be half saved."""
    return operations.filter(due_at__isnull=False, ready_at__lte=clock.now()) & PendingOp.objects.not_in_flight()


def release(operations: PendingOp | QuerySet[PendingOp], *, actor: object, reason: str = "") -> int:
    """Release held operations, so that their files are uploaded under their transient names. Returns how many."""

    def act(ops: list[PendingOp]) -> None:
        Node.objects.filter(pk__in=[op.node_id for op in ops]).update(held=False)
        queue.unblock(PendingOp.objects.filter(pk__in=[op.pk for op in ops]))
        wake(queue.DRAIN)

    return _each_batch(operations, PendingOp.objects.held(), act, "released", actor, reason)


def settle(conflicts: Conflict | QuerySet[Conflict], keep: str, *, actor: object, reason: str = "") -> int:
    """Keep "both", "ours" or "theirs". The side that is not kept goes to the remote's trash. Returns how many.

    A conflict whose sides have changed stays open, and then shows them as they are now. `NotSettled` names those.
    """
    rows = Conflict.objects.needing_attention().filter(pk__in=bulk.keys_of(conflicts)).order_by("pk")
    # Use the caller's own instance, which has the versions that the caller saw.
    given = [conflicts for _row in rows] if isinstance(conflicts, Conflict) else list(rows)
    outcomes = settle_each(given, keep, actor=actor, reason=reason)
    settled = sum(not why for why in outcomes.values())
    reasons = {conflict: why for conflict, why in outcomes.items() if why not in {"", settlement.ALREADY_SETTLED}}
    if not reasons:
        return settled
    told = " ".join(f"{conflict.path!r}: {why}" for conflict, why in reasons.items())
    error = NotSettled(
        gettext_noop(
            "{settled} settled, {open} still open. {why}",
            settled=f"{settled:,}",
            open=f"{len(reasons):,}",
            why=told,
        )
    )
    error.settled, error.reasons = settled, reasons
    raise error


@audit_together()
def settle_each(conflicts: Sequence[Conflict], keep: str, *, actor: object, reason: str) -> dict[Conflict, str]:
    """Returns for each conflict why it was not settled, or "" if it was."""
    if keep not in Keep.values:
        raise InvalidArgument(f"Keep one of {', '.join(Keep.values)}, not {keep!r}.")
    outcomes = dict.fromkeys(conflicts, settlement.ALREADY_SETTLED)

    def close(rows: list[Conflict]) -> None:
        Conflict.objects.filter(pk__in=[row.pk for row in rows]).update(settled_at=clock.now(), kept=keep)
        outcomes.update(dict.fromkeys(rows, ""))

    # Where no file moves, the remote need not be asked.
    harmless = {each.pk for each in conflicts if keep == Keep.BOTH or (keep == Keep.THEIRS and not each.ours_id)}
    for some in bulk.batches(sorted(harmless)):
        chosen = Conflict.objects.filter(pk__in=some)
        _each_batch(chosen, Conflict.objects.needing_attention(), close, f"kept {keep}", actor, reason)
    # One reader for each remote, so that only the first conflict waits for a remote that hangs.
    reader = functools.cache(lambda pk: Reader(Remote.objects.get(pk=pk), for_application=False))
    for each in conflicts:
        if each.pk not in harmless:
            outcomes[each] = settlement.keep_one(each, keep, reader(each.remote_id), actor=actor, reason=reason)
    return outcomes


@audit_together()
def _each_batch(
    given: M | QuerySet[M],
    eligible: QuerySet[M],
    act: Callable[[list[M]], None],
    action: str,
    actor: object,
    reason: str,
) -> int:
    """Lock the given rows, act on those that are still eligible, and return how many there were."""
    count = 0
    for _remote_id, pks in bulk.by_remote(eligible.filter(pk__in=bulk.keys_of(given))):
        with db.write_transaction():
            rows = eligible.filter(pk__in=pks).order_by("pk")
            if rows.model is PendingOp:
                locks.nodes(rows.values_list("node", flat=True), locks.Lock.UPDATE, wait=True)
            if batch := list(rows.select_for_update(no_key=True)):
                act(batch)
                audit(((row, {}) for row in batch), action, actor=actor, reason=reason)
        count += len(batch)
    return count
