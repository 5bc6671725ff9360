"""What remotes offer us, and where we poll for it."""

import json
from datetime import datetime
from decimal import Decimal
from typing import ClassVar, Self

from django.db import models
from django.db.models import Q, Value
from django.db.models.functions import Lower
from django.db.models.lookups import Exact
from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from escrow.models.ledger import Transfer
from escrow.values import MAX_NAME_LENGTH, to_units
from outbox.core.english import translated
from outbox.core.leases import Changes, Leased, LeasedQuerySet, Owed, OwedQuerySet
from outbox.core.outcomes import Outcome
from outbox.core.text import storable
from outbox.models import Message, Remote
from outbox.transport.urls import MAX_LENGTH, without_query

VERDICTS = "escrow"
BUYIN, CASHOUT = "buyin", "cashout"
# From this many attempts a row counts as failing even with no error, since it may be killing its worker.
SUSPECT_ATTEMPTS = 3
_FAILING = ~Q(last_error="") | Q(attempts__gte=SUSPECT_ATTEMPTS)
_FLAGGED = ~Q(flag="")


class Feed(Leased):
    """A path of a remote that we poll, and how the last poll went."""

    remote = models.ForeignKey(Remote, models.PROTECT, related_name="+", verbose_name=_("remote"))
    path = models.CharField(_("path"), max_length=MAX_LENGTH, blank=True)
    polled_at = models.DateTimeField(_("last polled"), null=True)
    last_error = models.TextField(_("last error"), blank=True)
    # The last poll got a 404, which is no error for a path that the remote need not have.
    is_missing = models.BooleanField(default=False, db_default=False)

    objects: ClassVar[LeasedQuerySet["Feed"]] = LeasedQuerySet.as_manager()  # type: ignore[assignment]

    class Meta:
        verbose_name = _("poll")
        verbose_name_plural = _("polls")
        default_permissions = ["view"]
        constraints = [models.UniqueConstraint(name="escrow_feed_one", fields=["remote", "path"])]

    def __str__(self) -> str:
        return f"{self.remote} {without_query(self.path)}"


class BadRow(models.Model):
    """A listed row that could not be used, stored once however often it is offered."""

    feed = models.ForeignKey(Feed, models.PROTECT, related_name="bad_rows", verbose_name=_("poll"), db_index=False)
    digest = models.CharField(max_length=64)
    text = models.TextField(_("row"))
    problem = models.TextField(_("problem"))
    seen_at = models.DateTimeField(_("first seen"), default=timezone.now)
    dismissed = models.BooleanField(_("dismissed"), default=False)

    class Meta:
        verbose_name = _("bad row")
        verbose_name_plural = _("bad rows")
        default_permissions = ["view"]
        constraints = [models.UniqueConstraint(name="escrow_badrow_once", fields=["feed", "digest"])]

    def __str__(self) -> str:
        return translated(self.problem)

    translate_label = staticmethod(translated)


class Offered(Owed):
    """A remote's row, unique by its guid. It has a due time only while we have a request to make about it."""

    remote = models.ForeignKey(
        Remote, models.PROTECT, related_name="%(class)ss", verbose_name=_("remote"), db_index=False
    )
    guid = models.CharField(_("guid"), max_length=MAX_NAME_LENGTH)
    # The polled copy, as JSON.
    offer = models.TextField(_("offer"))
    offered_at = models.DateTimeField(_("first offered"), default=timezone.now)
    # The start of the last poll that listed it. It is updated only while the row could be withdrawn.
    listed_at = models.DateTimeField(null=True)
    # Offers are ignored until then, which limits how often the row is tried.
    rest_until = models.DateTimeField(null=True)
    decided_at = models.DateTimeField(_("decided"), null=True)
    # The remote's scheme, host and port when it was decided. Its name may since have been given to another service.
    decided_origin = models.TextField(blank=True, default="", db_default="")
    # The bytes that the remote is told, however often it asks.
    verdict = models.BinaryField(_("verdict"), null=True)
    # Staff have approved it on its present terms.
    approved = models.BooleanField(_("approved"), default=False)

    class Meta:
        abstract = True


def in_any_case(field: str, text: str) -> Q:
    """Unlike `iexact`, it uses the index of the field's lower case."""
    return Q(Exact(Lower(field), Lower(Value(text))))


def _list_indexes(table: str) -> list[models.Index]:
    """For the admin's list, newest first, under each of its filters."""
    filters = {"offered": [], "remote": ["remote"], "by_state": ["state"], "by_both": ["state", "remote"]}
    return [models.Index(name=f"{table}_{name}", fields=[*each, "offered_at", "id"]) for name, each in filters.items()]


def _original_index(table: str) -> models.Index:
    """Without it, checking the foreign key would read the whole table for each row that is deleted."""
    return models.Index(name=f"{table}_original", fields=["original"], condition=Q(original__isnull=False))


