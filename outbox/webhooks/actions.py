"""Actions on endpoints. The API, the portal, the command and the admin all call these functions.

The audit log has each change under the endpoint's remote.
"""

import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any

from django.conf import settings
from django.db.models import Q
from django.utils import timezone
from django.views.decorators.debug import sensitive_variables

from outbox.core import clock
from outbox.core.db import write_transaction
from outbox.core.english import gettext_noop
from outbox.core.leases import differing, from_now
from outbox.core.schema import DAY
from outbox.core.text import is_storable
from outbox.engine.actions import hurry
from outbox.errors import InvalidArgument, InvalidRemote, UnusableRemote
from outbox.messages import actions as messages
from outbox.messages.emitting import MAX_PRIORITY, Name
from outbox.models import AuditEntry, Message, Remote
from outbox.models.logs import name_of
from outbox.models.message import GIVEN_UP
from outbox.monitoring.panels import with_remote
from outbox.remotes import actions as remotes
from outbox.remotes.changes import plan_changes
from outbox.transport import signing
from outbox.webhooks import catalogue, publishing
from outbox.webhooks.errors import InvalidEndpoint
from outbox.webhooks.models import MAX_DESCRIPTION_LENGTH, Endpoint, Tenant
from outbox.webhooks.options import options

# Waits that double from 5 s to 10 h. The last attempt is three days after the first.
RETRIES = {"retry_base": 5, "retry_cap": 10 * 3600, "retry_attempts": 20}
MAX_OVERLAP = 30 * DAY


@contextmanager
def _as_endpoint_errors() -> Iterator[None]:
    try:
        yield
    except InvalidRemote as error:
        raise InvalidEndpoint(error.field, error.problem) from None


@contextmanager
def locked(endpoint: Endpoint, *, after_publishers: bool = False) -> Iterator[Remote]:
    """Lock an endpoint's remote in a transaction, and bring the instance up to date before and after.

    `after_publishers` also waits for open transactions that have published to it, and so have read its mode.
    """
    if not isinstance(endpoint, Endpoint):
        raise InvalidArgument(f"Expected an Endpoint, not {type(endpoint).__name__}.")
    with write_transaction(), _as_endpoint_errors():
        remote = Remote.objects.select_for_update(no_key=not after_publishers).filter(pk=endpoint.remote_id).first()
        try:
            endpoint.refresh_from_db()
        except Endpoint.DoesNotExist:
            raise InvalidEndpoint("endpoint", gettext_noop("{subject} has been deleted.")) from None
        assert remote
        endpoint.remote = remote
        yield remote
        remote.refresh_from_db()


def write(endpoint: Endpoint, **changes: Any) -> None:
    Endpoint.objects.filter(pk=endpoint.pk).update(**changes)
    vars(endpoint).update(changes)


def _clean_description(text: object) -> str:
    if not isinstance(text, str) or not is_storable(text) or len(text.strip()) > MAX_DESCRIPTION_LENGTH:
        raise InvalidEndpoint(
            "description",
            gettext_noop("{subject} must be text of at most {limit} characters.", limit=MAX_DESCRIPTION_LENGTH),
        )
    return " ".join(text.split())


def _failures_reset() -> dict[str, Any]:
    return {"judged_from": clock.now(), "failing_since": None, "alarming_since": None}


def endpoints_of(tenant: Name) -> Any:
    """The tenant's endpoints, as a queryset, oldest first."""
    return Endpoint.objects.filter(tenant=publishing.tenant_name(tenant)).select_related("remote").order_by("pk")


