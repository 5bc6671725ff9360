"""Naming things in errors."""

import difflib
from collections.abc import Collection


def unknown_key(where: str, key: object, known: Collection[str]) -> str:
    close = difflib.get_close_matches(str(key).upper(), known, n=1)
    fix = f"Did you mean {close[0]!r}?" if close else f"Choose from {', '.join(sorted(known))}."
    return f"{where} is not a setting. {fix}"


def dotted_name(function: object) -> str:
    return f"{getattr(function, '__module__', '')}.{getattr(function, '__qualname__', function)}"
