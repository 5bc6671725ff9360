"""The attempt log and the audit log, shared by every kind of work.

Both name their subject by model label and primary key, so they need neither contenttypes nor a user model.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from typing import Any, ClassVar, Self, TypeVar

from django.apps import apps
from django.core.serializers.json import DjangoJSONEncoder
from django.db import models
from django.utils import timezone
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from outbox.core import sql
from outbox.core.append_only import AppendOnly, refuse
from outbox.core.english import in_english
from outbox.core.log import correlation_id
from outbox.core.outcomes import Outcome
from outbox.core.text import storable
from outbox.errors import InvalidArgument
from outbox.models.remote import Remote
from outbox.models.tally import Tally
from outbox.transport.reply import Reply

E = TypeVar("E", bound="Entry")
# An attempt's row, outcome and reply. The reply is None if no request is known to have been made.
Logged = tuple[models.Model, Outcome, Reply | None]
FAILED = ~models.Q(outcome="done")
# The audit entries that the admin lists, and the entries that are grouped under one of those.
FIRST, PART = models.Q(part_of=0), models.Q(part_of__gt=0)
# The first line of a logged reply that staff may read and the customer may not.
PRIVATE_REPLY = "[Hidden from the customer, because it may have come from a private address]\n"


class EntryQuerySet(models.QuerySet[E]):
    def about(self, subject: models.Model) -> Self:
        return self.filter(subject_id=subject.pk, subject_type=subject._meta.label_lower)


class Entry(models.Model):
    at = models.DateTimeField(_("time"), default=timezone.now, db_index=True)
    subject_type = models.CharField(_("kind"), max_length=100)
    subject_id = models.BigIntegerField(db_index=True)

    class Meta:
        abstract = True


class Attempt(Entry):
    """One attempt, whether or not it counted against its row's limit."""

    class Result(models.TextChoices):
        DONE = "done", _("Done")
        RETRY = "retry", _("Failed")
        WAIT = "wait", _("Failed, not counted")
        REFUSED = "refused", _("Failed, gave up")

    remote = models.ForeignKey(
        Remote, models.PROTECT, related_name="attempts", verbose_name=_("remote"), db_index=False
    )
    outcome = models.CharField(_("outcome"), max_length=16, choices=Result)
    url = models.TextField(_("URL"), blank=True)
    duration_ms = models.PositiveIntegerField(_("duration (ms)"), null=True)
    status = models.PositiveSmallIntegerField(_("status"), null=True)
    error = models.TextField(_("error"), blank=True)
    reply = models.TextField(_("reply"), blank=True)
    correlation_id = models.CharField(_("correlation id"), max_length=32, blank=True)

    objects: ClassVar[EntryQuerySet["Attempt"]] = EntryQuerySet.as_manager()  # type: ignore[assignment]

    class Meta:
        verbose_name = _("attempt")
        verbose_name_plural = _("attempts")
        default_permissions = ["view"]
        # Not db_index, which on PostgreSQL builds a second index for LIKE.
        indexes = [
            models.Index(name="outbox_attempt_correlation", fields=["correlation_id"]),
            # For the admin's list, newest first, under each of its filters.
            models.Index(name="outbox_attempt_remote", fields=["remote", "at", "id"]),
            models.Index(name="outbox_attempt_failed", fields=["at", "id"], condition=FAILED),
            models.Index(name="outbox_attempt_failed_for", fields=["remote", "at", "id"], condition=FAILED),
            models.Index(name="outbox_attempt_failed_as", fields=["outcome", "at", "id"], condition=FAILED),
        ]

    def __str__(self) -> str:
        return f"{self.get_outcome_display()}, {self.subject_type} {self.subject_id}"

    @classmethod
    def log(cls, tries: Mapping[Remote, Iterable[Logged]], at: datetime) -> None:
        """Add an entry for each attempt of each remote."""
        rows = [
            {
                "remote_id": remote.pk,
                "subject_type": subject._meta.label_lower,
                "subject_id": subject.pk,
                "outcome": outcome.name,
                "error": outcome.error,
                "url": reply.url if reply else "",
                "status": reply and reply.status,
                "reply": _excerpt(remote, reply) if reply else "",
                "duration_ms": reply and round(reply.seconds * 1000),
            }
            for remote, entries in tries.items()
            for subject, outcome, reply in entries
        ]
        if rows:
            sql.insert(cls, {"at": at, "correlation_id": correlation_id.get()}, rows)
            Tally.add(rows, at, customers={remote.pk for remote in tries if remote.is_customers})


def _excerpt(remote: Remote, reply: Reply) -> str:
    is_private = reply.excerpt and remote.is_customers and not reply.is_public
    return PRIVATE_REPLY + reply.excerpt if is_private else reply.excerpt


def translate_label(model: type[models.Model], label: str) -> str:
    """A row's stored name. A model whose names have words of ours says how to translate them."""
    return str(getattr(model, "translate_label", str)(label))


