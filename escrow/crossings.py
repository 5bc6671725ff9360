"""Deciding a crossing from the reply to its claim, and queuing the verdict."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, ClassVar

from django.db import transaction
from django.db.models import Q

from escrow import accounts, duplicates, ledger, locks, queues, signals, wallets, wire
from escrow.errors import InsufficientFunds, InvalidTransfer, UnknownAccount
from escrow.models import Account, Crossing, Feed
from escrow.models.offers import BUYIN, CASHOUT, VERDICTS
from escrow.options import options
from escrow.sources import Offer, Source
from escrow.values import MAX_NAME_LENGTH, exact_cents, name_problem, positive_cents, to_cents, to_units
from outbox.core import clock, log
from outbox.core.announcements import announce
from outbox.core.backoff import RetryPolicy
from outbox.core.english import gettext_noop, translated
from outbox.core.leases import Changes, OwedQuerySet, from_now, write
from outbox.core.text import storable
from outbox.engine.actions import probe_now
from outbox.engine.clock_steps import since
from outbox.messages import actions, emitting, storing
from outbox.models import Message, Remote
from outbox.transport.reply import BadReply, Reply

POLL = "escrow.poll"
POLL_EVERY = 3
# The waits between repeats of a verdict, and between the claims of an approved crossing.
REPEATS = RetryPolicy(base=3, cap=300)

# An approved crossing that no poll lists is closed once this many claims have failed, the last with a 404.
DROPPED_ATTEMPTS = 8
UNPAID = gettext_noop(
    "It was approved, but the remote no longer has it, so no money has moved. The approval stands if it returns."
)

State, ReviewReason = Crossing.State, Crossing.ReviewReason


def sources() -> list[Source]:
    given = options()
    return [_CrossingSource(remote=name, path=given.pending_path, interval=POLL_EVERY) for name in given.remotes]


@dataclass(frozen=True)
class Terms:
    account_name: str
    kind: str
    # None if the amount is not a whole number of units above zero.
    cents: int | None

    @classmethod
    def claimed(cls, members: dict[str, Any]) -> "Terms":
        if problem := name_problem(members.get("matrix_user")):
            raise BadReply(gettext_noop("The claim's matrix_user") + f" {problem}")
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
        amount = gettext_noop("an invalid amount") if self.cents is None else to_units(self.cents)
        known = {
            "buyin": gettext_noop("buyin of {what} for {name}"),
            "cashout": gettext_noop("cashout of {what} for {name}"),
        }
        text = known.get(self.kind, "{kind} of {what} for {name}")
        return text.format(kind=self.kind or "no kind", what=amount, name=self.account_name)


class _CrossingSource(Source):
    model: ClassVar[Any] = Crossing

    def new(self, feed: Feed, offer: Offer) -> Crossing:
        name = offer.members.get("matrix_user")
        return Crossing(
            remote=feed.remote,
            guid=offer.members["guid"],
            offer=offer.text,
            account_name="" if name_problem(name) else str(name),
            kind=next((kind for kind in (BUYIN, CASHOUT) if kind == offer.members.get("kind")), ""),
            queued=True,
        )

    def awaiting_offer(self, polled_at: datetime) -> Q:
        # The remote lists a crossing until it hears the verdict. Claim it again only if the verdict has failed.
        unsent = Q(message__state=Message.State.PENDING, message__last_error="")
        unheard = unsent | since("message__finished_at", polled_at)
        return Q(due_at=None, queued=False) & ~Q(state=State.REVIEW) & ~unheard & queues.may_rejoin()

    def offered_again(self, feed: Feed, row: Crossing, offer: Offer) -> Changes:
        # If a claim closed the crossing, only another claim may reopen it. Otherwise every poll would reopen it.
        if row.state == State.CLOSED and row.claimed_at is None:
            return {"state": State.OFFERED, "queued": True}
        return {"queued": row.state in {State.OFFERED, State.CLOSED}}

    def withdrawable(self) -> Q:
        failed = Q(state=State.OFFERED, lease=None, queued=False)
        dropped = Q(state=State.APPROVED, attempts__gte=DROPPED_ATTEMPTS, last_error="HTTP 404", lease=None)
        # The first term lets the query use an index.
        undecided = Q(state__in=[State.OFFERED, State.APPROVED, State.REVIEW])
        return undecided & (failed | dropped | Q(state=State.REVIEW, held_for=ReviewReason.DUPLICATE))

    def close(self, rows: OwedQuerySet[Crossing]) -> None:
        rows.filter(approved=True).update(flag=UNPAID)
        super().close(rows)

    def polled(self, feed: Feed) -> None:
        queues.advance_all(feed.remote_id)

    def stored(self, feed: Feed, rows: Sequence[Crossing]) -> None:
        queues.advance(feed.remote_id, (row.account_name for row in rows))


@dataclass(frozen=True)
class Claim:
    """The reply to a claim."""

    text: str
    # None if the remote wants no answer.
    terms: Terms | None

    @classmethod
    def read(cls, guid: str, reply: Reply) -> "Claim":
        members = wire.read(reply)
        if not isinstance(members, dict):
            raise BadReply(gettext_noop("The claim's reply is not an object"))
        if members.get("guid") != guid:
            raise BadReply(gettext_noop("The claim's reply is for another guid"))
        if not isinstance(members.get("state"), str):
            raise BadReply(gettext_noop("The claim's reply has no state"))
        # The copy is made first, because its size limit keeps a huge number from being converted.
        return cls(wire.copy_of(members), Terms.claimed(members) if members["state"] == "claimed" else None)


def record_claim(crossing: Crossing, claim: Claim) -> str:
    """Act on a claim, with the remote and the crossing locked. Returns the name to count it under, if any."""
    if claim.terms is None:
        return "closed" if _close(crossing, claim.text) else ""
    return _act_on_terms(crossing, claim.terms, claim.text)


def _close(crossing: Crossing, claim: str) -> bool:
    """Record that the remote wants no answer. Returns whether the crossing's state changed."""
    if crossing.decided_at:
        _delay_repeat(crossing)
    if crossing.decided_at or crossing.state == State.CLOSED:
        return False
    flag = UNPAID if crossing.approved else ""
    write(crossing, state=State.CLOSED, claim=claim, claimed_at=clock.now(), flag=flag)
    return True