@sensitive_variables()
def add_endpoint(
    tenant: Name, url: str, *, events: Iterable[str], actor: object, description: str = "", secret: str | None = None
) -> Endpoint:
    """Subscribe a URL to events, by their names or by patterns such as `invoice.*`. It gets a new secret by default."""
    name, patterns = publishing.tenant_name(tenant), catalogue.clean_patterns(events)
    remote = Remote(name=f"ep_{secrets.token_hex(10)}", source=Remote.Source.CUSTOMER)
    values = {"url": url, "signing_secrets": [secret or signing.new_secret()], **RETRIES}
    with write_transaction(), _as_endpoint_errors():
        vars(remote).update(plan_changes(remote, values, guarded=True))
        Tenant.lock(name)
        if endpoints_of(name).count() >= options().max_endpoints:
            raise InvalidEndpoint(
                "tenant",
                gettext_noop(
                    "{subject} already has the most endpoints allowed, {limit}.",
                    limit=f"{options().max_endpoints:,}",
                ),
            )
        remote.save()
        AuditEntry.of(remote, "added", actor=actor, tenant=name, url=remote.url, events=patterns).save()
        return Endpoint.objects.create(
            remote=remote,
            tenant=name,
            events=patterns,
            description=_clean_description(description),
            **_failures_reset(),
        )


@sensitive_variables()
def change_endpoint(
    endpoint: Endpoint,
    *,
    actor: object,
    url: str | None = None,
    events: Iterable[str] | None = None,
    description: str | None = None,
) -> None:
    """Change what is given. What is still owed goes to the new URL."""
    with locked(endpoint) as remote:
        patterns = endpoint.events if events is None else catalogue.clean_patterns(events, kept=endpoint.events)
        text = endpoint.description if description is None else _clean_description(description)
        if changes := differing(endpoint, {"events": patterns, "description": text}):
            write(endpoint, **changes)
            AuditEntry.of(remote, "changed", actor=actor, **changes).save()
        if url is not None:
            saved = remotes.save_remote(remote.name, url=url, guarded=True, actor=actor)
            if (saved.url, saved.sealed_url) != (remote.url, remote.sealed_url):
                write(endpoint, **_failures_reset())
                # The backoffs, which may be hours long, were caused by the old URL.
                messages.retry(endpoint.deliveries.owed().exclude(last_error=""), actor=actor, reason="A new URL")


def pause_endpoint(endpoint: Endpoint, *, actor: object, reason: str = "") -> bool:
    """Queue its events, and send none until it is enabled. Returns whether it was active."""
    with locked(endpoint) as remote:
        if remote.mode != Remote.Mode.ACTIVE:
            return False
        write(endpoint, **_failures_reset())
        return remotes.set_mode(remote, Remote.Mode.PAUSED, actor=actor, reason=reason)


def enable_endpoint(
    endpoint: Endpoint, *, actor: object, reason: str = "", recover_since: datetime | None = None
) -> int:
    """Resume an endpoint that is paused or disabled. Returns how many deliveries were recovered.

    With `recover_since`, what it missed is owed again before anything is sent, so its streams stay in order.
    """
    count = 0
    if recover_since is not None:
        _check_time(recover_since)
        with locked(endpoint, after_publishers=True) as remote:
            if remote.mode == Remote.Mode.OFF:
                write(endpoint, **_failures_reset())
                remotes.set_mode(
                    remote, Remote.Mode.PAUSED, actor=actor, reason=gettext_noop("To recover what it missed")
                )
        count = recover(endpoint, recover_since, actor=actor, reason=reason)
    with locked(endpoint, after_publishers=recover_since is not None) as remote:
        if recover_since is not None:
            # A request that was still in flight may have been refused since, and even have disabled it again.
            count += messages.resend(missed(endpoint).filter(created_at__gte=recover_since), actor=actor, reason=reason)
        if remotes.set_mode(remote, Remote.Mode.ACTIVE, actor=actor, reason=reason):
            write(endpoint, **_failures_reset(), disabled_at=None, disabled_reason="")
    return count


def undelivered(endpoint: Endpoint) -> Q:
    """Its deliveries that were given up or never tried. Each half has an index that leaves the delivered ones out."""
    parked = with_remote(Message.objects.needing_attention(), "remote").filter(remote_pk=endpoint.remote_id)
    return Q(pk__in=endpoint.deliveries.filter(GIVEN_UP).values("pk").union(parked.values("pk")))


def missed(endpoint: Endpoint) -> Any:
    """The undelivered messages that can be recovered, because retention has not removed their payloads."""
    return Message.objects.filter(undelivered(endpoint), body__isnull=False)


