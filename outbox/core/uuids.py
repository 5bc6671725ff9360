"""UUIDs of version 7, which the standard library has only from Python 3.14."""

import secrets
import uuid


def uuid7(milliseconds: int) -> uuid.UUID:
    """A random UUID that starts with this Unix time."""
    noise = secrets.randbits(74)
    return uuid.UUID(int=milliseconds << 80 | 7 << 76 | (noise >> 62) << 64 | 2 << 62 | noise % 2**62)