def _delay_repeat(crossing: Crossing) -> None:
    """Ignore its offers for a while, and for longer each time."""
    write(crossing, repeats=crossing.repeats + 1, rest_until=from_now(REPEATS.delay(crossing.repeats + 1)))


def _flag(crossing: Crossing, flag: str) -> None:
    if flag != crossing.flag:
        log.warning("escrow.crossing_flagged", remote=crossing.remote.name, guid=crossing.guid)
        write(crossing, flag=flag)


def _act_on_terms(crossing: Crossing, terms: Terms, claim: str) -> str:
    """Flag, repeat, review or decide a crossing that the remote reports as claimed. Returns a name for the counts."""
    before = Terms.of(crossing)
    if crossing.decided_at and terms != before:
        # It gets no verdict, because the remote could apply our earlier "ok" to the new terms.
        _flag(crossing, gettext_noop("Offered again on other terms: {why}.", why=terms))
        _delay_repeat(crossing)
        return "flagged"
    if crossing.message is not None and crossing.verdict is not None:
        actions.send_again(crossing.message, bytes(crossing.verdict))
        _delay_repeat(crossing)
        return "repeated"

    locks.guid("crossing", crossing.guid)
    write(crossing, **vars(terms), claim=claim, claimed_at=clock.now(), flag="")
    if crossing.approved and terms != before:
        write(crossing, approved=False, held_for=ReviewReason.TERMS)
        _flag(crossing, gettext_noop("Approved as a {what}, and then claimed as a {why}.", what=before, why=terms))
    if terms.kind not in {BUYIN, CASHOUT}:
        decide(crossing, refusal="unknown_kind")
    elif terms.cents is None:
        decide(crossing, refusal="invalid_amount")
    elif record_original(crossing) or _needs_approval(crossing, terms.cents):
        write(crossing, state=State.REVIEW)
        log.warning("escrow.crossing_to_review", remote=crossing.remote.name, guid=crossing.guid)
    else:
        decide(crossing)
    return str(crossing.state)


def original_of(crossing: Crossing, *, paused_is_polled: bool = False) -> Crossing | None:
    """The crossing of another remote that this one most likely duplicates."""
    found = duplicates.originals(crossing, options().remotes, paused_is_polled=paused_is_polled)
    terms = Terms.of(crossing)
    return max(found, key=lambda other: (Terms.of(other) == terms, other.state == State.SETTLED), default=None)


def record_original(crossing: Crossing) -> bool:
    """Record an original that staff have not been shown, which ends any approval. Returns whether there is one."""
    original = original_of(crossing)
    if original is None or original.pk == crossing.original_id:
        return False
    write(crossing, original_id=original.pk, approved=False, held_for=ReviewReason.DUPLICATE)
    return True


