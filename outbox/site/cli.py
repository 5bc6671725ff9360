"""The entry point of `manage.py` and of the installed `waybill` command."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from django.core.management import CommandError, execute_from_command_line

from outbox.management.endings import ending_quietly, explaining
from outbox.site.environment import Environment

SETTINGS = "outbox.site.settings"
# These work with no database.
_NEED_NO_DATA = {"check", "diffsettings", "makemigrations", "sendtestemail", "shell", "sqlmigrate", "test"}
HELP = """\
usage: {name} COMMAND [ARGUMENT ...]

Waybill's standalone site. `{name} up --demo` runs a demo.

  up              Serve the admin and run every job
  outbox          Status, remotes and messages
  webhooks        Customers' endpoints and their events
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
        else:
            _run(arguments)


def _version() -> str:
    try:
        return f"Waybill {metadata.version('django-waybill')}"
    except metadata.PackageNotFoundError:
        return "Waybill, not installed"


@contextlib.contextmanager
def _data_folder(arguments: list[str]) -> Iterator[None]:
    """Loading the settings makes the data folder. Use a temporary one for a command that must not leave one behind."""
    is_ours = os.environ["DJANGO_SETTINGS_MODULE"] == SETTINGS and not any(
        a.startswith("--settings") for a in arguments
    )
    if is_ours and (arguments[0] == "help" or {"--help", "-h"} & set(arguments) or not _keeps_folder(arguments[0])):
        with tempfile.TemporaryDirectory() as os.environ["WAYBILL_DATA_DIR"]:
            yield
    else:
        yield


def _keeps_folder(command: str) -> bool:
    """Whether the command may use, or make, the real data folder. Raises if it needs one that is missing."""
    values = Environment(Path(".env")).values
    folder = values.waybill_data_dir
    # An absolute path does not depend on where the command is run.
    if not _is_missing(folder) or folder.is_absolute() or command in {"up", "migrate"}:
        return True
    if values.database_url and command in {"qcluster", "shell"}:
        return True
    # With the database and the key given, only staged files and the key that signs decisions would be missed.
    is_given = values.database_url and values.waybill_secret_key and command not in {"files", "capabilities"}
    if is_given or command in _NEED_NO_DATA:
        return False
    raise CommandError(
        f"There is no data folder at {folder.resolve()}. Run this where the site's is, or set WAYBILL_DATA_DIR. "
        "To start a new site here, run `up` or `migrate`."
    )


def _is_missing(folder: Path) -> bool:
    """Any other fault of the path is left for the settings to report."""
    try:
        folder.lstat()
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False


def _run(arguments: list[str]) -> None:
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", SETTINGS)
    # Settings load before a command parses its arguments, so --demo must be handled here.
    if arguments[0] == "up" and "--demo" in arguments:
        os.environ["WAYBILL_DEMO"] = "true"
    try:
        with explaining(), _data_folder(arguments):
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
