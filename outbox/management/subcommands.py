"""A management command with sub-commands, whose user's mistakes are one line and not a traceback."""

import getpass
import math
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from typing import Any

from django.apps import apps
from django.core.management.base import BaseCommand, CommandError

from outbox.apps import is_migrated
from outbox.engine.db import UNAVAILABLE
from outbox.errors import OutboxError


def actor() -> str:
    """Who the audit log says ran a command."""
    try:
        return f"command ({getpass.getuser()})"
    except (KeyError, OSError):
        return "command"


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ArgumentTypeError(f"{text} is not a number above zero")
    return float(text)


def database_error(error: Exception) -> CommandError:
    return CommandError(f"The database is unavailable: {' '.join(str(error).split())}")


def add_subcommand(group: Any, name: str, run: Callable[..., None]) -> ArgumentParser:
    """Add a sub-command that calls `run(command, **options)`. Its docstring is its help."""
    parser: ArgumentParser = group.add_parser(name, help=run.__doc__, description=run.__doc__)
    parser.set_defaults(run=run)
    return parser


class Subcommands(BaseCommand):
    def handle(self, *args: Any, run: Callable[..., None], **options: Any) -> None:
        try:
            if not is_migrated(*(app.label for app in [apps.get_containing_app_config(self.__module__)] if app)):
                raise CommandError("The database is not up to date. Run `migrate` first.")
            run(self, **options)
        except OutboxError as error:
            raise CommandError(error) from None
        except UnicodeError:
            raise CommandError("An argument is not valid Unicode text.") from None
        except UNAVAILABLE as error:
            raise database_error(error) from None

    def table(self, header: list[str], rows: list[list[object]]) -> None:
        cells = [header, *([str(cell) for cell in row] for row in rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        for row in cells:
            self.stdout.write("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
