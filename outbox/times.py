"""Times as people type and read them."""

from datetime import UTC, datetime

from django.conf import settings
from django.utils import formats, timezone


def read_time(text: str) -> datetime:
    """An ISO date or time, as the ORM takes it. With no zone it is in the reader's. Raises ValueError."""
    value = datetime.fromisoformat(text.strip())
    if not 1900 <= value.year <= 9000:
        raise ValueError(f"{text!r} is out of range")
    value = (value if timezone.is_aware(value) else timezone.make_aware(value)).astimezone(UTC)
    return value if settings.USE_TZ else timezone.make_naive(value, timezone.get_default_timezone())


def local(value: datetime) -> datetime:
    """In the reader's zone, with or without USE_TZ."""
    return timezone.localtime(value) if timezone.is_aware(value) else value


def moment(value: datetime | None) -> str:
    """A time to the second, which the stock format leaves out."""
    return "-" if value is None else formats.date_format(local(value), "Y-m-d H:i:s")
