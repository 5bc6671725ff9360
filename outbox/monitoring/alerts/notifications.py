"""Notifying that an alert has started or cleared: in the log, by signal, by mail, and to a remote."""

from collections.abc import Sequence
from datetime import datetime

from django.conf import settings
from django.core import mail as django_mail

from outbox import signals
from outbox.core import clock, db, log
from outbox.core.announcements import announce
from outbox.core.leases import from_now
from outbox.core.times import local
from outbox.errors import OutboxError
from outbox.messages import emitting, kinds
from outbox.models import Alert
from outbox.options import options
from outbox.remotes import lookup

# The key prefix of the messages that carry alerts.
KEY_PREFIX = "waybill-alert-"
# In seconds: the timeout of each SMTP step unless the host sets one, the lease on a mail, and the wait before a retry.
MAIL_TIMEOUT = 15
MAIL_LEASE = 300
MAIL_RETRY = 60


def notify(alert: Alert) -> None:
    """Call it in the transaction that starts or clears the alert."""
    if alert.cleared_at:
        log.info("alert.cleared", key=alert.key, title=alert.title)
    else:
        log.warning("alert.started", key=alert.key, title=alert.title)
    announce(signals.alert_cleared if alert.cleared_at else signals.alert_started, Alert, alert=alert)
    if not options().alert_remote:
        return
    state, stream = "cleared" if alert.cleared_at else "started", f"{KEY_PREFIX}{alert.uid.hex}"
    payload = {
        "type": f"alert.{state}",
        "text": _headline(alert),
        "id": alert.uid,
        **{name: getattr(alert, name) for name in ("key", "title", "detail", "started_at", "cleared_at")},
        "url": _url(alert),
    }
    try:
        emitting.emit(
            options().alert_remote,
            options().alert_path,
            payload,
            key=f"{stream}-{state}",
            stream=stream,
            priority=emitting.MAX_PRIORITY,
        )
    except OutboxError as error:
        log.warning("alert.message_failed", key=alert.key, error=str(error))


def deliver() -> None:
    """Send the alert remote's due messages from this process."""
    if remote := lookup.find_remote(options().alert_remote):
        kinds.flush_remote(remote, timeout=5)


def mail() -> None:
    """Send one mail for all changes since the last mail. If that fails, it is retried later."""
    due = Alert.objects.filter(mail_owed=True).exclude(due_at__gt=clock.now()).order_by("pk")
    if not due.exists():
        return
    with db.write_transaction():
        alerts = due.take(200)
        Alert.objects.claim(alerts, seconds=MAIL_LEASE)
    if not alerts:
        return
    error = ""
    try:
        _mail_admins(_subject(alerts), "\n\n".join(map(_paragraph, alerts)) + "\n")
    except Exception as failure:
        error = ascii(failure)[:500]
        if any(alert.mail_error != error for alert in alerts):
            log.warning("alert.mail_failed", error=error)
    db.patiently(lambda: _record(alerts, error))


def _mail_admins(subject: str, body: str) -> None:
    """Django's own `mail_admins` cannot be given a timeout, and by default waits for ever."""
    backend = django_mail.mailers.default if hasattr(django_mail, "mailers") else django_mail.get_connection()
    if getattr(backend, "timeout", 0) is None:
        backend.timeout = MAIL_TIMEOUT  # type: ignore[attr-defined]
    # Before Django 6, each is a name and an address.
    to = [admin[1] if isinstance(admin, list | tuple) else admin for admin in settings.ADMINS]
    backend.send_messages(
        [django_mail.EmailMessage(f"{settings.EMAIL_SUBJECT_PREFIX}{subject}", body, settings.SERVER_EMAIL, to)]
    )


def _record(alerts: Sequence[Alert], error: str) -> None:
    with db.write_transaction():
        for alert in alerts:
            leased = alert.write_if_leased(lease=None, due_at=from_now(MAIL_RETRY) if error else None, mail_error=error)
            if leased and not error:
                # An alert that has cleared meanwhile still needs a second mail.
                Alert.objects.filter(pk=alert.pk, cleared_at=alert.cleared_at).update(mail_owed=False)


def _headline(alert: Alert) -> str:
    return f"Cleared: {alert.title}" if alert.cleared_at else alert.title


def _subject(alerts: Sequence[Alert]) -> str:
    first = _headline(min(alerts, key=lambda alert: alert.cleared_at is not None))
    return f"{first}, and {len(alerts) - 1} more" if alerts[1:] else first


def _url(alert: Alert) -> str | None:
    return options().admin_url + alert.path if options().admin_url else None


def _paragraph(alert: Alert) -> str:
    times = "From %(start)s until %(end)s." if alert.cleared_at else "Since %(start)s."
    times %= {"start": _time(alert.seen_at), "end": _time(alert.quiet_since or alert.seen_at)}
    return "\n".join(filter(None, (_headline(alert), times, "" if alert.cleared_at else alert.detail, _url(alert))))


def _time(moment: datetime) -> str:
    return f"{local(moment):%Y-%m-%d %H:%M %Z}".strip()
