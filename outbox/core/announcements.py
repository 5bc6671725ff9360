"""Sending signals once their transaction has committed."""

import functools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from django.db import transaction
from django.dispatch import Signal

from outbox.core import log

_thread = threading.local()


def announce(signal: Signal, sender: type, **arguments: Any) -> None:
    """Send a signal after the commit. An exception in a receiver is logged, and is not raised."""
    if signal.has_listeners(sender):
        transaction.on_commit(lambda: _send(functools.partial(_signal, signal, sender, arguments)))


def _signal(signal: Signal, sender: type, arguments: dict[str, Any]) -> None:
    try:
        signal.send_robust(sender, **arguments)
    except Exception:
        # Django mails a receiver's error to ADMINS, and under MAILERS that raises if the mail server is down.
        log.exception("signal.failed")


def _send(announcement: Callable[[], object]) -> None:
    if (pending := getattr(_thread, "announcements", None)) is None:
        announcement()
    else:
        pending.append(announcement)


@contextmanager
def deferring_announcements(pending: deque[Callable[[], object]]) -> Iterator[None]:
    """Collect this thread's signals in `pending`, for the caller to send later."""
    outer, _thread.announcements = getattr(_thread, "announcements", None), pending
    try:
        yield
    finally:
        _thread.announcements = outer
