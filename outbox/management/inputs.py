"""Files and standard input, as commands read them."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from django.core.management.base import CommandError
from django.views.decorators.debug import sensitive_variables

from outbox.cleaning import local_path
from outbox.errors import OutboxError

STDIN = "-"
# UTF-32 takes four bytes for what UTF-8 holds in one.
_WIDEST = 4


def file_named_by(argument: str) -> str | None:
    """For an argument that is the text itself, `@FILE` or `-`."""
    return argument.removeprefix("@") if argument == STDIN or argument.startswith("@") else None


def _called(file: object) -> str:
    return "standard input" if file == STDIN else repr(str(file))


@contextmanager
def reading(file: object) -> Iterator[None]:
    try:
        yield
    except OutboxError:
        raise
    except OSError as error:
        raise CommandError(f"Cannot read {_called(file)}: {error.strerror}.") from None


@sensitive_variables()
def read_bytes(file: str, *, limit: int | None, room: int | None = None) -> bytes:
    """`room` is how much is read before it is plainly over the limit, if that is more than the limit."""
    if file == STDIN and not sys.stdin:
        raise CommandError("Cannot read standard input: it is closed.")
    room = room or limit
    with reading(file), nullcontext(sys.stdin.buffer) if file == STDIN else local_path(file).open("rb") as stream:
        data = stream.read(room + 1 if room else -1)
    if room and len(data) > room:
        raise CommandError(f"Cannot use {_called(file)}: it is over {limit:,} bytes.")
    return data


@sensitive_variables()
def read_text(file: str, *, limit: int | None) -> str:
    """Text in any of Unicode's encodings. The limit is on its size in UTF-8, and the caller holds it exactly."""
    data = read_bytes(file, limit=limit, room=limit and _WIDEST * (limit + 1))
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise CommandError(f"Line {line} of {_called(file)} is not Unicode text. Save it as UTF-8.") from None
