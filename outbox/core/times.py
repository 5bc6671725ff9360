"""Times as people type and read them."""

from datetime import UTC, datetime

from django.conf import settings
from django.utils import formats, timezone
from django.utils.translation import get_language
from django.utils.translation import gettext as _

from outbox.core import clock


def read_time(text: str) -> datetime:
    """Parse an ISO date or time for the ORM, or raise ValueError. The current time zone is the default."""
    value = datetime.fromisoformat(text.strip())
    if not 1900 <= value.year <= 9000:
        raise ValueError(f"{text!r} is out of range")
    value = (value if timezone.is_aware(value) else timezone.make_aware(value)).astimezone(UTC)
    return value if settings.USE_TZ else timezone.make_naive(value, timezone.get_default_timezone())


def local(value: datetime) -> datetime:
    """The time in the current time zone, with or without USE_TZ."""
    return timezone.localtime(value) if timezone.is_aware(value) else value


def moment(value: datetime | None) -> str:
    """Format a time with its seconds, which Django's default format leaves out."""
    if value is None:
        return "-"
    is_english = (get_language() or "en").startswith("en")
    # An ISO date reads the same in every English-speaking country.
    day = "Y-m-d" if is_english else formats.get_format("SHORT_DATE_FORMAT")
    return formats.date_format(local(value), f"{day} H:i:s")


def since(value: datetime) -> str:
    """The time since `value`, in the largest unit that gives a number of at least 2."""
    seconds = max((clock.now() - value).total_seconds(), 0)
    units = ((86_400, _("%(count)d d")), (3600, _("%(count)d h")), (60, _("%(count)d min")))
    size, unit = next((each for each in units if seconds >= 2 * each[0]), (1, _("%(count)d s")))
    return unit % {"count": seconds // size}