class CrossingQuerySet(OwedQuerySet["Crossing"]):
    def owed(self) -> Self:
        """Undecided, or decided and not yet heard by the remote."""
        return self._any(Q(state__in=["offered", "review", "approved"]), Q(message__in=_owed_verdicts()))

    def needing_attention(self) -> Self:
        """In review, flagged or failing, or with a verdict that is parked or has moved money and is undelivered."""
        return self._any(
            Q(state="review"),
            _FLAGGED,
            Q(state__in=["offered", "approved"]) & _FAILING,
            Q(message__in=_owed_verdicts(), transfer__isnull=False),
            Q(message__in=_owed_verdicts().needing_attention()),
        )

    def _any(self, *conditions: Q) -> Self:
        # A union, since one WHERE with OR would read the whole table.
        first, *rest = (Crossing.objects.filter(condition).values("pk") for condition in conditions)
        return self.filter(pk__in=first.union(*rest))


def _owed_verdicts() -> OwedQuerySet[Message]:
    return Message.objects.owed().filter(namespace=VERDICTS)


class Crossing(Offered):
    """Money that crosses between an account and a remote's chips."""

    class State(models.TextChoices):
        OFFERED = "offered", _("Offered")
        REVIEW = "review", _("To review")
        APPROVED = "approved", _("Approved")
        SETTLED = "settled", _("Settled")
        REFUSED = "refused", _("Refused")
        # Another remote's crossing had decided it. We moved nothing more, and repeated that verdict.
        DUPLICATE = "duplicate", _("Duplicate")
        # The remote had decided it already, or no longer has it. We moved nothing.
        CLOSED = "closed", _("Closed by the remote")

    class ReviewReason(models.TextChoices):
        AMOUNT = "amount", _("It is above REVIEW_ABOVE.")
        EXPOSURE = "exposure", _("It would take the remote's cash-outs more than MAX_EXPOSURE above its buy-ins.")
        TERMS = "terms", _("Its terms changed after it was approved.")
        DUPLICATE = "duplicate", _("Its guid was decided under another remote.")

    state = models.CharField(_("state"), max_length=16, choices=State, default=State.OFFERED)
    # Why it went to review. From then on, only staff can let it move money.
    held_for = models.CharField(max_length=16, choices=ReviewReason, blank=True)
    # A crossing with the same guid that was decided under another remote, which may be the same service.
    original = models.ForeignKey("self", models.PROTECT, null=True, related_name="+", db_index=False)
    # It is offered, and waits for its claim in its account's order. See escrow/queues.py.
    queued = models.BooleanField(default=False)
    # Its terms. Until a claim has been answered there are only the polled account and kind, which order our claims.
    account_name = models.CharField(_("account"), max_length=MAX_NAME_LENGTH, blank=True)
    kind = models.CharField(_("kind"), max_length=MAX_NAME_LENGTH, blank=True)
    cents = models.BigIntegerField(null=True)
    # The claim's reply, as JSON.
    claim = models.TextField(_("claim"), blank=True)
    claimed_at = models.DateTimeField(_("claimed"), null=True)

    reason = models.CharField(_("reason"), max_length=32, blank=True)
    transfer = models.OneToOneField(Transfer, models.PROTECT, null=True, verbose_name=_("transfer"))
    message = models.OneToOneField(Message, models.PROTECT, null=True, related_name="+", verbose_name=_("message"))
    repeats = models.PositiveIntegerField(_("times offered again"), default=0)
    # Why staff should look, until they dismiss it.
    flag = models.TextField(_("flag"), blank=True)

    objects: ClassVar[CrossingQuerySet] = CrossingQuerySet.as_manager()  # type: ignore[assignment]

    class Meta:
        verbose_name = _("crossing")
        verbose_name_plural = _("crossings")
        default_permissions = ["view"]
        permissions = [
            (
                "review_crossing",
                "Can review crossings, their verdicts and flags, and bad rows",
            )
        ]
        indexes = [
            models.Index(name="escrow_crossing_due", fields=["remote", "due_at"], condition=Q(due_at__isnull=False)),
            models.Index(name="escrow_crossing_state", fields=["state", "remote", "account_name", "id"]),
            # Not partial: versions of Django spell a boolean condition differently, and SQLite then ignores the index.
            models.Index(name="escrow_crossing_queued", fields=["queued", "remote", "account_name", "id"]),
            models.Index(name="escrow_crossing_flagged", fields=["id"], condition=_FLAGGED),
            models.Index(name="escrow_crossing_account", fields=["account_name"]),
            models.Index(Lower("guid"), name="escrow_crossing_any_case"),
            _original_index("escrow_crossing"),
            *_list_indexes("escrow_crossing"),
        ]
        constraints = [
            models.UniqueConstraint(name="escrow_crossing_once", fields=["guid", "remote"]),
            models.CheckConstraint(
                name="escrow_crossing_decided_whole",
                condition=Q(
                    state__in=["offered", "review", "approved", "closed"],
                    decided_at__isnull=True,
                    verdict__isnull=True,
                    message__isnull=True,
                    transfer__isnull=True,
                )
                | Q(decided_at__isnull=False, verdict__isnull=False, message__isnull=False)
                & (
                    Q(state="settled", transfer__isnull=False)
                    | Q(state="refused", transfer__isnull=True)
                    | Q(state="duplicate", transfer__isnull=True, original__isnull=False)
                ),
            ),
        ]

    def __str__(self) -> str:
        return self.guid

    @property
    def amount(self) -> Decimal | None:
        return None if self.cents is None else to_units(self.cents)

    @property
    def is_duplicate(self) -> bool:
        return self.state == self.State.DUPLICATE

    def outcome_changes(self, outcome: Outcome, now: datetime) -> Changes:
        return super().outcome_changes(outcome, now) | {"queued": False}


