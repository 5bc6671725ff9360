"""The exceptions of a request that failed, as a sentence and a cause."""

import errno
import http.client
import socket
import ssl

import urllib3

from outbox.core.english import gettext_noop
from outbox.transport.guard import BlockedAddress
from outbox.transport.reply import Cause

# Every exception that a network failure or a malformed reply can raise.
NETWORK_ERRORS = (OSError, ValueError, http.client.HTTPException, urllib3.exceptions.HTTPError, BlockedAddress)
_NO_ROUTE = {errno.EHOSTUNREACH, errno.EHOSTDOWN, errno.ENETUNREACH, errno.ENETDOWN}
_EXHAUSTED = {errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.EAGAIN}


def root_of(error: BaseException) -> BaseException:
    # The depth is bounded, because an exception can be its own cause.
    for _ in range(20):
        cause = error.__cause__ if error.__suppress_context__ else error.__context__
        if not cause or isinstance(error, TimeoutError | ssl.SSLError | ConnectionResetError | ConnectionRefusedError):
            break
        error = cause
    return error


def describe(error: BaseException, timeout: float) -> str:
    """The text may hold a secret that the server has echoed."""
    error = root_of(error)
    if isinstance(error, TimeoutError):
        return gettext_noop("Timed out after {seconds} s", seconds=f"{timeout:g}")
    if isinstance(error, socket.gaierror):
        return gettext_noop("The name does not resolve: {error}", error=error.strerror)
    if isinstance(error, ssl.SSLError):
        return f"TLS failed: {getattr(error, 'verify_message', None) or error.strerror or error}"
    text = getattr(error, "strerror", None) or str(error)
    return (
        text
        if isinstance(error, OSError | BlockedAddress)
        else gettext_noop("Malformed reply: {type}: {error}", type=type(error).__name__, error=text)
    )


def cause_of(error: BaseException) -> Cause:
    error = root_of(error)
    if isinstance(error, socket.gaierror):
        return Cause.UNRESOLVED
    if getattr(error, "errno", None) in _EXHAUSTED and not isinstance(error, ssl.SSLError):
        return Cause.LOCAL
    if isinstance(error, TimeoutError | ConnectionError) or getattr(error, "errno", None) in _NO_ROUTE:
        return Cause.UNREACHABLE
    return Cause.OTHER
