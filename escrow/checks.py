"""System checks. Each names the setting and the fix."""

from collections.abc import Sequence
from typing import Any

from django.core.checks import CheckMessage, Error

from escrow import options, orders
from outbox.checks import missing_remotes


def check_options(**kwargs: Any) -> list[CheckMessage]:
    return [Error(problem, id="escrow.E001") for problem in options.read()[1]]


def check_remotes(databases: Sequence[str] | None = None, **kwargs: Any) -> list[CheckMessage]:
    names = [*options.read()[0].remotes, *(name for name, _path in orders.handlers)]
    text = "Escrow is set to poll {!r}, but there is no such remote."
    return missing_remotes(names, databases, text, id="escrow.W001")


CHECKS = (check_options, check_remotes)
