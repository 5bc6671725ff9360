"""The process's libcurl multi handle: one thread and one bounded pool of connections for all messages."""

import math
import os
import resource
import select
import threading
import time
from collections import deque
from contextlib import suppress
from typing import Protocol

import pycurl

from outbox.core import log

# Seconds after which an unused connection is dropped, since a firewall may have forgotten it.
MAX_IDLE = 60
_GROUP = 8
_EVENTS = {
    pycurl.POLL_IN: select.POLLIN,
    pycurl.POLL_OUT: select.POLLOUT,
    pycurl.POLL_INOUT: select.POLLIN | select.POLLOUT,
}


def max_connections() -> int:
    """640 under the usual limit of 1,024 open files or a higher one, and the same share of a lower one."""
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return (1024 if files == resource.RLIM_INFINITY else min(files, 1024)) * 5 // 8


class Handle(pycurl.Curl):
    # What its lasting options were set from, so that the next request to the same remote need not set them again.
    configured_for: object
    transfer: "Transfer | None"


def _new_handle() -> Handle:
    # pycurl would read a default on the class in place of the instance's value.
    handle = Handle()
    handle.configured_for = handle.transfer = None
    return handle


class Transfer(Protocol):
    """Both methods are called on the multi handle's thread, and must not block."""

    def begin(self, handle: Handle) -> None:
        """Set the handle's options."""

    def end(self, handle: Handle | None, error: Exception | None) -> None:
        """There is no handle if the transfer could not begin."""


class _Multi:
    def __init__(self) -> None:
        self._multi, self._poll = pycurl.CurlMulti(), select.poll()
        self._multi.setopt(pycurl.M_SOCKETFUNCTION, self._watch)
        self._multi.setopt(pycurl.M_TIMERFUNCTION, self._set_timer)
        self._multi.setopt(pycurl.M_MAXCONNECTS, max_connections())
        self._multi.setopt(pycurl.M_MAX_TOTAL_CONNECTIONS, max_connections())
        self._timer_at = math.inf
        self._queued: deque[Transfer] = deque()
        self._running: set[Handle] = set()
        self._free: list[Handle] = []
        self._is_woken = False
        self._wake_up, self._waker = os.pipe()
        self._poll.register(self._wake_up, select.POLLIN)
        self._thread = threading.Thread(target=self._serve, name="waybill-curl", daemon=True)
        self._thread.start()

    def add(self, transfer: Transfer) -> None:
        self._queued.append(transfer)
        if not self._is_woken and threading.get_ident() != self._thread.ident:
            self._is_woken = True
            os.write(self._waker, b"!")

    def _serve(self) -> None:
        global _current
        try:
            while True:
                is_active = self._step()
                with _lock:
                    if not (is_active or self._queued):
                        _current = None
                        return
        except Exception as error:
            log.exception("curl.failed")
            with _lock:
                _current = None
            for transfer in [*self._queued, *(handle.transfer for handle in self._running if handle.transfer)]:
                transfer.end(None, error)
        finally:
            self._multi.close()
            os.close(self._wake_up)
            os.close(self._waker)

    def _step(self) -> bool:
        """Wait for the sockets, and move every transfer along. Returns False after a long time with nothing to do."""
        seconds = 0 if self._queued else min(max(self._timer_at - time.monotonic(), 0), MAX_IDLE)
        events = self._poll.poll(math.ceil(seconds * 1000))
        # In small groups, so that the requests that take the places of the first answers do not wait for the last.
        for start in range(0, len(events) or 1, _GROUP):
            for socket, event in events[start : start + _GROUP]:
                self._handle(socket, event)
            self._end_and_begin()
        return bool(events or self._running or seconds < MAX_IDLE)

    def _handle(self, socket: int, event: int) -> None:
        if socket == self._wake_up:
            os.read(socket, 1)
            self._is_woken = False
        else:
            flags = pycurl.CSELECT_IN if event & (select.POLLIN | select.POLLHUP) else 0
            flags |= pycurl.CSELECT_OUT if event & select.POLLOUT else 0
            # An error is left for libcurl to find, since the descriptor may have been reused since the poll.
            self._multi.socket_action(socket, flags)

    def _end_and_begin(self) -> None:
        self._end_finished()
        while self._queued:
            self._begin(self._queued.popleft())
        if self._timer_at <= time.monotonic():
            self._timer_at = math.inf
            self._multi.socket_action(pycurl.SOCKET_TIMEOUT, 0)
            self._end_finished()

    def _begin(self, transfer: Transfer) -> None:
        try:
            handle = self._free.pop() if self._free else _new_handle()
            transfer.begin(handle)
            self._multi.add_handle(handle)
        except Exception as error:
            transfer.end(None, error)
        else:
            handle.transfer = transfer
            self._running.add(handle)

    def _end_finished(self) -> None:
        _, succeeded, failed = self._multi.info_read()
        for handle in succeeded:
            self._end(handle, None)  # type: ignore[arg-type]
        for handle, code, message in failed:
            self._end(handle, pycurl.error(code, message))  # type: ignore[arg-type]

    def _end(self, handle: Handle, error: Exception | None) -> None:
        self._multi.remove_handle(handle)
        self._running.remove(handle)
        if handle.transfer:
            handle.transfer.end(handle, error)
        handle.transfer = None
        self._free.append(handle)

    def _watch(self, what: int, socket: int, multi: object, data: object) -> None:
        if what in _EVENTS:
            self._poll.register(socket, _EVENTS[what])
        else:
            with suppress(KeyError):
                self._poll.unregister(socket)

    def _set_timer(self, milliseconds: int) -> None:
        self._timer_at = math.inf if milliseconds < 0 else time.monotonic() + milliseconds / 1000


_lock = threading.Lock()
_current: _Multi | None = None


def add(transfer: Transfer) -> None:
    """Start a transfer, from any thread."""
    global _current
    with _lock:
        _current = _current or _Multi()
        _current.add(transfer)


def _forget() -> None:
    """A child leaves its parent's handle open, because closing it would end the parent's TLS sessions."""
    global _current, _lock
    _inherited.append(_current)
    _current, _lock = None, threading.Lock()


_inherited: list[_Multi | None] = []
os.register_at_fork(after_in_child=_forget)
