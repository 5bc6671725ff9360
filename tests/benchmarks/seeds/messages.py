"""Large tables of messages. These run inside a project."""

from django.db import connection, transaction

from outbox import api
from outbox.models import Attempt, Message
from tests.benchmarks import bodies
from tests.benchmarks.seeds.copies import ID, Copy, insert


def _names():
    """Like real ids, they grow with time."""
    is_postgres = connection.vendor == "postgresql"
    digits = "lpad(to_hex(n), 32, '0')" if is_postgres else "printf('%032x', n)"
    return {"uid": f"({digits})::uuid" if is_postgres else digits, "key": f"'msg_' || {digits}"}


def _hurry():
    """For this connection alone, which nobody times."""
    with connection.cursor() as cursor:
        if connection.vendor == "postgresql":
            # Skips the checks of foreign keys.
            cursor.execute("SET session_replication_role = replica")
        else:
            cursor.execute("PRAGMA cache_size = -500000")


def finish(remote, count):
    """Deliver one message, and add `count` copies of it and of its attempt."""
    message = api.emit(remote, "/hook", bodies.payload(0))
    api.flush()
    _hurry()
    with transaction.atomic():
        insert(Copy(message, _names()), 1, count)
        insert(Copy(Attempt.objects.about(message).get(), {"subject_id": ID}), 1, count)


def owe(remote, first, count, *, streams=0):
    """Owe `count` messages numbered from `first`, as `emit` leaves them. They are dealt out to the streams in turn."""
    text = f"'{bodies.HEAD}' || ({bodies.BASE} + n) || '{bodies.TAIL}'"
    body = f"convert_to({text}, 'UTF8')" if connection.vendor == "postgresql" else f"CAST({text} AS BLOB)"
    # SQLite gives the original the id after the last copy's, so the ids leave a gap.
    columns = _names() | {"id": f"{ID} + {first}", "body": body}
    columns |= {"stream": f"'stream-' || (n % {streams})"} if streams else {}
    _hurry()
    with transaction.atomic():
        original = api.emit(remote, "/hook", bodies.payload(0), stream="stream-0" if streams else None)
        insert(Copy(original, columns), first, first + count - 1)
        Message.objects.filter(pk=original.pk).delete()
