"""System checks of what declared remotes and sources refer to: their files, handlers and schemes."""

from typing import Any

from django.core.checks import CheckMessage, Error

from outbox import options
from outbox.core.schema import setting_name
from outbox.errors import InvalidRemote
from outbox.inbox.config import PREFIX
from outbox.remotes import pem
from outbox.remotes.config import load_handler


def check_declared(**kwargs: Any) -> list[CheckMessage]:
    problems: list[CheckMessage] = []
    declared = options.read()[0]
    paths = {PREFIX + name: ("SOURCES", name) for name in declared.sources}
    for name, source in declared.sources.items():
        try:
            source.load_scheme()
        except ValueError as error:
            problems.append(Error(f"{setting_name('OUTBOX', 'SOURCES', name, 'SCHEME')} {error}.", id="outbox.E001"))
    for name, config in declared.remotes.items():
        try:
            pem.load(config)
            if config.handler:
                load_handler(config.handler)
        except InvalidRemote as error:
            subject = setting_name("OUTBOX", *paths.get(name, ("REMOTES", name)), error.field.upper())
            problems.append(Error(f"{subject} {error.problem}.", id="outbox.E001"))
    return problems
