"""Large tables of messages. These run inside a project."""

from django.db import connection, transaction

from outbox import api
from outbox.models import Attempt, Message
from tests.benchmarks import bodies
from tests.benchmarks.seeds.copies import ID, Copy, insert

# Real ids are random, so a drain touches their indexes all over. The finished ones fill that space in order, which is
# quick to write, and the owed ones are scattered among them.
SCATTER = 2_654_435_761


def _names(step):
    spot = f"n * {step} % {2**32}"
    if connection.vendor == "postgresql":
        digits = f"lpad(to_hex({spot}), 8, '0') || lpad(to_hex(n), 24, '0')"
        return {"uid": f"({digits})::uuid", "key": f"'msg_' || {digits}"}
    digits = f"printf('%08x%024x', {spot}, n)"
    return {"uid": digits, "key": f"'msg_' || {digits}"}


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
        insert(Copy(message, _names(2**32 // (count + 1))), 1, count)
        insert(Copy(Attempt.objects.about(message).get(), {"subject_id": ID}), 1, count)


def owe(remote, first, count, *, streams=0):
    """Owe `count` messages numbered from `first`, as `emit` leaves them. They are dealt out to the streams in turn."""
    text = f"'{bodies.HEAD}' || ({bodies.BASE} + n) || '{bodies.TAIL}'"
    body = f"convert_to({text}, 'UTF8')" if connection.vendor == "postgresql" else f"CAST({text} AS BLOB)"
    # SQLite gives the original the id after the last copy's, so the ids leave a gap.
    columns = _names(SCATTER) | {"id": f"{ID} + {first}", "body": body}
    columns |= {"stream": f"'stream-' || (n % {streams})"} if streams else {}
    _hurry()
    with transaction.atomic():
        original = api.emit(remote, "/hook", bodies.payload(0), stream="stream-0" if streams else None)
        insert(Copy(original, columns), first, first + count - 1)
        Message.objects.filter(pk=original.pk).delete()
