"""What monitoring and retention need to know about webhooks. Deliveries are counted as messages."""

from django.utils.translation import gettext_lazy as _

from outbox.core.english import gettext_noop
from outbox.models import Remote
from outbox.monitoring.panels import Figure, Lookup, Panel, Trouble
from outbox.monitoring.retention import Trimmer
from outbox.webhooks.models import Endpoint, Event, Tenant


def _trim(trimmer: Trimmer) -> None:
    trimmer.update("events", Event.objects.filter(created_at__lt=trimmer.old, body__isnull=False), body=None)
    trimmer.delete("event_keys", Event.objects.filter(created_at__lt=trimmer.forgotten))
    trimmer.delete("tenants", Tenant.objects.filter(counted_from__lt=trimmer.old))


def _in_use(remote: Remote) -> str:
    return (
        gettext_noop("it is a customer's endpoint; delete the endpoint")
        if Endpoint.objects.filter(remote=remote).exists()
        else ""
    )


WEBHOOKS = Panel(
    name="webhooks",
    title=_("Webhook endpoints"),
    model=Endpoint,
    owed=None,
    remote=None,
    troubles=[
        Trouble(
            name="many_failing",
            title=_("Endpoints that began to fail together"),
            rows=lambda: Endpoint.objects.failing().filter(alarming_since__isnull=False).select_related("remote"),
            remote=None,
            since="alarming_since",
            why=lambda endpoint: endpoint.remote.last_error,
            advice=_("The fault may be ours. Check DNS, the firewall, the proxy and any recent change to payloads."),
            alert_after=60,
        )
    ],
    figures=[
        Figure(name="failing", title=_("Failing endpoints"), rows=Endpoint.objects.failing, remote=None),
        Figure(name="disabled", title=_("Disabled endpoints"), rows=Endpoint.objects.disabled, remote=None),
    ],
    lookups=[Lookup(Endpoint, names=["tenant"]), Lookup(Event, names=["key", "tenant", "stream"])],
    trim=_trim,
    in_use=_in_use,
)

PANELS = (WEBHOOKS,)
