"""Text that is fit to be stored."""

import re

_UNSTORABLE = re.compile(r"[\x00\ud800-\udfff]")


def is_storable(text: str) -> bool:
    """A database refuses NULs and lone surrogates."""
    return not _UNSTORABLE.search(text)


def storable(text: str, limit: int = 4096) -> str:
    """At most `limit` bytes of the text, with NULs and lone surrogates replaced."""
    return text.replace("\0", "\ufffd").encode(errors="replace")[:limit].decode(errors="ignore")


def internal_error(error: object) -> str:
    """What a row says of an exception. The exception's own text, which may quote a payload, is for the log."""
    return f"Internal error ({type(error).__name__}); see the log."


def one_line(text: str, limit: int = 500) -> str:
    """A remote's text on one line, safe for a database, a log and a terminal."""
    words = " ".join(text.split())[:limit]
    return "".join(character if character.isprintable() else "\ufffd" for character in words)
