"""A child process of a cluster: how it is started, and what it does beside its work.

A child shares no lock or queue with any other. It has one connection to its parent, so it can die at any moment
without harming the rest. This module imports no model, because a spawned child imports it before Django is set up.
"""

import gc
import multiprocessing
import os
import signal
import socket
import struct
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import django
from django.apps import apps
from django.core.cache import caches
from django.db import connections
from django.utils.module_loading import import_string

from outbox.core import silence

# Apple's system libraries, which libpq, libcurl and urllib call, are not safe in a forked process.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
# Seconds between a child's signs of life, and the most that one of its loops may take while it still gives them.
PULSE = 2.0
STUCK_AFTER = 30.0
# Seconds that a child has to finish its work once its parent has died.
ORPHAN_GRACE = 10.0
CONNECT_TIMEOUT = 10
# Seconds that the parent waits for a child to take or finish a message.
_TRANSFER_TIMEOUT = 5

# The parent's end of each connection. A forked child closes its copies, or they would outlive the parent.
_parents_ends: weakref.WeakSet[Connection] = weakref.WeakSet()


def start(role: str, *arguments: Any, daemon: bool = True) -> tuple[Any, Connection]:
    """Run the function with this dotted path in a new process, and return that and the connection to it."""
    _close_connections()
    context: Any = multiprocessing.get_context(START_METHOD)
    ours, theirs = context.Pipe()
    _parents_ends.add(ours)
    with socket.socket(fileno=os.dup(ours.fileno())) as duplicate:
        for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
            duplicate.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", _TRANSFER_TIMEOUT, 0))
    process = context.Process(target=_main, args=[role, os.getpid(), theirs, arguments], daemon=daemon)
    # A signal must wait until the child has its own handlers.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        process.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    theirs.close()
    return process, ours


def _close_connections() -> None:
    """No socket may cross a fork. The parent opens none itself, but a `ready()` or a log handler of the host's may."""
    caches.close_all()
    for database in connections.all(initialized_only=True):
        database.close()
        if database.settings_dict["OPTIONS"].get("pool"):
            database.close_pool()  # type: ignore[attr-defined]


def keep_connections(settings: dict[str, Any]) -> None:
    """Have this process keep its connections to a database, and test one before each task."""
    settings.update(CONN_MAX_AGE=None, CONN_HEALTH_CHECKS=True)


def _configure_databases() -> None:
    for alias in connections:
        settings = connections.settings[alias]
        if connections[alias].vendor == "postgresql":
            settings["OPTIONS"].setdefault("connect_timeout", CONNECT_TIMEOUT)
            # A pool belongs to one process. Here it would hold idle connections, and be too small for a busy run.
            if settings["OPTIONS"].pop("pool", None):
                keep_connections(settings)
    silence.watch_connections()


class Parent:
    """A child's view of the process that started it."""

    def __init__(self, pid: int, connection: Connection) -> None:
        self.pid = pid
        # Set by a signal, or by the parent's death. The child should finish what it has begun, and return.
        self.stopping = False
        self.on_stop: Callable[[], object] = lambda: None
        self.heard_at = time.monotonic()
        self._connection = connection
        self._sending = threading.Lock()
        self._progress: dict[int, float] = {}

    def stop(self, *signal_arguments: object) -> None:
        self.stopping = True
        self.on_stop()

    def send(self, *message: Any) -> None:
        with self._sending, suppress(OSError):
            self._connection.send(message)

    def receive(self, seconds: float | None) -> Any:
        """The next message, or None if none comes in time."""
        try:
            if not self._connection.poll(seconds):
                return None
            self.heard_at = time.monotonic()
            return self._connection.recv()
        except (EOFError, OSError):
            self.stop()
            return None

    def note_progress(self) -> None:
        """A thread that has called this must keep calling it, or the process is taken to hang."""
        self._progress[threading.get_ident()] = time.monotonic()

    def pulse(self) -> NoReturn:
        while os.getppid() == self.pid:
            if all(time.monotonic() - at < STUCK_AFTER for at in list(self._progress.values())):
                self.send("pulse")
            time.sleep(PULSE)
        self.stop()
        time.sleep(ORPHAN_GRACE)
        os._exit(1)


def _main(role: str, pid: int, connection: Connection, arguments: tuple[Any, ...]) -> None:
    # The collector would otherwise write to every object of the parent's, and so copy the memory that we share.
    gc.freeze()
    for end in _parents_ends:
        end.close()
    parent = Parent(pid, connection)
    for number in STOP_SIGNALS:
        signal.signal(number, parent.stop)
    # The threads inherit the blocked signals, which then always reach the main thread.
    threading.Thread(target=parent.pulse, name="waybill-pulse", daemon=True).start()
    threading.Thread(target=_break_silent_connections, name="waybill-silence", daemon=True).start()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    _let_forks_be_stopped()
    if not apps.ready:
        django.setup()
        _close_connections()
    _configure_databases()
    import_string(role)(parent, *arguments)
    connections.close_all()


def _let_forks_be_stopped() -> None:
    """A process that a task forks must not inherit our handler: `multiprocessing.Pool` ends its own with SIGTERM."""
    mask = partial(signal.pthread_sigmask, signal.SIG_BLOCK, [signal.SIGTERM])
    unmask = partial(signal.pthread_sigmask, signal.SIG_UNBLOCK, [signal.SIGTERM])
    handler = signal.getsignal(signal.SIGTERM)

    def reset() -> None:
        if signal.getsignal(signal.SIGTERM) is handler:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        unmask()

    os.register_at_fork(before=mask, after_in_parent=unmask, after_in_child=reset)


def _break_silent_connections() -> NoReturn:
    while True:
        time.sleep(PULSE)
        silence.break_silent()