def recover(endpoint: Endpoint, since: datetime, *, actor: object, reason: str = "") -> int:
    """Queue again each event that the endpoint has missed since this time. Returns how many."""
    _check_time(since)
    with locked(endpoint) as remote:
        _refuse_disabled(remote)
        AuditEntry.of(remote, "recovered", actor=actor, reason=reason, since=since).save()
    return messages.resend(missed(endpoint).filter(created_at__gte=since), actor=actor, reason=reason)


def resend(endpoint: Endpoint, delivery: Message, *, actor: object, reason: str = "") -> bool:
    """Send one delivery again now, with the same id and body. False if it is in flight, or its payload is gone."""
    with locked(endpoint) as remote:
        _refuse_disabled(remote)
        rows = endpoint.deliveries.filter(pk=delivery.pk)
        return bool(messages.resend(rows, actor=actor, reason=reason) or messages.retry(rows, actor=actor))


def send_test(endpoint: Endpoint, type: str = catalogue.TEST, *, actor: object, reason: str = "") -> Message:
    """Queue a test for this endpoint alone, ahead of its backlog. A registered type is sent with its example."""
    example = None if type == catalogue.TEST else catalogue.get(type).example
    with locked(endpoint) as remote:
        _refuse_disabled(remote)
        event, draft = publishing.draft(
            endpoint.tenant, type, {} if example is None else example, priority=MAX_PRIORITY
        )
        event.is_test = True
        publishing.store(event, draft, [remote.pk])
        AuditEntry.of(remote, "sent a test event", actor=actor, reason=reason, type=type).save()
        hurry(remote)
        return endpoint.deliveries.get(key=event.public_id)


@sensitive_variables()
def rotate_secret(endpoint: Endpoint, *, actor: object, overlap: float = DAY, reason: str = "") -> str:
    """Give it a new secret, and return that. The old ones sign too for `overlap` seconds, and then expire."""
    if isinstance(overlap, bool) or not isinstance(overlap, int | float) or not 0 <= overlap <= MAX_OVERLAP:
        raise InvalidEndpoint(
            "overlap", gettext_noop("{subject} must be from 0 to {limit} seconds.", limit=f"{MAX_OVERLAP:,}")
        )
    secret = signing.new_secret()
    with locked(endpoint) as remote:
        old: tuple[str, ...] = ()
        # Secrets that cannot be read sign nothing, so a new one takes their place.
        with suppress(UnusableRemote):
            old = remote.get_endpoint().signing_secrets if overlap else ()
        if len(old) >= remotes.MAX_SIGNING_SECRETS:
            raise InvalidEndpoint(
                "secret",
                gettext_noop(
                    "{subject} cannot join {count} others; stop the old ones, or let them expire.", count=len(old)
                ),
            )
        remote.write(**plan_changes(remote, {"signing_secrets": [secret, *old]}, guarded=True))
        write(endpoint, old_secrets_until=from_now(overlap) if old else None)
        AuditEntry.of(remote, "rotated its secret", actor=actor, reason=reason, overlap=overlap).save()
        hurry(remote)
    return secret


def delete_endpoint(endpoint: Endpoint, *, actor: object, reason: str = "") -> None:
    """Delete it and its secrets, and send it nothing more. A job then discards its backlog and deletes its history."""
    name_of(actor)
    with locked(endpoint) as remote:
        AuditEntry.of(remote, "deleted the endpoint", actor=actor, reason=reason, tenant=endpoint.tenant).save()
        remotes.set_mode(remote, Remote.Mode.OFF, actor=actor, reason=reason)
        remote.write(sealed_url="", sealed_secrets="")
        Endpoint.objects.filter(pk=endpoint.pk).delete()


def _refuse_disabled(remote: Remote) -> None:
    if remote.mode == Remote.Mode.OFF:
        raise InvalidEndpoint("endpoint", gettext_noop("{subject} is disabled; enable it first."))


def _check_time(since: object) -> None:
    if not isinstance(since, datetime) or timezone.is_aware(since) != settings.USE_TZ:
        raise InvalidEndpoint("since", f"must be a datetime {'with' if settings.USE_TZ else 'without'} a time zone")
