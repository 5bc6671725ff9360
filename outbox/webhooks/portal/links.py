"""The signed link that opens the portal.

Its token is part of every address in the portal, so the portal needs no session and no cookie.
"""

import re
from dataclasses import astuple, dataclass

from django.core import signing
from django.core.exceptions import ImproperlyConfigured
from django.urls import NoReverseMatch, reverse

from outbox.core import clock
from outbox.core.schema import DAY
from outbox.errors import InvalidArgument
from outbox.messages.emitting import Name
from outbox.models.logs import name_of
from outbox.webhooks.publishing import tenant_name

MAX_LIFETIME = 7 * DAY
_SALT = "outbox.webhooks.portal"


@dataclass(frozen=True)
class Link:
    tenant: str
    # The name that the audit log gives whoever uses it.
    actor: str
    # In Unix seconds.
    expires_at: int
    back_url: str

    @property
    def has_expired(self) -> bool:
        return clock.now().timestamp() >= self.expires_at


def portal_url(tenant: Name, *, actor: object = None, expires_in: float = 3600, back_url: str = "") -> str:
    """The path of the tenant's portal. Anyone who has it can act for the tenant, for `expires_in` seconds.

    `actor` is the user that it is for, and `back_url` a page of yours that the portal links back to.
    """
    name = tenant_name(tenant)
    if isinstance(expires_in, bool) or not isinstance(expires_in, int | float) or not 1 <= expires_in <= MAX_LIFETIME:
        raise InvalidArgument(f"expires_in must be from 1 to {MAX_LIFETIME:,} seconds, not {expires_in!r:.80}.")
    if back_url and not re.match(r"https?://|/", str(back_url)):
        raise InvalidArgument("back_url must start with https://, http:// or /.")
    who = f"{name if actor is None else name_of(actor)} (portal)"
    link = Link(name, who, round(clock.now().timestamp() + expires_in), str(back_url))
    try:
        return reverse("outbox_webhooks:endpoints", args=[signing.Signer(salt=_SALT).sign_object(astuple(link))])
    except NoReverseMatch:
        raise ImproperlyConfigured("Add path('webhooks/', include('outbox.webhooks.urls')) to your URLs.") from None


def read(token: str) -> Link | None:
    """None unless we signed it. It may have expired."""
    try:
        return Link(*signing.Signer(salt=_SALT).unsign_object(token))
    except signing.BadSignature:
        return None
