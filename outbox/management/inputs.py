"""Reading the files and the standard input that commands are given."""

import codecs
import io
import itertools
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from django.core.management.base import CommandError
from django.views.decorators.debug import sensitive_variables

from outbox.core.decoding import decode
from outbox.core.parsing import local_path, trimmed
from outbox.core.text import is_storable
from outbox.errors import OutboxError

STDIN = "-"
# UTF-16, a BOM and white space make a file longer than the value in it, so this many times a limit is read.
_SLACK = 4


def file_named_by(argument: str) -> str | None:
    """Return the file that `@FILE` or `-` names, or None if the argument is the text itself."""
    return argument.removeprefix("@") if argument == STDIN or argument.startswith("@") else None


def _label(file: object) -> str:
    return "standard input" if file == STDIN else repr(str(file))


@contextmanager
def reading(file: object) -> Iterator[None]:
    try:
        yield
    except OutboxError:
        raise
    except OSError as error:
        raise CommandError(f"Cannot read {_label(file)}: {error.strerror}.") from None


@contextmanager
def _opened(file: str) -> Iterator[Any]:
    if file == STDIN and not sys.stdin:
        raise CommandError("Cannot read standard input: it is closed.")
    with reading(file), nullcontext(sys.stdin.buffer) if file == STDIN else local_path(file).open("rb") as stream:
        yield stream


@sensitive_variables()
def read_bytes(file: str, *, limit: int | None, read_at_most: int | None = None) -> bytes:
    """Refuse a file that is longer than `read_at_most`, which defaults to `limit`. The error quotes `limit`."""
    most = read_at_most or limit
    with _opened(file) as stream:
        data: bytes = stream.read(most + 1 if most else -1)
    if most and len(data) > most:
        raise CommandError(f"Cannot use {_label(file)}: it is over {limit:,} bytes.")
    return data


@sensitive_variables()
def read_text(file: str, *, limit: int | None) -> str:
    """Refuse only a file that is far over `limit`. The caller checks the exact size of the value."""
    data = read_bytes(file, limit=limit, read_at_most=limit and _SLACK * (limit + 1))
    try:
        return decode(data)
    except ValueError as error:
        raise CommandError(f"Cannot read {_label(file)}: {error}.") from None


def read_lines(file: str, *, limit: int) -> Iterator[str]:
    """Trimmed lines, one at a time, decoded as by `read_text`. Only a line that is far over `limit` is refused."""
    most = _SLACK * (limit + 1)
    with _opened(file) as stream:
        buffered = io.BufferedReader(stream)
        is_utf16 = buffered.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = io.TextIOWrapper(buffered, "utf-16" if is_utf16 else "utf-8", errors="surrogateescape")
        try:
            for number in itertools.count(1):
                try:
                    line = text.readline(most)
                except UnicodeError:
                    # UTF-16 that is cut short, which is refused below.
                    line = "\0"
                if not is_storable(line):
                    raise CommandError(
                        f"Cannot read {_label(file)}: line {number} is not UTF-8 text. Save it as UTF-8."
                    )
                if len(line) == most:
                    raise CommandError(f"Cannot use {_label(file)}: line {number} is over {limit:,} bytes.")
                if not line:
                    return
                yield trimmed(line)
        finally:
            # Otherwise they would close standard input.
            text.detach()
            buffered.detach()
