from django.apps import AppConfig
from django.db import connection

from outbox.core import silence
from outbox.engine import processes


class HurriedConfig(AppConfig):
    name = "tests.crash.hurried"

    def ready(self):
        from outbox.engine import listener, runs

        runs.RESIDENT_BUDGET = listener.PING_EVERY = silence.SUSPECT_AFTER = 1
        silence.SUSPECT_BEHIND_POOLER = processes.CONNECT_TIMEOUT = 4
        processes.PULSE = 0.2
        # As some apps do, so that there is a connection, or a pool, which could cross the fork.
        connection.ensure_connection()
