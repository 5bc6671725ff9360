"""Clocks that the soak can set: one for each machine, and PostgreSQL's.

A machine's is the one that Django reads. `time.time()` stays true, since remotes check signatures by it.
"""

import mmap
import os
import struct
from datetime import UTC, datetime, timedelta
from pathlib import Path

from django.utils import timezone

MACHINES = 4
_OFFSET = struct.Struct("d")
# With pg_catalog last in the search path, this takes the place of the built-in function.
SETTABLE_CLOCK = """
CREATE TABLE clock_offset AS SELECT 0::float AS seconds;
CREATE FUNCTION clock_timestamp() RETURNS timestamptz LANGUAGE sql
    AS 'SELECT pg_catalog.clock_timestamp() + make_interval(secs => seconds) FROM clock_offset';
ALTER ROLE CURRENT_USER SET search_path = public, pg_catalog
"""


class Offsets:
    """The seconds by which each machine's clock is ahead, in a file that every process maps."""

    def __init__(self, folder):
        with Path(folder, "clocks").open("a+b") as file:
            file.truncate(MACHINES * _OFFSET.size)
            self.shared = mmap.mmap(file.fileno(), 0)

    def __getitem__(self, machine):
        return _OFFSET.unpack_from(self.shared, machine * _OFFSET.size)[0]

    def __setitem__(self, machine, seconds):
        _OFFSET.pack_into(self.shared, machine * _OFFSET.size, seconds)


def follow_this_machines():
    offsets, machine = Offsets("."), int(os.environ.get("SOAK_MACHINE", 0))

    class Stepped(datetime):
        @classmethod
        def now(cls, tz=None):
            return (datetime.now(UTC) + timedelta(seconds=offsets[machine])).astimezone(tz)

    timezone.datetime = Stepped
