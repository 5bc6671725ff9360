"""The job that looks after endpoints: it disables them, gives deliveries up, and expires old secrets.

Everything is worked out from the rows, so a crash or a lost signal only delays it until the next run.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import timedelta
from typing import Any

from django.db.models import Count, Exists, F, OuterRef, Q, Subquery
from django.db.models.functions import Coalesce, Greatest

from outbox.core import bulk, clock, log
from outbox.core.announcements import announce
from outbox.core.budget import Budget
from outbox.core.db import write_transaction
from outbox.core.english import gettext_noop
from outbox.core.jobs import Counts
from outbox.errors import InvalidRemote, UnknownRemote, UnusableRemote
from outbox.messages import actions as messages
from outbox.models import Attempt, Message, Remote
from outbox.models.logs import FAILED
from outbox.models.message import OWED_SINCE, PARKED
from outbox.monitoring.naming import customers
from outbox.monitoring.panels import with_remote
from outbox.options import options
from outbox.remotes import actions as remotes
from outbox.remotes import lookup
from outbox.remotes.deleting import mark_deleted
from outbox.webhooks import signals
from outbox.webhooks.actions import locked, write
from outbox.webhooks.errors import InvalidEndpoint
from outbox.webhooks.models import Endpoint

UPKEEP = "webhooks.upkeep"
GONE = "HTTP 410"
DISABLE_AFTER = timedelta(days=5)
# It must also have failed this long after its first failure, or the five days may have been our own downtime.
STILL_FAILING_AFTER = timedelta(days=2)
# The fault is probably ours if, within one of these windows, the endpoints of at least MANY_TENANTS tenants have
# begun to fail, and those are at least MANY_SHARE of the tenants whose endpoints were tried.
WINDOWS = (timedelta(minutes=15), timedelta(days=1))
MANY_TENANTS = 5
MANY_SHARE = 0.25


def run(budget: Budget) -> Counts:
    counts: Counter[str] = Counter()

    def each(name: str, act: Callable[[Any], int], items: Iterable[Any]) -> None:
        for item in items:
            if budget.spent:
                return
            # It may have been deleted since it was chosen.
            with suppress(InvalidEndpoint):
                counts[name] += act(item)

    _note_failures()
    _note_outage()
    each("secrets_expired", _expire_secrets, _rotating())
    each("disabled", _disable_if_due, _due_to_disable())
    for pk in _owed().filter(PARKED | Q(remote_pk__in=_off())).values_list("remote_pk", flat=True).distinct():
        while not budget.spent and (given_up := _give_up(pk, counts)):
            counts["given_up"] += given_up
    each("deleted", _delete_remote, _off().filter(webhook_endpoint=None).values_list("pk", flat=True))
    return dict(+counts)


def _owed() -> Any:
    return with_remote(Message.objects.owed(), "remote").filter(remote_pk__in=customers())


def _off() -> Any:
    return customers().filter(mode=Remote.Mode.OFF)


def _note_failures() -> None:
    """Keep `failing_since` at the first failure since the endpoint's last success."""
    recovered = Endpoint.objects.filter(remote__last_success_at__gt=F("failing_since"))
    _update(recovered.filter(failing_since__isnull=False), failing_since=None, alarming_since=None)
    failures = Attempt.objects.filter(FAILED, remote=OuterRef("remote"), at__gt=OuterRef("since")).order_by("at")
    began = (
        Endpoint.objects.filter(failing_since=None, remote__mode=Remote.Mode.ACTIVE)
        .exclude(remote__last_error="")
        .annotate(since=Greatest("judged_from", Coalesce("remote__last_success_at", "judged_from")))
        .annotate(first=Subquery(failures.values("at")[:1]))
        .filter(first__isnull=False)
    )
    for batch in bulk.batches(list(began.values_list("pk", "first"))):
        with write_transaction():
            for pk, first in batch:
                Endpoint.objects.filter(pk=pk, judged_from__lt=first).update(failing_since=first)


def _update(rows: Any, **changes: Any) -> None:
    """Like `update`, but it takes SQLite's write lock only if there is something to write."""
    if rows.exists():
        rows.update(**changes)


def _note_outage() -> None:
    """Mark the failing endpoints while so many have begun to fail at once that the fault is probably ours."""

    def tenants(rows: Any) -> int:
        return int(rows.aggregate(count=Count("tenant", distinct=True))["count"])

    now, alarming = clock.now(), Endpoint.objects.filter(alarming_since__isnull=False)
    for window in WINDOWS:
        failing = Endpoint.objects.failing().filter(failing_since__gt=now - window)
        working = Endpoint.objects.filter(failing_since=None, remote__last_success_at__gt=now - window)
        if (count := tenants(failing)) >= MANY_TENANTS and count >= MANY_SHARE * (count + tenants(working)):
            _update(failing.filter(alarming_since=None), alarming_since=now)
            return
    _update(alarming, alarming_since=None)


