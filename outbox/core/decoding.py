"""Turning the bytes of a file into text."""

import webencodings


def decode(data: bytes) -> str:
    """Decode UTF-8, or UTF-16 with a BOM. Anything else raises ValueError with the line and the fix."""
    try:
        text: str = webencodings.decode(data, "utf-8", errors="strict")[0]
    except UnicodeDecodeError as error:
        text = error.object[: error.start].decode(error.encoding) + "\0"
    # UTF-32, and UTF-16 without a BOM, decode without an error but leave NULs.
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"line {line} is not UTF-8 text. Save it as UTF-8")
    return text


def readable(data: bytes) -> str:
    """Like `decode`, but it escapes the bytes that are not text."""
    try:
        return decode(data)
    except ValueError:
        return data.decode(errors="backslashreplace")
