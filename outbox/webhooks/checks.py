"""System checks. Each names the setting and the fix."""

from typing import Any

from django.core.checks import CheckMessage, Error

from outbox.webhooks import options


def check_options(**kwargs: Any) -> list[CheckMessage]:
    return [Error(problem, id="outbox_webhooks.E001") for problem in options.read()[1]]


CHECKS = (check_options,)
