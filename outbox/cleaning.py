"""Values as people type and paste them. It is imported while the standalone site's settings load."""

import contextlib
import os
import re
import string
from collections.abc import Callable
from pathlib import Path
from typing import Any

from django.utils.module_loading import import_string

# Returns the value to use, or raises ValueError with a sentence, or with the rest of one ("must be ...").
Cleaner = Callable[[Any], Any]

BOM = "\ufeff"
DAY = 86_400
# With what a web page or a word processor adds to a copy.
_BLANK = string.whitespace + BOM + "\xa0\u200b"


def trimmed(text: str) -> str:
    return text.strip(_BLANK)


def split_lines(text: str) -> list[str]:
    # Not splitlines(), which also splits at characters that a JSON string or a secret may hold.
    return re.split(r"\r\n|\r|\n", text)


def lines(text: str) -> list[str]:
    """Each is trimmed: files that were joined leave a BOM in the middle."""
    return [trimmed(line) for line in split_lines(text)]


def words(text: str) -> list[str]:
    return trimmed(text).replace(",", " ").split()


def local_path(text: str) -> Path:
    # Not Path.expanduser(), which raises on a name such as ~$report.docx.
    return Path(os.path.expanduser(text))  # noqa: PTH111


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"must be text, not {type(value).__name__}")
    return value


def number(kind: type, low: float, high: float) -> Cleaner:
    """Numbers may arrive as text, from the environment or the command line."""

    def clean(value: Any) -> Any:
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            if not isinstance(value, bool) and low <= float(value) == kind(float(value)) <= high:
                return kind(float(value))
        what = "a whole number" if kind is int else "a number"
        raise ValueError(f"must be {what} from {low:,} to {high:,}, not {value!r}")

    return clean


def class_with(method: str) -> Cleaner:
    """For the dotted path of a class that has this method."""

    def clean(value: Any) -> type:
        try:
            found = import_string(text(value))
        except (ImportError, TypeError, ValueError) as error:
            raise ValueError(f"must be the dotted path of a class: {error}") from None
        if not (isinstance(found, type) and callable(getattr(found, method, None))):
            raise ValueError(f"must name a class with the method `{method}`, and {value!r} is not one")
        return found

    return clean
