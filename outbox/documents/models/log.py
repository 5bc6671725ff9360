"""Documents and their envelopes. Whoever changes either holds the document's row lock."""

import unicodedata
import uuid
from typing import Any, ClassVar, Self

from django.db import models
from django.db.models import F, Q
from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from outbox.core.leases import WORRYING_ATTEMPTS, Changes, Owed, OwedQuerySet
from outbox.documents.models.peers import Session, Setback
from outbox.documents.protocol import MAX_CHARACTERS, Admit, Answer, Later, Reject, Update, default_id
from outbox.models import Remote
from outbox.remotes.config import MAX_NAME_LENGTH

ACK_TIMEOUT = 600
# How many times the peer may take an envelope without answering it, before the document stalls.
SENDS = 5

DUE = Q(due_at__isnull=False)
STALLED = Q(state="stalled")
# A document whose peer is only away never needs attention. The remote shows as down instead.
_AT_FAULT = Q(setback__in=[each for each in Setback.values if each != Setback.AWAY])
# A closed document still offers our late answers, but staff have done all that they can about it.
FAILING = _AT_FAULT & Q(failures__gte=WORRYING_ATTEMPTS) & ~Q(state="closed")
UNHEALED = Q(repair__due_at__isnull=False, repair__attempts__gte=WORRYING_ATTEMPTS) & ~Q(state="closed")


def folded(title: str) -> str:
    return unicodedata.normalize("NFKC", title).casefold()[:MAX_CHARACTERS]


class DocumentQuerySet(OwedQuerySet["Document"]):
    def owed(self) -> Self:
        """With a proposal, an envelope or an answer that has still to reach the peer, or be answered."""
        # A union, since with OR SQLite would read the whole table.
        due, stalled = (Document.objects.filter(each).values("pk") for each in (DUE, STALLED))
        return self.filter(pk__in=due.union(stalled))

    def needing_attention(self) -> Self:
        """Stalled, or open and failing to send or to heal again and again, but not because the peer is away."""
        troubled, unhealed = (Document.objects.filter(each).values("pk") for each in (STALLED | FAILING, UNHEALED))
        return self.filter(pk__in=troubled.union(unhealed))


