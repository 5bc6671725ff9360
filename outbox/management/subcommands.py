"""What each app's command is built on: sub-commands, their help, and their listings."""

import getpass
import io
import json
import sys
from argparse import SUPPRESS, ArgumentParser
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from django.apps import apps
from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.core.serializers.json import DjangoJSONEncoder

from outbox.apps import is_migrated
from outbox.management.endings import database_name, ending_quietly, explaining


def misuse(message: str) -> CommandError:
    """A usage error that argparse cannot detect. The exit status is 2, as for argparse's own errors."""
    return CommandError(message, returncode=2)


def actor() -> str:
    """Who the audit log says ran a command."""
    try:
        return f"command ({getpass.getuser()})"
    except (KeyError, OSError):
        return "command"


class Base(BaseCommand):
    """Django's own flags work, but are left out of the help, where they would bury ours."""

    # They are run by `prepare`, once the sub-command is known.
    requires_system_checks = []

    def create_parser(self, prog_name: str, subcommand: str, **kwargs: Any) -> CommandParser:
        # Sub-commands accept Django's flags too, with no defaults, which would overwrite the main parser's values.
        self.django_flags = ArgumentParser(add_help=False)
        epilog = "Django's own flags, such as --settings, --skip-checks and --traceback, work too."
        return super().create_parser(prog_name, subcommand, epilog=epilog, allow_abbrev=False, **kwargs)

    def add_base_argument(self, parser: CommandParser, *args: Any, **kwargs: Any) -> None:
        parser.add_argument(*args, **kwargs | {"help": SUPPRESS})
        self.django_flags.add_argument(*args, **kwargs | {"help": SUPPRESS, "default": SUPPRESS})

    def add_arguments(self, parser: CommandParser) -> None:
        self.add_base_argument(parser, "--skip-checks", action="store_true")

    def run_from_argv(self, argv: list[str]) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        with ending_quietly():
            super().run_from_argv(argv)

    def execute(self, *args: Any, **options: Any) -> str | None:
        with explaining():
            self.prepare(**options)
            return super().execute(*args, **options)

    def prepare(self, *, skip_checks: bool, **options: Any) -> None:
        if not skip_checks:
            self.check()


class Group:
    """The sub-commands of a command, or of another sub-command."""

    def __init__(self, parser: ArgumentParser, flags: ArgumentParser, *, required: bool = True) -> None:
        self._flags = flags
        self._parsers = parser.add_subparsers(title="sub-commands", required=required, metavar="SUB-COMMAND")

    def add(self, name: str, run: Callable[..., None], *, about: str | None = None) -> ArgumentParser:
        """Add a sub-command that calls `run(command, **options)`. The function's docstring is its help."""
        about = about or run.__doc__
        parser = self._parsers.add_parser(
            name, help=about, description=about, parents=[self._flags], allow_abbrev=False
        )
        parser.set_defaults(run=run)
        return parser

    def beneath(self, parser: ArgumentParser) -> "Group":
        """Start a group of optional sub-commands under one of this group's sub-commands."""
        return Group(parser, self._flags, required=False)


class Subcommands(Base):
    def add_subcommands(self, group: Group) -> None:
        raise NotImplementedError

    def add_arguments(self, parser: CommandParser) -> None:
        super().add_arguments(parser)
        self.add_subcommands(Group(parser, self.django_flags))

    def prepare(self, **options: Any) -> None:
        super().prepare(**options)
        if not is_migrated(*(app.label for app in [apps.get_containing_app_config(self.__module__)] if app)):
            raise CommandError(f"The database {database_name()} is new or out of date. Run `migrate` first.")

    def handle(self, *args: Any, run: Callable[..., None], **options: Any) -> None:
        try:
            run(self, **options)
        except UnicodeError as error:
            raise CommandError("An argument is not valid Unicode text.") from error

    def print_json(self, value: object) -> None:
        self.stdout.write(json.dumps(value, cls=DjangoJSONEncoder, indent=2))

    def table(self, columns: Sequence[str], rows: Iterable[Sequence[object]], *, as_json: bool = False) -> None:
        """In JSON each row is an object, with the columns' names."""
        if as_json:
            self.print_json([dict(zip(columns, row, strict=True)) for row in rows])
            return
        cells = [[name.replace("_", " ").upper() for name in columns], *([*map(shown, row)] for row in rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        for row in cells:
            self.stdout.write("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def shown(value: object) -> str:
    """Format a value for the terminal. Control characters are escaped, since a remote may have written it."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return ", ".join(map(shown, value)) or "-"
    text = "-" if value is None else str(value)
    return text if text.isprintable() else repr(text)
