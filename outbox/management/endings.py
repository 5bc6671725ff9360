"""Ending a command after an expected error, with one line, the right exit status and no traceback."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from django import db
from django.core.exceptions import ImproperlyConfigured
from django.core.management.base import CommandError

from outbox.errors import OutboxError


def database_name() -> str:
    """Errors name the database, because a command that is run in the wrong folder uses a different one."""
    return repr(str(db.connection.settings_dict["NAME"]))


@contextmanager
def explaining() -> Iterator[None]:
    """Raise a user's mistake as a CommandError. `--traceback` still shows where it came from."""
    try:
        yield
    except (OutboxError, ImproperlyConfigured) as error:
        raise CommandError(str(error)) from error
    except db.Error as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise CommandError(f"Cannot use the database {database_name()}: {cause}.") from error


@contextmanager
def ending_quietly() -> Iterator[None]:
    """Exit with the usual status and no traceback on Ctrl-C or a broken pipe. Wrap the whole process in this."""
    try:
        try:
            yield
        finally:
            if sys.stdout:
                sys.stdout.flush()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        # Python flushes once more as it exits, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