def _needs_approval(crossing: Crossing, cents: int) -> bool:
    """Record why it needs an approval, if it does. Returns whether it needs one."""
    if crossing.approved or crossing.held_for:
        return not crossing.approved
    above = options().review_above
    if above is not None and to_units(cents) > above:
        write(crossing, held_for=ReviewReason.AMOUNT)
    elif exceeds_exposure(crossing):
        write(crossing, held_for=ReviewReason.EXPOSURE)
    return bool(crossing.held_for)


def why_held(crossing: Crossing) -> str:
    """Why it went to review, in the active language. The limit then in force is not stored, and may have changed."""
    if crossing.held_for != ReviewReason.AMOUNT or crossing.cents is None:
        return crossing.get_held_for_display()
    amount, limit = to_units(crossing.cents), options().review_above
    if limit is None:
        text = gettext_noop(
            "It was above the review limit when it was held. Its amount is {amount}, and there is no limit now."
        )
    elif amount <= limit:
        text = gettext_noop(
            "It was above the review limit when it was held. Its amount is {amount}, and the limit is now {limit}."
        )
    else:
        text = gettext_noop("Its amount of {amount} is above the review limit of {limit}.")
    return translated(text.format(amount=amount, limit=limit))


def exposure(remote: Remote) -> int:
    """In cents. Remotes at the same origin that are no longer polled count too, since they may be its old names."""
    total = 0
    for pk, cents in accounts.chips().items():
        if pk == remote.pk:
            total -= cents
        elif cents < 0:
            other = Remote.objects.get(pk=pk)
            if other.name not in options().remotes or other.is_withdrawn:
                total -= cents * (duplicates.origin_of(other) == duplicates.origin_of(remote))
    return total


def exceeds_exposure(crossing: Crossing) -> bool:
    limit = options().max_exposure
    if crossing.kind != CASHOUT or limit is None:
        return False
    return to_units(exposure(crossing.remote) + (crossing.cents or 0)) > limit


def same_original(crossing: Crossing) -> Crossing | None:
    """Its original, if that has the same terms. Declining the crossing then repeats the original's verdict."""
    original = crossing.original
    return original if original and Terms.of(original) == Terms.of(crossing) else None


def book_of(remote: Remote) -> ledger.Book:
    return ledger.Book(remote=remote, purpose=Account.Purpose.CHIPS)


def decide(crossing: Crossing, *, refusal: str = "") -> None:
    """Move the money unless it is refused, and store and queue the verdict. Its guid is locked."""
    transfer = None
    if not refusal:
        change = (crossing.cents or 0) * (-1 if crossing.kind == BUYIN else 1)
        floor = to_cents(options().buyin_floor)
        try:
            transfer = book_of(crossing.remote).post(
                crossing.account_name, change, crossing.guid, reason=crossing.kind, floor=floor
            )
        except InsufficientFunds:
            refusal = "insufficient_funds"
        except InvalidTransfer:
            refusal = "invalid_amount"
        except UnknownAccount as error:
            refusal = "unknown_account"
            _flag(crossing, gettext_noop("{error} It was refused, and no money has moved.", error=error))

    cents = 0
    with contextlib.suppress(UnknownAccount):
        cents = exact_cents(transfer.balance_after) if transfer else wallets.cents_of(crossing.account_name)
    members: dict[str, Any] = {"guid": crossing.guid, "ok": not refusal} | ({"reason": refusal} if refusal else {})
    verdict = wire.dumps(members | {"balance_after": to_units(cents) if cents % 100 else cents // 100}).encode()
    state = State.REFUSED if refusal else State.SETTLED
    answer(crossing, verdict, state=state, reason=refusal, transfer_id=transfer and transfer.pk)
    announce(signals.crossing_decided, Crossing, crossing=crossing)


def answer(crossing: Crossing, verdict: bytes, **decision: Any) -> None:
    """Store a decision, and queue its verdict as a message."""
    remote = crossing.remote
    draft = emitting.draft(options().settled_path, verdict, key=crossing.guid)
    draft.priority = emitting.MAX_PRIORITY + 1
    [message] = storing.store(remote, [draft], namespace=VERDICTS)
    write(crossing, **decision, verdict=verdict, message_id=message.pk, **duplicates.decided_now(remote))
    if remote.is_down:
        # It has just answered a claim, so the verdict need not wait for the breaker's next probe.
        transaction.on_commit(lambda: probe_now(remote), robust=True)
