"""Crossings: claim what is offered, decide on the claim's reply, and owe the remote the verdict."""

import contextlib
from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django.db import transaction
from django.db.models import Exists, OuterRef, Q
from django.utils import timezone

from escrow import ledger, polling, signals, wire
from escrow.errors import InsufficientFunds, InvalidTransfer
from escrow.models import Crossing, Feed
from escrow.models.offers import SUSPECT_ATTEMPTS, VERDICTS, CrossingQuerySet
from escrow.options import options
from escrow.polling import Offer, Source
from escrow.values import MAX_NAME_LENGTH, name_problem, positive_cents, to_units
from outbox.core import log, sql
from outbox.core.announcements import announce
from outbox.core.backoff import Backoff
from outbox.core.budget import Budget
from outbox.core.jobs import Counts
from outbox.core.leases import Changes, from_now
from outbox.core.outcomes import Done, Outcome, Refused, Retry
from outbox.core.text import storable
from outbox.engine.actions import probe_now
from outbox.messages import actions, emitting, storing
from outbox.transport.reply import BadReply, Reply

POLL = "escrow.poll"
POLL_EVERY = 3
BUYIN, CASHOUT = "buyin", "cashout"
# Between the times that a verdict is sent again, and between the claims of an approved crossing.
REPEATS = Backoff(base=3, cap=300)
# Seconds that a decision keeps its place in the queue for the ledger.
LEDGER_WAIT = 5

State = Crossing.State


def poll(budget: Budget) -> Counts:
    return polling.poll(_sources(), budget, at_once=True)


def next_due() -> datetime | None:
    # The broker asks all the time, and mostly nothing has a due time at all.
    if not (sources := _sources()) or not sql.run("SELECT 1 FROM escrow_crossing WHERE due_at IS NOT NULL LIMIT 1"):
        return None
    return polling.next_due(sources, polls=False)


def _sources() -> list["_Crossings"]:
    given = options()
    return [_Crossings(remote=name, path=given.pending_path, interval=POLL_EVERY) for name in given.remotes]


@dataclass(frozen=True)
class Terms:
    account_name: str
    kind: str
    # None where the amount is not a whole number of units above zero.
    cents: int | None

    @classmethod
    def claimed(cls, members: dict[str, Any]) -> "Terms":
        if problem := name_problem(members.get("matrix_user")):
            raise BadReply(f"The claim's matrix_user {problem}")
        cents = None
        with contextlib.suppress(InvalidTransfer):
            cents = positive_cents(members.get("amount"))
        kind = members.get("kind")
        kind = storable(kind, MAX_NAME_LENGTH) if isinstance(kind, str) else ""
        return cls(members["matrix_user"], kind, None if cents is None or cents % 100 else cents)

    @classmethod
    def of(cls, crossing: Crossing) -> "Terms":
        return cls(crossing.account_name, crossing.kind, crossing.cents)

    def __str__(self) -> str:
        amount = "an invalid amount" if self.cents is None else to_units(self.cents)
        return f"{self.kind or 'no kind'} of {amount} for {self.account_name}"


class _Crossings(Source[Crossing]):
    def rows(self) -> CrossingQuerySet:
        return Crossing.objects.filter(remote__name=self.remote)

    def new(self, feed: Feed, offer: Offer) -> Crossing:
        name = offer.members.get("matrix_user")
        return Crossing(
            remote=feed.remote,
            guid=offer.members["guid"],
            offer=offer.text,
            account_name="" if name_problem(name) else str(name),
            kind=next((kind for kind in (BUYIN, CASHOUT) if kind == offer.members.get("kind")), ""),
            due_at=timezone.now(),
        )

    def offered_again(self, feed: Feed, row: Crossing, offer: Offer) -> Changes | None:
        return None if row.due_at else {}

    def unblocked(self) -> CrossingQuerySet:
        moving, paying = _earlier(OuterRef("remote"), OuterRef("account_name"), OuterRef("pk"))
        return self.rows().exclude(Q(Exists(moving)) | Q(Exists(paying), kind=BUYIN), state=State.OFFERED)

    def withdrawable(self) -> CrossingQuerySet:
        return self.rows().filter(state=State.OFFERED, due_at__isnull=True)

    def perform(self, row: Crossing) -> Reply:
        return wire.ask(row.remote, options().claim_path, wire.dumps({"guid": row.guid}).encode())

    def settle(self, row: Crossing, reply: Reply | None, counts: Counter[str]) -> Outcome:
        assert reply is not None
        # Any other row stays in view while it is offered: the claim's path may simply be wrong.
        if reply.status == 404 and row.state == State.APPROVED:
            _close(row, "")
            return Done()
        try:
            members = _claim_of(row, reply)
            if members["state"] != "claimed":
                counts["closed"] += _close(row, wire.copy_of(members))
                return Done()
            # The copy first: its limit on size keeps a huge number from being worked on.
            claim, terms = wire.copy_of(members), Terms.claimed(members)
        except BadReply as problem:
            return self._again(row, storable(str(problem), 300))
        counts[_act(row, terms, claim)] += 1
        return Done()

    def fail(self, row: Crossing, error: Exception) -> Outcome:
        return self._again(row, super().fail(row, error).error)

    def _again(self, row: Crossing, error: str) -> Outcome:
        if row.state == State.APPROVED:
            return Retry(error=error, delay=REPEATS.delay(row.attempts))
        if row.state == State.CLOSED:
            write(row, state=State.OFFERED)
        return Refused(error=error)


