"""Claiming each account's crossings in the order offered, since a buy-in may be paid from the cash-out before it.

A crossing is `queued` from when it is offered until its claim is recorded. One that must wait for an earlier one
has no due time, and gets one when that one is recorded. So a claim costs the same however many are waiting.
Every change here needs the remote's lock.
"""

from collections.abc import Iterable
from datetime import datetime

from django.db.models import Exists, OuterRef, Q

from escrow.models import Crossing
from escrow.models.offers import BUYIN, SUSPECT_ATTEMPTS
from outbox.core import bulk, clock, sql

# The first queued crossing of an account. Equality is spelled as a range, so that only the queue's index gives the
# order. PostgreSQL could otherwise walk the primary key through all of history.
_FIRST = """(SELECT q.id FROM escrow_crossing q
    WHERE q.queued = TRUE AND q.remote_id = {remote} AND q.account_name >= {account} AND q.account_name <= {account}
    ORDER BY q.account_name, q.id LIMIT 1)"""
_ITS_FIRST = _FIRST.format(remote="c.remote_id", account="c.account_name")
# The earlier cash-outs that the buy-in `c` waits for. It stops waiting for one that has failed a few times.
_CASH_OUTS = f"""SELECT p.id FROM escrow_crossing p
    WHERE p.state = 'offered' AND p.remote_id = c.remote_id AND p.account_name = c.account_name AND p.id < c.id
    AND p.kind = 'cashout' AND p.attempts < {SUSPECT_ATTEMPTS}"""
# A failure that looks like an outage counts against `p` only once another claim succeeds, and a quiet remote may have
# no other. So after each such failure the buy-in is claimed, though not decided.
_NEEDS_TEST = """NOT p.queued AND p.lease IS NULL AND p.due_at IS NOT NULL AND p.tried_at IS NOT NULL
    AND (c.tried_at IS NULL OR c.tried_at < p.tried_at)"""
# What the claim of the crossing `c` waits for, or NULL.
_AHEAD = f"""CASE WHEN c.queued THEN COALESCE(NULLIF({_ITS_FIRST}, c.id),
    CASE WHEN c.kind = 'buyin' THEN ({_CASH_OUTS} AND NOT ({_NEEDS_TEST}) LIMIT 1) END) END"""
_DUE = "WHERE remote_id = %s AND due_at <= %s ORDER BY due_at, id LIMIT %s"


def ahead_of(crossing: Crossing) -> Crossing | None:
    """The crossing that this one waits for."""
    if not crossing.queued:
        return None
    found = sql.select(Crossing, f"WHERE id = (SELECT {_AHEAD} FROM escrow_crossing c WHERE c.id = %s)", [crossing.pk])
    return found[0] if found else None


def awaits_cash_out(crossing: Crossing) -> bool:
    """Whether it is a buy-in that must not be decided yet."""
    if crossing.kind != BUYIN or crossing.state != Crossing.State.OFFERED:
        return False
    return bool(sql.run(f"SELECT 1 FROM escrow_crossing c WHERE id = %s AND EXISTS ({_CASH_OUTS})", [crossing.pk]))


def rejoin(pks: Iterable[int]) -> None:
    sql.update(Crossing, list(pks), {"queued": True})


def may_rejoin() -> Q:
    """A crossing that keeps failing is queued again only after its account's later crossings are claimed."""
    later = Crossing.objects.filter(
        queued__in=[True], remote=OuterRef("remote"), account_name=OuterRef("account_name"), pk__gt=OuterRef("pk")
    )
    return Q(attempts__lt=SUSPECT_ATTEMPTS) | ~Q(Exists(later))


def take(remote_id: int, limit: int, now: datetime) -> tuple[list[Crossing], bool]:
    """Lock up to `limit` due crossings that wait for no other. Also returns whether to look for more at once."""
    if not (rows := sql.take(Crossing, _DUE, [remote_id, now, limit])):
        return [], False
    listed, pks = sql.among([row.pk for row in rows])
    ahead = dict(sql.run(f"SELECT id, {_AHEAD} FROM escrow_crossing c WHERE id IN {listed}", pks))
    if some_wait := any(ahead.values()):
        sql.do(
            f"""UPDATE escrow_crossing AS c SET due_at = NULL, lease = NULL
            WHERE id IN (SELECT id FROM escrow_crossing {_DUE}{sql.locking(skip_locked=True)})
            AND {_AHEAD} IS NOT NULL""",
            [remote_id, now, max(limit, bulk.BATCH)],
        )
    return [row for row in rows if not ahead[row.pk]], some_wait


def advance(remote_id: int, accounts: Iterable[str]) -> None:
    """Make the first queued crossing of each of these accounts due."""
    if names := list(set(accounts)):
        first, values = _FIRST.format(remote="%s", account="v.column1"), ", ".join(["(%s)"] * len(names))
        firsts = [pk for (pk,) in sql.run(f"SELECT {first} FROM (VALUES {values}) v", [remote_id, *names]) if pk]
        if firsts:
            listed, pks = sql.among(firsts)
            statement = f"UPDATE escrow_crossing SET due_at = COALESCE(due_at, %s) WHERE id IN {listed}"
            sql.do(statement, [clock.now(), *pks])


def restore_order(remote_id: int) -> None:
    """After an outage, queue again the crossings that it interrupted, so that they go in the order offered."""
    sql.do(
        """UPDATE escrow_crossing SET queued = TRUE
        WHERE remote_id = %s AND due_at IS NOT NULL AND state = 'offered' AND lease IS NULL AND NOT queued""",
        [remote_id],
    )


def advance_all(remote_id: int) -> None:
    """Make due every crossing that no longer waits, as when the cash-out before it was withdrawn or recovered."""
    sql.do(
        f"""UPDATE escrow_crossing AS c SET due_at = %s
        WHERE queued = TRUE AND remote_id = %s AND due_at IS NULL AND {_AHEAD} IS NULL""",
        [clock.now(), remote_id],
    )