class OrderQuerySet(OwedQuerySet["Order"]):
    def owed(self) -> Self:
        """Undecided, or decided and not yet heard by the remote."""
        return self.filter(state__in=["offered", "review", "decided"])

    def needing_attention(self) -> Self:
        """It waits for review, its handler is raising, or its verdict is not getting through."""
        return self.owed().filter(_FAILING | Q(state="review"))

    def retryable(self) -> Self:
        """Backing off after its handler raised, or after its verdict did not get through."""
        return self.filter(_FAILING, state__in=["offered", "decided"]).not_in_flight()


class Order(Offered):
    """Something that a remote asks a handler of ours to do, and charge for."""

    class State(models.TextChoices):
        OFFERED = "offered", _("Offered")
        REVIEW = "review", _("To review")
        DECIDED = "decided", _("Decided")
        ANSWERED = "answered", _("Answered")
        # The remote stopped offering it before it was decided.
        CLOSED = "closed", _("Closed by the remote")

    feed = models.ForeignKey(Feed, models.PROTECT, related_name="orders", verbose_name=_("poll"), db_index=False)
    state = models.CharField(_("state"), max_length=16, choices=State, default=State.OFFERED)
    # An order with the same guid that was decided under another remote, which may be the same service.
    original = models.ForeignKey("self", models.PROTECT, null=True, related_name="+", db_index=False)
    # As the offer names them, for staff to search by.
    buyer = models.CharField(_("buyer"), max_length=MAX_NAME_LENGTH, blank=True, db_default="", default="")
    # The handler's verdict.
    accepted = models.BooleanField(_("accepted"), null=True)
    status = models.CharField(_("status"), max_length=MAX_NAME_LENGTH, blank=True)

    objects: ClassVar[OrderQuerySet] = OrderQuerySet.as_manager()  # type: ignore[assignment]

    class Meta:
        verbose_name = _("order")
        verbose_name_plural = _("orders")
        default_permissions = ["view"]
        permissions = [("retry_order", "Can retry order")]
        indexes = [
            models.Index(name="escrow_order_due", fields=["remote", "due_at"], condition=Q(due_at__isnull=False)),
            models.Index(Lower("guid"), name="escrow_order_any_case"),
            models.Index(Lower("buyer"), name="escrow_order_buyer"),
            models.Index(name="escrow_order_by_outcome", fields=["accepted", "offered_at", "id"]),
            models.Index(name="escrow_order_remote_outcome", fields=["accepted", "remote", "offered_at", "id"]),
            _original_index("escrow_order"),
            *_list_indexes("escrow_order"),
        ]
        constraints = [
            models.UniqueConstraint(name="escrow_order_once", fields=["guid", "remote"]),
            models.CheckConstraint(
                name="escrow_order_decided_whole",
                condition=Q(
                    state__in=["offered", "review", "closed"],
                    decided_at__isnull=True,
                    verdict__isnull=True,
                    accepted__isnull=True,
                )
                | Q(
                    state__in=["decided", "answered"],
                    decided_at__isnull=False,
                    verdict__isnull=False,
                    accepted__isnull=False,
                ),
            ),
        ]

    def __str__(self) -> str:
        return self.guid

    @property
    def detail(self) -> str:
        """What the remote is told beside the status."""
        try:
            return storable(str(json.loads(bytes(self.verdict or b""))["detail"]))
        except (KeyError, TypeError, ValueError):
            return ""

    @property
    def is_duplicate(self) -> bool:
        """Staff declined it, so its verdict is that of its original and its handler never ran."""
        return bool(self.decided_at and not self.approved and self.original and self.original.status == self.status)
