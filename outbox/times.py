"""Times as people type them."""

from datetime import UTC, datetime

from django.conf import settings
from django.utils import timezone


def read_time(text: str) -> datetime:
    """An ISO date or time, as the ORM takes it. With no zone it is in the reader's. Raises ValueError."""
    value = datetime.fromisoformat(text.strip())
    if not 1900 <= value.year <= 9000:
        raise ValueError(f"{text!r} is out of range")
    value = (value if timezone.is_aware(value) else timezone.make_aware(value)).astimezone(UTC)
    return value if settings.USE_TZ else timezone.make_naive(value, timezone.get_default_timezone())