class Document(Owed):
    """A log that is shared with one peer.

    While it is proposed, its attempts and due time are those of the proposal. After that, `due_at` is the end of its
    backoff, or else the time at which its envelopes are next due.
    """

    class State(models.TextChoices):
        PROPOSED = "proposed", _("Proposed")
        ACTIVE = "active", _("Active")
        STALLED = "stalled", _("Stalled")
        DECLINED = "declined", _("Declined")
        CLOSED = "closed", _("Closed")

    uid = models.UUIDField(_("id"), default=uuid.uuid4, unique=True, editable=False)
    title = models.CharField(_("title"), max_length=MAX_CHARACTERS)
    # The admin searches this, because SQLite ignores letter case only in ASCII.
    folded_title = models.CharField(max_length=MAX_CHARACTERS, editable=False)
    peer = models.ForeignKey(Remote, models.PROTECT, related_name="documents", db_index=False, verbose_name=_("peer"))
    # Our NODE when it began. The peer knows it by that name, so it keeps it when the setting changes.
    node = models.CharField(_("our name"), max_length=MAX_NAME_LENGTH, editable=False)
    # The peer's NODE for this document, which is in signatures and hashes, so renaming the remote leaves it.
    # It can change until our proposal is first sent.
    peer_node = models.CharField(_("the peer's name"), max_length=MAX_NAME_LENGTH, editable=False)
    proposed_here = models.BooleanField(_("proposed here"), editable=False)
    # The peer's proof that it proposed or admitted this, which we keep in case it is restored from a backup.
    proof = models.TextField(blank=True, editable=False)
    ack_timeout = models.PositiveIntegerField(_("seconds to wait for an answer"), default=ACK_TIMEOUT)
    hinted_session = models.ForeignKey(Session, models.SET_NULL, related_name="+", null=True, editable=False)

    state = models.CharField(_("state"), max_length=16, choices=State, editable=False)
    # Why it was declined, stalled or closed.
    reason = models.TextField(_("reason"), blank=True, editable=False)
    created_at = models.DateTimeField(_("created"), default=timezone.now, db_index=True, editable=False)
    changed_at = models.DateTimeField(_("in this state since"), default=timezone.now, editable=False)
    # Its last setback, and how many there have been in a row. Empty unless it is backing off.
    setback = models.CharField(_("setback"), max_length=16, choices=Setback, blank=True, editable=False)
    setback_at = models.DateTimeField(null=True, editable=False)
    failures = models.PositiveIntegerField(default=0, editable=False)

    # Not stored: the rows that have been chosen for the visit that leases this instance.
    chosen_rows: "list[Document | Envelope]"

    objects: ClassVar[DocumentQuerySet] = DocumentQuerySet.as_manager()  # type: ignore[assignment]

    class Meta:
        verbose_name = _("document")
        verbose_name_plural = _("documents")
        default_permissions = ["view"]
        permissions = [
            ("resume_document", "Can resume document"),
            ("retry_document", "Can retry document"),
            ("close_document", "Can close document"),
        ]
        indexes = [
            models.Index(name="outbox_document_due", fields=["peer", "due_at", "id"], condition=DUE),
            models.Index(name="outbox_document_peer", fields=["peer", "node", "setback"]),
            models.Index(name="outbox_document_peer_node", fields=["peer", "peer_node"]),
            models.Index(name="outbox_document_state", fields=["state", "id"]),
            models.Index(name="outbox_document_setback", fields=["setback", "id"]),
            models.Index(name="outbox_document_folded_title", fields=["folded_title"]),
        ]
        constraints = [
            models.CheckConstraint(
                name="outbox_document_known_state",
                condition=Q(state="proposed") & DUE | Q(state__in=["active", "stalled", "declined", "closed"]),
            )
        ]

    def __str__(self) -> str:
        return self.title

    def save(self, **options: Any) -> None:
        self.folded_title = folded(self.title)
        super().save(**options)

    @property
    def is_over(self) -> bool:
        return self.state in {self.State.DECLINED, self.State.CLOSED}

    @property
    def is_unsent(self) -> bool:
        """Whether the peer cannot have seen its proposal yet."""
        return self.state == self.State.PROPOSED and not self.attempts

    def claim_changes(self) -> Changes:
        return super().claim_changes() if self.state == self.State.PROPOSED else {}


class EnvelopeQuerySet(models.QuerySet["Envelope"]):
    def owed(self) -> Self:
        """Our unanswered envelopes, and the peer's envelopes whose late answer we have not delivered."""
        return self.filter(DUE)

    def pending(self) -> Self:
        """Our unanswered envelopes in active documents."""
        return self.filter(DUE, direction="out", document__state="active")

    def undecided(self) -> Self:
        """The peer's envelopes that the gate has answered with Later()."""
        return self.filter(state="undecided")

    def needing_attention(self) -> Self:
        """Those that have stalled their document, or that keep it failing."""
        stalling = Q(line="awaiting", sends__gte=F("send_limit"), document__in=Document.objects.filter(STALLED))
        return self.filter(DUE, stalling | ~Q(last_error="") & Q(document__in=Document.objects.filter(FAILING)))


