"""The monitoring panel for module decisions. There is one row for each module, so nothing is trimmed."""

from django.db.models import QuerySet
from django.utils.translation import gettext_lazy as _

from capabilities import registry
from capabilities.models import DriftCheck, ModuleDecision
from capabilities.options import options
from outbox.monitoring.panels import Lookup, Panel, Trouble, retrying


def _failing_checks() -> QuerySet[DriftCheck]:
    return DriftCheck.objects.none() if registry.why_blocked() else DriftCheck.objects.exclude(last_error="")


MODULES = Panel(
    name="modules",
    title=_("Module decisions"),
    model=ModuleDecision,
    owed=ModuleDecision.objects.owed,
    remote=None,
    remote_name=lambda: options().registry,
    retrying=retrying(ModuleDecision.objects.owed),
    since="owed_from",
    lookups=[Lookup(ModuleDecision, indexed=["slug"])],
    troubles=[
        Trouble(
            name="failing",
            title=_("Failing projections"),
            rows=ModuleDecision.objects.needing_attention,
            remote=None,
            since="owed_from",
            why=lambda decision: decision.why,
            advice=_("The registry does not have these decisions. Fix the cause, then retry or wait up to an hour."),
        ),
        Trouble(
            name="unchecked",
            title=_("Failing drift checks"),
            rows=_failing_checks,
            remote=None,
            since="tried_at",
            advice=_("Until the registry's list can be read, differences from our decisions are not found."),
        ),
    ],
)

PANELS = (MODULES,)