def name_of(actor: object, error: type[InvalidArgument] = InvalidArgument) -> str:
    name = actor.get_username() if hasattr(actor, "get_username") else actor
    if not (isinstance(actor, str) or hasattr(actor, "get_username")) or not str(name).strip():
        raise error(f"The actor must be a user or a name, not {actor!r:.80}.")
    return storable(str(name), 255)


_first_entries: ContextVar[dict[str, int] | None] = ContextVar("first_entries", default=None)


@contextmanager
def audit_together(first_entries: dict[str, int] | None = None) -> Iterator[None]:
    """Make each audit entry that is written meanwhile a part of the first one with the same kind and action.

    The keys of those first entries are kept in `first_entries`, for an action that goes on later.
    """
    known = _first_entries.get() if first_entries is None else first_entries
    token = _first_entries.set({} if known is None else known)
    try:
        yield
    finally:
        _first_entries.reset(token)


class AuditQuerySet(EntryQuerySet["AuditEntry"]):
    update = delete = refuse


class AuditEntry(Entry, AppendOnly):
    """Who changed what, when and why."""

    actor = models.CharField(_("who"), max_length=255)
    # The user's primary key, which survives a change of username. Empty for a command or for code.
    actor_id = models.CharField(max_length=255, blank=True)
    action = models.CharField(_("what"), max_length=64)
    subject_label = models.CharField(_("subject"), max_length=255)
    reason = models.TextField(_("why"), blank=True)
    detail = models.JSONField(_("detail"), default=dict, encoder=DjangoJSONEncoder)
    # The key of the first entry of an action on many rows, under which this one is listed. It is 0 in a first entry.
    part_of = models.BigIntegerField(default=0, db_default=0, editable=False)

    objects: ClassVar[AuditQuerySet] = AuditQuerySet.as_manager()  # type: ignore[assignment]

    class Meta:
        verbose_name = _("audit entry")
        verbose_name_plural = _("audit log")
        default_permissions = ["view"]
        indexes = [
            models.Index(name="outbox_audit_actor", fields=["actor"]),
            models.Index(name="outbox_audit_subject", fields=["subject_label"]),
            models.Index(name="outbox_audit_part_of", fields=["part_of"], condition=PART),
            # For the admin's list, newest first, under each of its filters.
            models.Index(name="outbox_audit_first", fields=["at", "id"], condition=FIRST),
            models.Index(name="outbox_audit_action", fields=["action", "at", "id"], condition=FIRST),
            models.Index(name="outbox_audit_kind", fields=["subject_type", "at", "id"], condition=FIRST),
        ]

    def __str__(self) -> str:
        return f"{self.actor} {self.action_name} {self.subject_name}"

    def save(self, **options: Any) -> None:
        first_entries, name = _first_entries.get(), f"{self.subject_type} {self.action}"
        if first_entries and name in first_entries:
            # The first entry may have been rolled back.
            alike = {"subject_type": self.subject_type, "action": self.action, "actor": self.actor, "part_of": 0}
            is_stored = AuditEntry.objects.filter(pk=first_entries[name], **alike).exists()
            self.part_of = first_entries[name] if is_stored else 0
        super().save(**options)
        if first_entries is not None:
            first_entries[name] = self.part_of or self.pk

    @property
    def action_name(self) -> str:
        return gettext(self.action)

    @property
    def subject_name(self) -> str:
        try:
            return translate_label(apps.get_model(self.subject_type), self.subject_label)
        except (LookupError, ValueError):
            return self.subject_label

    @classmethod
    def of(cls, subject: models.Model, action: str, *, actor: object, reason: str = "", **detail: Any) -> Self:
        """An unsaved entry. `actor` is a user or a name."""
        with in_english():
            label = storable(str(subject), 255)
        return cls(
            subject_type=subject._meta.label_lower,
            subject_id=subject.pk,
            subject_label=label,
            actor=name_of(actor),
            actor_id=str(getattr(actor, "pk", "")),
            action=action,
            reason=storable(reason.strip()),
            detail=detail,
        )


def audit(
    changed: Iterable[tuple[models.Model, Mapping[str, str]]], action: str, *, actor: object, reason: str
) -> None:
    """Add an audit entry for each row of one model, with its detail. Several times quicker than `bulk_create`."""
    if not (pairs := list(changed)):
        return
    first = AuditEntry.of(pairs[0][0], action, actor=actor, reason=reason, **pairs[0][1])
    first.save()
    shared = {name: getattr(first, name) for name in ("at", "subject_type", "actor", "actor_id", "action", "reason")}
    alike = defaultdict(list)
    with in_english():
        for row, detail in pairs[1:]:
            alike[json.dumps(detail)].append({"subject_id": row.pk, "subject_label": storable(str(row), 255)})
    for text, subjects in alike.items():
        sql.insert(AuditEntry, shared | {"detail": text, "part_of": first.part_of or first.pk}, subjects)
