import hashlib
from typing import Any, ClassVar, Self

import rfc8785
from django.db import models
from django.db.models import Q
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from capabilities.catalogue import MAX_SLUG_LENGTH, MAX_VERSION_LENGTH
from outbox.core import clock
from outbox.core.english import gettext_noop, translated
from outbox.core.leases import WORRYING_ATTEMPTS, Changes, Owed, OwedQuerySet
from outbox.engine import reasons

__all__ = ["ModuleDecision"]

# Stored in place of a digest when the registry may have any of several terms, or terms that we do not know.
MIXED = "*"


def merged(*terms: str) -> str:
    """One value for all of these digests: empty for none, the digest if they agree, and otherwise MIXED."""
    distinct = set(terms) - {""}
    return MIXED if len(distinct) > 1 else "".join(distinct)


class ModuleDecisionQuerySet(OwedQuerySet["ModuleDecision"]):
    def owed(self) -> Self:
        return self.filter(due_at__isnull=False)

    def needing_attention(self) -> Self:
        return self.owed().filter(Q(state=ModuleDecision.State.FAILED) | Q(attempts__gte=WORRYING_ATTEMPTS))


class ModuleDecision(Owed):
    """The latest decision on one module, and the state of its projection to the registry."""

    class State(models.TextChoices):
        PENDING = "pending", _("Pending")
        APPLIED = "applied", _("Applied")
        FAILED = "failed", _("Failed")

    slug = models.CharField(_("module"), max_length=MAX_SLUG_LENGTH, unique=True)
    version = models.CharField(_("version"), max_length=MAX_VERSION_LENGTH)
    enabled = models.BooleanField(_("enabled"))
    config = models.JSONField(_("config"), default=dict)
    generation = models.PositiveIntegerField(_("generation"), default=1)
    enabled_at = models.DateTimeField(_("last enabled"))
    enabled_by = models.CharField(_("last enabled by"), max_length=255)
    disabled_at = models.DateTimeField(_("last disabled"), null=True)
    disabled_by = models.CharField(_("last disabled by"), max_length=255, blank=True)
    reason = models.TextField(_("why it was last disabled"), blank=True)

    state = models.CharField(_("projection"), max_length=16, choices=State, default=State.PENDING)
    # When the registry first became out of date with this row.
    owed_from = models.DateTimeField(_("owed since"), null=True)
    applied_at = models.DateTimeField(_("applied"), null=True)
    # A registry does not report a module's config, so we track two digests: the terms that it may have now,
    # and the terms of unanswered enables, which may still arrive.
    held_terms = models.CharField(max_length=64, blank=True, editable=False)
    stray_terms = models.CharField(max_length=64, blank=True, editable=False)
    # The time of the last request whose outcome is unknown. A drift check that runs an hour later clears it.
    unanswered_at = models.DateTimeField(null=True, editable=False)

    objects: ClassVar[ModuleDecisionQuerySet] = ModuleDecisionQuerySet.as_manager()  # type: ignore[assignment]

    class Meta:
        verbose_name = _("module")
        verbose_name_plural = _("modules")
        default_permissions = ["view"]
        permissions = [
            ("enable_module", "Can enable module"),
            ("disable_module", "Can disable module"),
            ("retry_module", "Can retry a projection and check for drift"),
        ]
        indexes = [models.Index(name="capabilities_decision_due", fields=["due_at"], condition=Q(due_at__isnull=False))]
        constraints = [
            models.CheckConstraint(name="capabilities_decision_generation", condition=Q(generation__gte=1)),
            models.CheckConstraint(
                name="capabilities_decision_owed_until_applied",
                condition=Q(state="applied", due_at__isnull=True, lease__isnull=True, applied_at__isnull=False)
                | Q(state__in=["pending", "failed"], due_at__isnull=False, applied_at__isnull=True),
            ),
        ]

    def __str__(self) -> str:
        return self.slug

    @property
    def terms(self) -> str:
        """A digest of the version and the config."""
        return hashlib.sha256(rfc8785.dumps([self.version, self.config])).hexdigest()

    @property
    def why(self) -> str:
        """Why the registry does not have this decision yet, in a sentence; empty once it has."""
        sentence, error = reasons.of_row(self)[0], translated(self.last_error.rstrip("."))
        if self.state == self.State.FAILED and error not in sentence and not self.is_in_flight:
            return gettext("Its last attempt failed: %(error)s. %(why)s") % {"error": error, "why": sentence}
        return sentence

    def restart_changes(self) -> Changes:
        """The changes that restart its projection. A request in flight keeps its lease, so the next waits for it."""
        now = clock.now()
        return {
            "state": self.State.PENDING,
            "attempts": 0,
            "last_error": "",
            "applied_at": None,
            "owed_from": self.owed_from or now,
            "due_at": self.due_at if self.is_in_flight else now,
        }

    def write(self, **changes: Any) -> None:
        """Change this locked row."""
        vars(self).update(changes)
        self.save(update_fields=list(changes))


class DriftCheck(Owed):
    """The one row that says when the registry's list is next compared with our decisions."""

    id = models.PositiveSmallIntegerField(primary_key=True, default=1)
    checked_at = models.DateTimeField(_("last compared"), null=True)
    # How each module differed at that check, by slug. None if there has been no check, or an older release made it.
    found = models.JSONField(_("found"), null=True, editable=False)

    objects: ClassVar[OwedQuerySet["DriftCheck"]] = OwedQuerySet.as_manager()  # type: ignore[assignment]

    class Meta:
        verbose_name = _("drift check")
        verbose_name_plural = _("drift checks")
        default_permissions = ["view"]
        constraints = [models.CheckConstraint(name="capabilities_driftcheck_one", condition=Q(id=1))]

    def __str__(self) -> str:
        return translated(gettext_noop("of the registry"))

    translate_label = staticmethod(translated)
