"""Values for a settings file.

Nothing here may import Django or django-q2: django-q2 reads `Q_CLUSTER` once, on import, and would
silently miss it while the settings file is still loading.
"""

from typing import Any

__all__ = ["Q_CLUSTER", "SQLITE_OPTIONS"]

Q_CLUSTER: dict[str, Any] = {
    "name": "waybill",
    "orm": "default",
    "broker_class": "outbox.engine.cluster.Broker",
    # These three govern the host's own tasks. Our jobs have their own workers and timeouts.
    "workers": 8,
    "timeout": 300,
    "retry": 900,
    # By default a failed task is run again for ever.
    "ack_failures": True,
    "catch_up": False,
    "log_level": "WARNING",
}

SQLITE_OPTIONS: dict[str, Any] = {
    "transaction_mode": "IMMEDIATE",
    "timeout": 20,
    "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL",
}
