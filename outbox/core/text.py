"""Making text safe to store and to show."""

import re

from outbox.core.english import gettext_noop

# Characters that can hide or reorder text: control characters, and bidi embeddings, overrides and isolates.
# Other format characters, such as a BOM or a joiner, are a part of ordinary text.
MISLEADING = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# Tags and text areas hold values that a form sends back, so they stay as they are. Users' own "<" and ">" are escaped.
_OUTSIDE_FORMS = re.compile(rf"(<textarea\b.*?</textarea>|<[^>]*>)|{MISLEADING.pattern}", re.DOTALL)
_UNSTORABLE = re.compile(r"[\x00\ud800-\udfff]")


def is_storable(text: str) -> bool:
    """A database refuses NULs and lone surrogates."""
    return not _UNSTORABLE.search(text)


def storable(text: str, limit: int = 4096) -> str:
    """At most `limit` bytes of the text, with NULs and lone surrogates replaced."""
    return text.replace("\0", "\ufffd").encode(errors="replace")[:limit].decode(errors="ignore")


def internal_error(error: object) -> str:
    """The error to store for an exception. The exception's own text may quote a payload, so it is only logged."""
    return gettext_noop("Internal error ({type}); see the log.", type=type(error).__name__)


def one_line(text: str, limit: int = 500) -> str:
    """A remote's text on one line, safe for a database, a log and a terminal."""
    return printable(" ".join(text.replace("\ufeff", "").split())[:limit])


def printable(text: str, mark: str = "\ufffd") -> str:
    """The text with a mark in place of each line break, tab and misleading character."""
    return re.sub(r"[\t\n\r\u2028\u2029]", mark, MISLEADING.sub(mark, text))


def with_controls_shown(html: str) -> str:
    """The page with each misleading character shown by its number, as in "[U+202E]"."""
    if not MISLEADING.search(html):
        return html
    return _OUTSIDE_FORMS.sub(lambda found: found[1] or f"[U+{ord(found[0]):04X}]", html)


def dotted_name(function: object) -> str:
    """A function's name for errors, which is the same if its module is imported twice."""
    return f"{getattr(function, '__module__', '')}.{getattr(function, '__qualname__', function)}"
