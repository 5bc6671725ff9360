"""System checks of what declared remotes refer to: their files and their handlers."""

from typing import Any

from django.core.checks import CheckMessage, Error

from outbox import options
from outbox.core.schema import setting_name
from outbox.errors import InvalidRemote
from outbox.remotes import pem
from outbox.remotes.config import load_handler


def check_declared(**kwargs: Any) -> list[CheckMessage]:
    problems: list[CheckMessage] = []
    for name, config in options.read()[0].remotes.items():
        try:
            pem.load(config)
            if config.handler:
                load_handler(config.handler)
        except InvalidRemote as error:
            subject = setting_name("OUTBOX", "REMOTES", name, error.field.upper())
            problems.append(Error(f"{subject} {error.problem}.", id="outbox.E001"))
    return problems