class Envelope(models.Model):
    """One update, from either side.

    While it is owed (ours, or our answer to the peer's), `line` names its queue: *ready*, or *awaiting* an answer.
    The lease and the backoff are its document's.
    """

    class Direction(models.TextChoices):
        OUT = "out", _("Ours")
        IN = "in", _("The peer's")

    class State(models.TextChoices):
        PENDING = "pending", _("Pending")
        UNDECIDED = "undecided", _("Undecided")
        ADMITTED = "admitted", _("Admitted")
        REJECTED = "rejected", _("Rejected")
        ABANDONED = "abandoned", _("Abandoned")

    class Queue(models.TextChoices):
        READY = "ready"
        AWAITING = "awaiting"

    document = models.ForeignKey(
        Document, models.PROTECT, related_name="envelopes", db_index=False, verbose_name=_("document")
    )
    direction = models.CharField(_("whose"), max_length=16, choices=Direction)
    sender = models.CharField(_("sender"), max_length=MAX_NAME_LENGTH)
    position = models.PositiveBigIntegerField(_("position"))
    previous = models.CharField(_("previous hash"), max_length=64, blank=True)
    hash = models.CharField(_("hash"), max_length=64)
    created_at = models.DateTimeField(_("created"), default=timezone.now, db_index=True)

    state = models.CharField(_("state"), max_length=16, choices=State)
    reason = models.CharField(_("reason"), max_length=MAX_CHARACTERS, blank=True)
    answered_at = models.DateTimeField(_("answered"), null=True)

    line = models.CharField(max_length=16, choices=Queue, blank=True)
    due_at = models.DateTimeField(_("due"), null=True)
    # Requests that were made for it, and those of them that the peer took.
    attempts = models.PositiveIntegerField(_("attempts"), default=0)
    sends = models.PositiveIntegerField(_("sends"), default=0)
    send_limit = models.PositiveIntegerField(default=SENDS)
    tried_at = models.DateTimeField(_("last tried"), null=True)
    last_error = models.TextField(_("last error"), blank=True)

    update = models.BinaryField(_("update"))
    # The sender's id, which does not change when healing moves the envelope. A peer on version 0.1 sends none.
    uid = models.CharField(max_length=32, blank=True)
    # The peer's proof that it wrote this or, for one of ours, that it gave this answer.
    proof = models.TextField(blank=True)
    # Rises in the order in which the document's updates joined its log. It is the cursor of `updates`.
    sequence = models.PositiveBigIntegerField(null=True)

    objects: ClassVar[EnvelopeQuerySet] = EnvelopeQuerySet.as_manager()  # type: ignore[assignment]

    class Meta:
        verbose_name = _("envelope")
        verbose_name_plural = _("envelopes")
        default_permissions = ["view"]
        permissions = [("decide_envelope", "Can admit or reject envelope")]
        indexes = [
            models.Index(
                name="outbox_envelope_line", fields=["document", "direction", "line", "position"], condition=DUE
            ),
            models.Index(name="outbox_envelope_awaiting", fields=["document", "due_at"], condition=Q(line="awaiting")),
            models.Index(name="outbox_envelope_log", fields=["document", "id"]),
            models.Index(name="outbox_envelope_sequence", fields=["document", "sequence"]),
            models.Index(name="outbox_envelope_state", fields=["state", "id"]),
            models.Index(name="outbox_envelope_hash", fields=["hash"]),
        ]
        constraints = [
            models.UniqueConstraint(name="outbox_envelope_chain", fields=["document", "direction", "position"]),
            models.CheckConstraint(
                name="outbox_envelope_linked",
                condition=Q(position=1, previous="") | Q(position__gt=1) & ~Q(previous=""),
            ),
            models.CheckConstraint(
                name="outbox_envelope_answer",
                condition=Q(state__in=["admitted", "rejected"], answered_at__isnull=False)
                | Q(state__in=["pending", "undecided", "abandoned"], answered_at__isnull=True),
            ),
            models.CheckConstraint(
                name="outbox_envelope_owed",
                condition=DUE & Q(direction="out", state="pending", line__in=["ready", "awaiting"])
                | DUE & Q(direction="in", answered_at__isnull=False, line="ready")
                | Q(due_at__isnull=True, line="") & ~Q(state="pending"),
            ),
        ]

    def __str__(self) -> str:
        return f"{self.sender} #{self.position}"

    @property
    def is_ours(self) -> bool:
        return self.direction == self.Direction.OUT

    def matches(self, update: Update) -> bool:
        """The same bytes, published again after a restore, have the same hash and another id."""
        return self.hash == update.hash and (not self.uid or update.id in {"", self.uid, default_id(self.hash)})

    @property
    def answer(self) -> Answer:
        if self.state == self.State.ADMITTED:
            return Admit()
        return Reject(self.reason) if self.state == self.State.REJECTED else Later()
