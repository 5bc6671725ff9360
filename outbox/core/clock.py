"""The clock that leases, due times and backoffs are judged by."""

from datetime import datetime

from django.utils import timezone


def now() -> datetime:
    return timezone.now()
