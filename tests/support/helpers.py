import io
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from django.core.management import call_command
from django.db import connection, connections
from django.utils import timezone

from outbox import api
from outbox.models import Remote
from tests.support.processes import PATIENCE


def shared_out(cases):
    """Deal slow cases out between the databases, so that each runs on only one."""
    rounds = itertools.cycle(["sqlite", "postgres"])
    return [pytest.param(case, marks=pytest.mark.only_on(next(rounds))) for case in cases]


def emit(number=0, path="/hook", remote="crm", **options):
    return api.emit(remote, path, {"n": number}, **options)


def emit_numbers(count, remote="crm", **options):
    return api.emit_many(remote, [{"path": "/hook", "payload": {"n": n}, **options} for n in range(count)])


def numbers(receiver):
    return [request.json()["n"] for request in receiver.requests]


def fresh(row):
    return type(row).objects.get(pk=row.pk)


def remote(name="crm"):
    return Remote.objects.get(name=name)


def seconds_until(moment):
    return (moment - timezone.now()).total_seconds()


def command(*arguments, out=None):
    """Run a management command, and return what it prints. Pass `out` to read that of one that fails."""
    out = out or io.StringIO()
    call_command(*map(str, arguments), stdout=out)
    return out.getvalue()


def sqlite_steps(function, *, per=100):
    """How much work SQLite does for a function, by its own count of instructions."""
    counted = []
    connection.connection.set_progress_handler(lambda: counted.append(1), per)
    try:
        function()
    finally:
        connection.connection.set_progress_handler(None, 0)
    return len(counted)


def _closing(function):
    try:
        return function()
    finally:
        connections.close_all()


@contextmanager
def in_background(function):
    """Run a function on a thread with its own connection, and yield its future."""
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(_closing, function)
        yield future
        future.result(PATIENCE)


def race(*functions):
    """Release the functions together, and return their results."""
    barrier = threading.Barrier(len(functions))

    def run(function):
        barrier.wait(PATIENCE)
        return _closing(function)

    with ThreadPoolExecutor(len(functions)) as pool:
        return list(pool.map(run, functions))


class Gate:
    """A response that blocks its requests until the `with` block ends."""

    def __init__(self, answer=200):
        self.answer = answer
        self.opened = threading.Event()

    def __call__(self, request):
        self.opened.wait(PATIENCE)
        return self.answer

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.opened.set()


class Meter:
    """An answer that notes how many requests were being answered at once."""

    def __init__(self, seconds):
        self.seconds, self.now, self.most = seconds, 0, 0
        self.lock = threading.Lock()

    def __call__(self, request):
        with self.lock:
            self.now += 1
            self.most = max(self.most, self.now)
        threading.Event().wait(self.seconds)
        with self.lock:
            self.now -= 1
        return 200
