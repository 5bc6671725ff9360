"""Naming things in errors."""

import difflib
from collections.abc import Callable, Collection

# The standalone site adds one, since its settings are typed as variables.
renamers: list[Callable[[str], str]] = []


def as_typed(sentence: str) -> str:
    """A sentence about settings, with each named as it is in this installation."""
    for rename in renamers:
        sentence = rename(sentence)
    return sentence


def unknown_key(where: str, key: object, known: Collection[str]) -> str:
    close = difflib.get_close_matches(str(key).upper(), known, n=1)
    fix = f"Did you mean {close[0]!r}?" if close else f"Choose from {', '.join(sorted(known))}."
    return f"{where} is not a setting. {fix}"


def dotted_name(function: object) -> str:
    return f"{getattr(function, '__module__', '')}.{getattr(function, '__qualname__', function)}"
