"""The monitoring panels for messages and snapshots."""

from django.db.models import Q, QuerySet
from django.utils.translation import gettext_lazy as _

from outbox.core.leases import from_now
from outbox.models import Message, Remote, Snapshot, StreamLock
from outbox.models.message import OWED_SINCE, PARKED, UNHANDLED
from outbox.monitoring.naming import without_customers
from outbox.monitoring.panels import Lookup, Panel, Trouble, retrying
from outbox.monitoring.retention import Trimmer
from outbox.remotes.deleting import purge


def _trim(trimmer: Trimmer) -> None:
    untrimmed = Message.objects.filter(finished_at__lt=trimmer.old, body__isnull=False)
    trimmer.update("payloads", untrimmed, body=None, headers=None)
    trimmer.delete("messages", Message.objects.filter(finished_at__lt=trimmer.forgotten))
    trimmer.delete("stream_locks", StreamLock.objects.filter(locked_at__lt=trimmer.old))
    purge(trimmer)


def _unhandled() -> QuerySet[Message]:
    """Not those whose handler has only just been called. A parked one is listed as parked."""
    is_late = ~Q(last_error="") | Q(created_at__lt=from_now(-60))
    return Message.objects.filter(UNHANDLED, is_late, state="pending").defer("body", "unhandled_reply")


MESSAGES = Panel(
    name="messages",
    title=_("Messages"),
    model=Message,
    owed=Message.objects.owed,
    since=OWED_SINCE,
    retrying=retrying(Message.objects.retryable),
    stopped=PARKED,
    troubles=[
        Trouble(
            name="parked",
            title=_("Parked messages"),
            rows=lambda: without_customers(Message.objects.needing_attention().defer("body")),
            since="tried_at",
            advice=_("They are not sent again by themselves. Fix the cause and retry them, or discard them."),
            among_owed=True,
        ),
        Trouble(
            name="unhandled",
            title=_("Replies that their handler has not finished with"),
            rows=_unhandled,
            since="created_at",
            advice=_("The reply handler is slow, or has raised an exception; see the log. No request is repeated."),
        ),
    ],
    lookups=[
        Lookup(Remote, names=["name"], indexed=["name"]),
        Lookup(Message, names=["key", "stream"], by_number=True),
    ],
    trim=_trim,
)


def _dropping() -> QuerySet[Snapshot]:
    """Snapshots whose last push failed, unless they have no provider now or their remote is inactive or down."""
    provided = Snapshot.objects.filter(landed=False, due_at__gt=from_now(-600)).select_related("remote")
    return provided.filter(remote__mode="active", remote__down_since=None)


SNAPSHOTS = Panel(
    name="snapshots",
    title=_("Snapshots"),
    model=Snapshot,
    owed=None,
    troubles=[
        Trouble(
            name="dropped",
            title=_("Snapshots that did not land"),
            rows=_dropping,
            since="pushed_at",
            advice=_("The remote's copy is growing stale. The next push replaces it."),
            alert_after=300,
        )
    ],
)

PANELS = (MESSAGES, SNAPSHOTS)
