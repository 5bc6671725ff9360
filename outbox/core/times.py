"""Times as people type and read them."""

from datetime import UTC, datetime

from django.conf import settings
from django.utils import formats, timezone
from django.utils.translation import gettext as _

from outbox.core import clock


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


def since(value: datetime) -> str:
    """How long it has been, in the largest unit of which there are two."""
    seconds = max((clock.now() - value).total_seconds(), 0)
    units = ((86_400, _("%d d")), (3600, _("%d h")), (60, _("%d min")))
    size, unit = next((each for each in units if seconds >= 2 * each[0]), (1, _("%d s")))
    return unit % (seconds // size)
