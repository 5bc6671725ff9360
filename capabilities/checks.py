"""System checks. Each names the setting and the fix."""

from collections.abc import Sequence
from typing import Any

from django.core.checks import CheckMessage, Error

from capabilities import options
from outbox.checks import missing_remotes
from outbox.core.schema import setting_name


def check_options(**kwargs: Any) -> list[CheckMessage]:
    return [Error(problem, id="capabilities.E001") for problem in options.read()[1]]


def check_registry(databases: Sequence[str] | None = None, **kwargs: Any) -> list[CheckMessage]:
    text = (
        setting_name("CAPABILITIES", "REGISTRY") + " is {!r}, but there is no such remote, so decisions stay pending."
    )
    return missing_remotes([options.read()[0].registry], databases, text, id="capabilities.W001")


CHECKS = (check_options, check_registry)
