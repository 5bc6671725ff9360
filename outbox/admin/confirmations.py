"""Making a confirmation act once, and only on what its page showed."""

import json
from typing import Any

from django.core.exceptions import ValidationError
from django.db import connection
from django.db.models import F, QuerySet
from django.db.models.expressions import RawSQL
from django.http import HttpRequest
from django.utils.crypto import salted_hmac

from outbox.core import clock
from outbox.models.confirmation import LIFETIME, Confirmation

# The hidden field that carries a confirmation's id.
FIELD = "confirmation"


def posted(request: HttpRequest, action: str) -> Confirmation | None:
    """The confirmation that a request answers, unless it has been used, has expired or is for another action."""
    unexpired = Confirmation.objects.filter(action=action, asked_at__gt=clock.now() - LIFETIME)
    try:
        return unexpired.filter(pk=request.POST.get(FIELD, "")).first()
    except ValidationError:
        return None


def use(confirmation: Confirmation) -> bool:
    """Returns True to one caller only, however many try at once."""
    return Confirmation.objects.filter(pk=confirmation.pk).delete()[0] == 1


def fingerprint(shown: object) -> str:
    # Keyed, because what was shown may be derived from a secret.
    text = json.dumps(shown, sort_keys=True, default=str)
    return salted_hmac("waybill confirmation", text, algorithm="sha256").hexdigest()


def narrow(rows: QuerySet[Any], keys: list[Any]) -> QuerySet[Any]:
    """The rows with these primary keys. Numbers are not bound one by one, because a statement takes only so many."""
    if not keys or not all(type(key) is int for key in keys):
        return rows.filter(pk__in=keys)
    if connection.vendor == "postgresql":
        # This form is hashed. A join or an index scan would go through all keys for each row if statistics are stale.
        aliased: QuerySet[Any] = rows.alias(confirmed_key=F("pk") + 0)
        return aliased.filter(confirmed_key__in=RawSQL(", ".join(map(str, keys)), []))
    return rows.filter(pk__in=RawSQL("SELECT value FROM json_each(%s)", [json.dumps(keys)]))