def _rotating() -> Any:
    return Endpoint.objects.filter(old_secrets_until__lte=clock.now())


def _expire_secrets(endpoint: Endpoint) -> int:
    # Secrets that cannot be read sign nothing. They are retired once the key is back.
    with suppress(UnusableRemote), locked(endpoint) as remote:
        if _rotating().filter(pk=endpoint.pk).exists():
            write(endpoint, old_secrets_until=None)
            return remotes.retire_secrets(remote, actor=UPKEEP, reason=gettext_noop("They have expired."))
    return 0


def _failing_too_long() -> Any:
    later = OuterRef("failing_since") + STILL_FAILING_AFTER
    return (
        Endpoint.objects.failing()
        .filter(failing_since__lte=clock.now() - DISABLE_AFTER)
        .filter(Exists(Attempt.objects.filter(FAILED, remote=OuterRef("remote"), at__gte=later)))
        .exclude(remote__last_success_at__gt=F("failing_since"))
    )


def _paused_too_long() -> Any:
    """Endpoints that have been paused for so long that their backlog would otherwise grow without end."""
    old = clock.now() - timedelta(days=options().retention_days)
    overdue = _owed().alias(since=OWED_SINCE).filter(since__lt=old)
    paused = Endpoint.objects.filter(remote__mode=Remote.Mode.PAUSED, judged_from__lt=old)
    return paused.filter(remote__in=overdue.values("remote_pk"))


def _due_to_disable() -> Iterable[tuple[Endpoint, Callable[[], Any], Endpoint.Reason]]:
    for rows, reason in ((_failing_too_long, Endpoint.Reason.FAILING), (_paused_too_long, Endpoint.Reason.PAUSED)):
        yield from ((endpoint, rows, reason) for endpoint in rows())


def _disable_if_due(chosen: tuple[Endpoint, Callable[[], Any], Endpoint.Reason]) -> int:
    endpoint, rows, reason = chosen
    with locked(endpoint):
        return rows().filter(pk=endpoint.pk).exists() and _disable(endpoint, reason)


def disable_if_gone(message: Message, **kwargs: Any) -> None:
    """Receives `message_parked`, so that a 410 takes effect before the job's next run."""
    if message.last_error == GONE:
        _disable_gone(message.remote_id)


def _disable_gone(remote: int) -> bool:
    for endpoint in Endpoint.objects.filter(remote=remote).exclude(remote__mode=Remote.Mode.OFF):
        with suppress(InvalidEndpoint), locked(endpoint):
            refused = endpoint.deliveries.needing_attention().filter(last_error=GONE)
            # If `judged_from` is in the future, the clock has been set back, and a new 410 would look like an old one.
            if endpoint.judged_from <= clock.now():
                refused = refused.filter(tried_at__gt=endpoint.judged_from)
            return refused.exists() and _disable(endpoint, Endpoint.Reason.GONE)
    return False


def _disable(endpoint: Endpoint, reason: Endpoint.Reason) -> bool:
    if not remotes.set_mode(endpoint.remote, Remote.Mode.OFF, actor=UPKEEP, reason=str(reason.label)):
        return False
    now = clock.now()
    write(endpoint, disabled_at=now, disabled_reason=reason, judged_from=now, failing_since=None, alarming_since=None)
    log.info("webhooks.endpoint_disabled", endpoint=endpoint.public_id, tenant=endpoint.tenant, reason=reason.value)
    announce(signals.endpoint_disabled, Endpoint, endpoint=endpoint)
    return True


def _give_up(pk: int, counts: Counter[str]) -> int:
    """Discard one batch of what a remote will not be sent: parked messages, and all of a disabled endpoint's.

    No person is going to retry them, and they would block their streams. The customer can recover them.
    """
    with write_transaction():
        if not Remote.objects.select_for_update(no_key=True).filter(pk=pk).values_list("pk"):
            return 0
        counts["disabled"] += _disable_gone(pk)
        is_off = lookup.lock(pk).mode == Remote.Mode.OFF
        owed = Message.objects.owed().filter(remote=pk).not_in_flight()
        # The newest first, so that no message becomes the head of its stream only to be discarded.
        pks = list((owed if is_off else owed.filter(PARKED)).order_by("-pk").values_list("pk", flat=True)[: bulk.BATCH])
        reason = (
            gettext_noop("Its endpoint is disabled or deleted.")
            if is_off
            else gettext_noop("Its attempts have run out.")
        )
        return messages.discard(Message.objects.filter(pk__in=pks), actor=UPKEEP, reason=reason)


def _delete_remote(pk: int) -> int:
    """Hand the remote of a deleted endpoint over to retention, unless a request is still in flight."""
    with suppress(InvalidRemote, UnknownRemote):
        mark_deleted(pk, actor=UPKEEP, reason=gettext_noop("Its endpoint was deleted."))
        return 1
    return 0
