"""Reading `.env`. Errors never repeat a value, because it may be a secret."""

import io
import os
import re
from collections.abc import Collection
from pathlib import Path

from django.core.exceptions import ImproperlyConfigured
from dotenv.parser import Binding, parse_stream

from outbox.core import parsing
from outbox.core.decoding import decode

# Matches a quoted value with an escape other than \" or \\ in double quotes. Decoding it would change a secret.
_ESCAPE = re.compile(r"""'[^']*\\[\\']|"(?:[^"\\]|\\.)*\\[abfnrtv']""")
_REFERENCE = re.compile(r"\$\{\w|^\$[A-Z_]+(/|$)")


def read(path: Path, *, ours: Collection[str]) -> dict[str, str]:
    """Use python-dotenv's parser directly, because its `dotenv_values` skips a line that it cannot read."""
    try:
        text = "\n".join(parsing.lines(decode(path.read_bytes())))
    except OSError as error:
        raise ImproperlyConfigured(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise ImproperlyConfigured(f"Cannot read {path}: {error}.") from None
    entries = [entry for entry in parse_stream(io.StringIO(text)) if entry.key or entry.error]
    for entry in entries:
        if problem := _problem(entry, is_ours=entry.key in ours):
            # An entry starts with the blank lines above it.
            line = entry.original.line + len(entry.original.string) - len(entry.original.string.lstrip("\n"))
            raise ImproperlyConfigured(f"{path}, line {line}: {problem}.")
    return {str(entry.key): str(entry.value) for entry in entries}


def _problem(entry: Binding, *, is_ours: bool) -> str | None:
    name, value, typed = entry.key or "", entry.value, entry.original.string.partition("=")[2].lstrip()
    if (is_ours or entry.error) and _ESCAPE.match(typed):
        return "a backslash in the value would be read as an escape. Use double quotes, and write it twice"
    if value is None or not re.fullmatch(r"\w+", name, re.ASCII):
        return "expected NAME=value, with matching quotes if it has any. JSON goes in single quotes"
    if typed.startswith(("\u2018", "\u201c", "\u201e")):
        return f"{name} is in curly quotes. Use straight ones"
    if "\n" in typed.rstrip() and not typed.startswith("'{"):
        return f"the quotes of {name} do not close on its line. Only JSON, in single quotes, may take several lines"
    if is_ours and not typed.startswith("'") and _REFERENCE.search(value):
        return f"{name} names another variable, which is not filled in. To keep a $, use single quotes"
    try:
        os.fsencode(value)
    except UnicodeError:
        return "this locale cannot encode one of its characters. Use a UTF-8 locale, or set PYTHONUTF8=1"
    return None
