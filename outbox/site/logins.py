"""Slowing down repeated failed logins. The counts are in the database, so all processes share them."""

import contextlib
import math
from datetime import timedelta
from ipaddress import IPv6Address, ip_network
from typing import Any

from django.contrib.admin.forms import AdminAuthenticationForm
from django.core.exceptions import ValidationError
from django.db.models import F
from django.utils.crypto import salted_hmac
from django.utils.translation import gettext as _
from django.views.decorators.debug import sensitive_variables

from outbox.core import clock, log
from outbox.core.backoff import Backoff
from outbox.core.db import write_transaction
from outbox.site.models import LoginCount

# The failures allowed before a wait: for one name from one address, from one address, and for one name.
FREE = {"pair": 5, "address": 20, "name": 20}
WAITS = Backoff(base=5, cap=900)
FORGET_AFTER = timedelta(days=1)
KNOWN_FOR = timedelta(days=90)


class Login:
    def __init__(self, name: str, address: str) -> None:
        with contextlib.suppress(ValueError):
            # One IPv6 subscriber usually has a whole /64, so it counts as one address.
            six = IPv6Address(address)
            address = str(six.ipv4_mapped or ip_network((int(six), 64), strict=False))
        subjects = {"pair": (name, address), "address": address, "name": name}
        self.keys = {
            kind: salted_hmac(kind, ascii(each), algorithm="sha256").hexdigest() for kind, each in subjects.items()
        }
        self.counted: list[int] = []

    def begin(self) -> int:
        """Return the seconds left to wait. If that is 0, count a failure in advance, to limit concurrent attempts."""
        now = clock.now()
        LoginCount.objects.filter(expires_at__lt=now).delete()
        with write_transaction():
            fresh = {"tried_at": now, "expires_at": now + FORGET_AFTER}
            rows: dict[str, LoginCount] = {}
            for kind, key in self.keys.items():
                rows[kind] = row = LoginCount.objects.select_for_update().get_or_create(key=key, defaults=fresh)[0]
                if row.tried_at < now - FORGET_AFTER:
                    row.failures = 0
                if wait := _wait(row, FREE[kind]):
                    # Store nothing for a refused attempt, or a flood of names would fill the table.
                    LoginCount.objects.filter(key__in=self.keys.values(), failures=0, known=False).delete()
                    return wait
                if row.known:
                    # This user has logged in from this address before, so other people's failures do not count.
                    break
            for row in rows.values():
                row.failures, row.tried_at = row.failures + 1, now
                row.expires_at = max(row.expires_at, now + FORGET_AFTER)
                row.save()
                self.counted.append(row.pk)
        return 0

    def succeeded(self) -> None:
        pair, *others = self.counted
        LoginCount.objects.filter(pk=pair).update(failures=0, known=True, expires_at=clock.now() + KNOWN_FOR)
        for pk in others:
            LoginCount.objects.filter(pk=pk, failures__gt=0).update(failures=F("failures") - 1)


def _wait(row: LoginCount, free: int) -> int:
    if row.failures < free:
        return 0
    wait = WAITS.floor(row.failures - free + 1)
    return max(math.ceil(min(wait, wait - (clock.now() - row.tried_at).total_seconds())), 0)


class LoginForm(AdminAuthenticationForm):
    @sensitive_variables()
    def clean(self) -> dict[str, Any]:
        name = self.cleaned_data.get("username")
        if not (name and self.cleaned_data.get("password") and self.request):
            return super().clean()
        address = self.request.META.get("REMOTE_ADDR", "")
        login = Login(name, address)
        if wait := login.begin():
            raise ValidationError(
                _("Too many failed logins. Try again in %(seconds)d s.") % {"seconds": wait}, code="slowed"
            )
        try:
            cleaned = super().clean()
        except ValidationError:
            log.warning("login.failed", address=address)
            raise
        login.succeeded()
        return cleaned
