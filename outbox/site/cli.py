"""The entry point of `manage.py` and of the installed `waybill` command."""

import os
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from django.core.management import CommandError, execute_from_command_line

from outbox.management.endings import ending_quietly, explaining

SETTINGS = "outbox.site.settings"
HELP = """\
usage: {name} COMMAND [ARGUMENT ...]

Waybill's standalone site. `{name} up --demo` runs a demo.

  up              Serve the admin and run every job
  outbox          Status, remotes and messages
  escrow          The ledger and its crossings
  capabilities    Modules and their registry
  files           The files of a drive
  documents       Documents shared with a peer

  check           Check the settings
  migrate         Make or update the database, as `up` does
  changepassword  Set a user's password

`{name} COMMAND --help` describes a command, and `{name} help --commands` lists Django's too.
Settings come from the environment, and from .env in this folder."""


def main() -> None:
    arguments = sys.argv[1:]
    with ending_quietly():
        if arguments in ([], ["help"], ["--help"], ["-h"]):
            print(HELP.format(name=Path(sys.argv[0]).name))
        elif arguments in (["version"], ["--version"]):
            print(_version())
        elif arguments[0] == "help" or {"--help", "-h"} & set(arguments):
            # Loading the settings makes a data folder, which asking for help should not leave behind.
            with tempfile.TemporaryDirectory() as os.environ["WAYBILL_DATA_DIR"]:
                _run(arguments)
        else:
            _run(arguments)


def _version() -> str:
    try:
        return f"Waybill {metadata.version('django-waybill')}"
    except metadata.PackageNotFoundError:
        return "Waybill, not installed"


def _run(arguments: list[str]) -> None:
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", SETTINGS)
    # Settings load before a command parses its arguments, so --demo must be handled here.
    if arguments[0] == "up" and "--demo" in arguments:
        os.environ["WAYBILL_DEMO"] = "true"
    try:
        with explaining():
            execute_from_command_line()
    except CommandError as error:
        if "--traceback" in arguments:
            raise
        sys.exit(f"CommandError: {error}")
    except ModuleNotFoundError as error:
        module = os.environ["DJANGO_SETTINGS_MODULE"]
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        sys.exit(f"CommandError: Cannot import {module!r}. Unset DJANGO_SETTINGS_MODULE to use Waybill's settings.")
