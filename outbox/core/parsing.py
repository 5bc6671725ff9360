"""Helpers for text that people type or paste."""

import os
import re
import string
from pathlib import Path

BOM = "\ufeff"
# Text copied from a web page or a word processor may carry no-break and zero-width spaces.
_BLANK = string.whitespace + BOM + "\xa0\u200b"


def trimmed(text: str) -> str:
    return text.strip(_BLANK)


def split_lines(text: str) -> list[str]:
    # splitlines() would also split at characters that a JSON string or a secret may contain.
    return re.split(r"\r\n|\r|\n", text)


def lines(text: str) -> list[str]:
    """Split into trimmed lines. This also drops the BOMs that concatenated files leave in the middle."""
    return [trimmed(line) for line in split_lines(text)]


def words(text: str) -> list[str]:
    return trimmed(text).replace(",", " ").split()


def local_path(text: str) -> Path:
    # Path.expanduser() would raise on a name such as ~$report.docx.
    return Path(os.path.expanduser(text))  # noqa: PTH111