def _earlier(remote: Any, account: Any, pk: Any) -> tuple[CrossingQuerySet, CrossingQuerySet]:
    """The crossings that any later one of their account waits for, and those that only a buy-in does."""
    # An account's crossings go in the order offered, since a buy-in may be paid from the cash-out before it.
    # Only for that is one that has failed waited for, and only for a few polls.
    earlier = Crossing.objects.filter(state=State.OFFERED, remote=remote, account_name=account, pk__lt=pk)
    return earlier.filter(due_at__isnull=False), earlier.filter(kind=CASHOUT, attempts__lt=SUSPECT_ATTEMPTS)


def ahead_of(crossing: Crossing) -> Crossing | None:
    """The crossing that this one waits for."""
    if crossing.state != State.OFFERED:
        return None
    moving, paying = _earlier(crossing.remote_id, crossing.account_name, crossing.pk)
    return moving.first() or (paying.first() if crossing.kind == BUYIN else None)


def _claim_of(crossing: Crossing, reply: Reply) -> dict[str, Any]:
    members = wire.read(reply)
    if not isinstance(members, dict):
        raise BadReply("The claim's reply is not an object")
    if members.get("guid") != crossing.guid:
        raise BadReply("The claim's reply is for another guid")
    if not isinstance(members.get("state"), str):
        raise BadReply("The claim's reply has no state")
    return members


def write(crossing: Crossing, **changes: Any) -> None:
    Crossing.objects.filter(pk=crossing.pk).update(**changes)
    vars(crossing).update(changes)


def _close(crossing: Crossing, claim: str) -> bool:
    """The remote wants no answer. Returns whether that is news."""
    if crossing.decided_at:
        _rest(crossing)
    if crossing.decided_at or crossing.state == State.CLOSED:
        return False
    write(crossing, state=State.CLOSED, claim=claim, claimed_at=timezone.now())
    return True


def _rest(crossing: Crossing) -> None:
    write(crossing, repeats=crossing.repeats + 1, rest_until=from_now(REPEATS.delay(crossing.repeats + 1)))


def _act(crossing: Crossing, terms: Terms, claim: str) -> str:
    """What happens to a crossing that the remote holds as claimed. Returns a word to count it under."""
    if (crossing.decided_at or crossing.state == State.APPROVED) and terms != Terms.of(crossing):
        # Our "ok" for one amount must not be taken for another, so this gets no verdict either.
        flag = f"Offered again on other terms: {terms}."
        if flag != crossing.flag:
            log.warning("escrow.crossing_flagged", remote=crossing.remote.name, guid=crossing.guid)
        write(crossing, flag=flag, state=crossing.state if crossing.decided_at else State.REVIEW)
        _rest(crossing)
        return "flagged"
    if crossing.message is not None and crossing.verdict is not None:
        actions.send_again(crossing.message, bytes(crossing.verdict))
        _rest(crossing)
        return "repeated"

    write(crossing, **vars(terms), claim=claim, claimed_at=timezone.now())
    limit = options().review_above
    if terms.kind not in {BUYIN, CASHOUT}:
        decide(crossing, refusal="unknown_kind")
    elif terms.cents is None:
        decide(crossing, refusal="invalid_amount")
    elif limit is not None and terms.cents > limit and crossing.state != State.APPROVED:
        write(crossing, state=State.REVIEW)
        log.warning("escrow.crossing_to_review", remote=crossing.remote.name, guid=crossing.guid)
    else:
        decide(crossing)
    return str(crossing.state)


def book_of(remote: str) -> ledger.Book:
    return ledger.Book(scope=f"crossing:{remote}", counterpart=f"chips:{remote}")


def decide(crossing: Crossing, *, refusal: str = "") -> None:
    """Move the money unless it is refused, and store and queue the verdict: all in the open transaction."""
    remote, transfer = crossing.remote, None
    # Even for a refusal, so that the balance that it reports is the true one.
    with sql.waiting(LEDGER_WAIT):
        ledger.lock()
    if not refusal:
        change = (crossing.cents or 0) * (-1 if crossing.kind == BUYIN else 1)
        try:
            transfer = book_of(remote.name).post(
                crossing.account_name, change, crossing.guid, reason=crossing.kind, floor=options().buyin_floor
            )
        except InsufficientFunds:
            refusal = "insufficient_funds"
        except InvalidTransfer:
            refusal = "invalid_amount"

    cents = ledger.cents_of(crossing.account_name)
    members: dict[str, Any] = {"guid": crossing.guid, "ok": not refusal} | ({"reason": refusal} if refusal else {})
    verdict = wire.dumps(members | {"balance_after": to_units(cents) if cents % 100 else cents // 100}).encode()
    draft = emitting.draft(options().settled_path, verdict, key=crossing.guid)
    draft.priority = emitting.MAX_PRIORITY + 1
    [message] = storing.store(remote, [draft], namespace=VERDICTS)
    write(
        crossing,
        state=State.REFUSED if refusal else State.SETTLED,
        reason=refusal,
        transfer_id=transfer and transfer.pk,
        verdict=verdict,
        message_id=message.pk,
        decided_at=timezone.now(),
    )
    if remote.is_down:
        # It has just answered a claim, so the verdict need not wait for the breaker's next probe.
        transaction.on_commit(lambda: probe_now(remote), robust=True)
    announce(signals.crossing_decided, Crossing, crossing=crossing)
