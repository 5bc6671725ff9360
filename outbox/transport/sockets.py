"""Connections that enforce a deadline on the whole request, and connect only to allowed addresses.

A socket timeout bounds each read, so a slowly trickling reply never hits it. Here every look-up,
connect, write and read is given only the time that is left.
"""

import errno
import http.client
import io
import queue
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from urllib3 import HTTPConnectionPool, HTTPSConnectionPool
from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.util import wait_for_read

from outbox.core.english import gettext_noop
from outbox.transport.guard import BlockedAddress, Network, is_allowed

CUT_IN_HEADERS = "The connection was closed within the reply's headers"
_JOINED_SIZE = 16 * 1024
_BLOCK_SIZE = 256 * 1024


@dataclass(kw_only=True)
class Progress:
    """How far a request got."""

    sent: bool = False
    # Whether the connection had carried a request before.
    reused: bool = False


@dataclass(frozen=True, kw_only=True)
class Limits:
    timeout: float
    # By the monotonic clock. Without a deadline, the timeout applies to each read and write.
    deadline: float | None
    guard: tuple[Network, ...] | None
    progress: Progress = field(default_factory=Progress)


_limits: ContextVar[Limits] = ContextVar("limits")


@contextmanager
def limited(limits: Limits) -> Iterator[None]:
    token = _limits.set(limits)
    try:
        yield
    finally:
        _limits.reset(token)


def _time_left(limits: Limits) -> float:
    left = limits.timeout if limits.deadline is None else limits.deadline - time.monotonic()
    if left <= 0:
        raise TimeoutError
    return left


def _set_timeout(sock: socket.socket, limits: Limits) -> None:
    """Give the next read or write the time that is left, unless it has very nearly that already."""
    left = _time_left(limits)
    if abs((sock.gettimeout() or 0) - left) > left / 100:
        sock.settimeout(left)


def resolve(host: str, port: int | None, limits: Limits) -> list[str]:
    """Look a host up on a thread, since the resolver takes no timeout."""
    answer: queue.SimpleQueue[list[str] | Exception] = queue.SimpleQueue()

    def look_up() -> None:
        try:
            found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
            answer.put([str(entry[4][0]) for entry in found])
        except (OSError, UnicodeError) as error:
            answer.put(error)

    try:
        threading.Thread(target=look_up, name="waybill-resolver", daemon=True).start()
    except RuntimeError:
        raise OSError(errno.EAGAIN, gettext_noop("No thread can be started")) from None
    try:
        addresses = answer.get(timeout=_time_left(limits))
    except queue.Empty:
        raise TimeoutError from None
    if isinstance(addresses, Exception):
        # A resolver with no file descriptor reports an unknown name. This raises the true cause.
        socket.socket().close()
        raise addresses
    return addresses


class _TimedReader(io.RawIOBase):
    def __init__(self, raw: Any, sock: socket.socket) -> None:
        self._raw = raw
        self._sock = sock
        self._limits = _limits.get()
        self.has_ended = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> Any:
        _set_timeout(self._sock, self._limits)
        count = self._raw.readinto(buffer)
        self.has_ended = count == 0
        return count

    def close(self) -> None:
        self._raw.close()
        super().close()


class _TimedResponse(http.client.HTTPResponse):
    def __init__(self, sock: socket.socket, *args: Any, **kwargs: Any) -> None:
        super().__init__(sock, *args, **kwargs)
        self._reader = _TimedReader(self.fp.detach(), sock)
        self.fp = io.BufferedReader(self._reader)

    def begin(self) -> None:
        super().begin()
        # http.client takes the end of the connection for the end of the headers, and then the body for empty.
        if self._reader.has_ended:
            raise ConnectionError(CUT_IN_HEADERS)

    def _read_status(self) -> tuple[str, int, str]:
        # http.client skips only status 100. It would treat a 102 or a 103 as the response, and then read the real
        # response as that of the next request on the connection.
        version, status, reason = super()._read_status()  # type: ignore[misc]
        return version, http.client.CONTINUE if status < 200 else status, reason


class _Connection(HTTPConnection):
    response_class = _TimedResponse
    _unsent: bytes | None = None
    _used = False
    _cut_short = False

    @property
    def is_connected(self) -> bool:
        # After a partial upload, the server would read the next request as the rest of the body.
        return not self._cut_short and super().is_connected

    def close(self) -> None:
        self._used = self._cut_short = False
        super().close()

    def _new_conn(self) -> socket.socket:
        limits = _limits.get()
        addresses = resolve(self._dns_host, self.port, limits)
        if limits.guard is not None:
            # Connect to the addresses that were checked, so that a second DNS look-up cannot replace them.
            allowed = [address for address in addresses if is_allowed(address, limits.guard)]
            if not allowed:
                raise BlockedAddress(addresses[0])
            addresses = allowed
        while True:
            # Use at most half of the time, so that an unresponsive address leaves some for the next.
            seconds = _time_left(limits) / min(len(addresses), 2)
            try:
                sock = socket.create_connection((addresses.pop(0), self.port), seconds)
            except OSError:
                if not addresses:
                    raise
            else:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                # The TLS handshake takes this as the limit for all of itself.
                sock.settimeout(_time_left(limits))
                return sock

    def request(self, *args: Any, **kwargs: Any) -> None:
        limits = _limits.get()
        limits.progress.reused, self._used = self._used, True
        self.blocksize = _BLOCK_SIZE
        # Small writes are joined, so that a small file leaves in one packet and one system call.
        self._unsent = b""
        try:
            super().request(*args, **kwargs)
            self._write(self._unsent)
        except OSError as error:
            self._cut_short = True
            if limits.progress.sent and wait_for_read(self.sock, timeout=0):
                # A server that refuses an upload may answer and stop reading. On this error urllib3 reads the answer.
                raise BrokenPipeError from error
            raise
        finally:
            self._unsent = None

    def send(self, data: Any) -> None:
        if self.sock is None:
            # `connect` sends a tunnel's CONNECT request through this method, and that must not be buffered.
            unsent, self._unsent = self._unsent, None
            self.connect()
            self._unsent = unsent
        if self._unsent is None:
            self._write(data)
            return
        _limits.get().progress.sent = True
        if len(self._unsent) + len(data) <= _JOINED_SIZE:
            self._unsent += data
        else:
            self._write(self._unsent)
            self._unsent = b""
            self._write(data)

    def _write(self, data: bytes) -> None:
        limits, view = _limits.get(), memoryview(data)
        while view:
            _set_timeout(self.sock, limits)
            view = view[self.sock.send(view) :]


class _SecureConnection(_Connection, HTTPSConnection):
    pass


class _Pool(HTTPConnectionPool):
    ConnectionCls = _Connection


class _SecurePool(HTTPSConnectionPool):
    ConnectionCls = _SecureConnection


POOL_CLASSES = {"http": _Pool, "https": _SecurePool}
