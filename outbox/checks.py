"""System checks. Each names the setting and the fix."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from django.apps import apps
from django.conf import settings
from django.core.checks import CheckMessage, Error, Warning
from django.db import DEFAULT_DB_ALIAS, connection, router

from outbox import loading, options
from outbox.apps import is_migrated
from outbox.core.leases import Leased
from outbox.core.schema import setting_name
from outbox.engine.cluster import BROKER
from outbox.models import Remote
from outbox.remotes.checks import check_declared

_USE_OURS = "Start from ours: `from outbox.conf import Q_CLUSTER`, or merge it: {**Q_CLUSTER, ...}."


def check_options(**kwargs: Any) -> list[CheckMessage]:
    return [Error(problem, id="outbox.E001") for problem in options.read()[1]]


def check_cluster(**kwargs: Any) -> list[CheckMessage]:
    cluster = getattr(settings, "Q_CLUSTER", None)
    if not isinstance(cluster, dict):
        return [Error("Q_CLUSTER is not set, so nothing would be sent.", hint=_USE_OURS, id="outbox.E002")]
    return list(_cluster_problems(cluster))


def _cluster_problems(cluster: dict[str, Any]) -> Iterator[CheckMessage]:
    timeout, retry = cluster.get("timeout"), cluster.get("retry", 60)
    if not (isinstance(timeout, int) and isinstance(retry, int | float) and 0 < timeout < retry):
        yield Error(
            f"Q_CLUSTER has timeout={timeout!r} and retry={retry!r}, so a task could be started again while it runs.",
            hint="Set 'timeout' to a whole number of seconds, and 'retry' well above it.",
            id="outbox.E003",
        )
    if cluster.get("broker_class") == BROKER and cluster.get("orm") != DEFAULT_DB_ALIAS:
        yield Error(
            "Our broker keeps its queue beside the outbox, in the default database.",
            hint="Set Q_CLUSTER['orm'] to 'default', or remove 'broker_class' to use a stock broker.",
            id="outbox.E004",
        )
    if cluster.get("scheduler") is False:
        yield Warning(
            "Q_CLUSTER['scheduler'] is off, so jobs get no ticks and their heartbeats go stale.",
            hint="Turn it on for at least one cluster.",
            id="outbox.W001",
        )


def check_routing(**kwargs: Any) -> list[CheckMessage]:
    # Every app that keeps work on the engine, and the schedules that drive it.
    labels = {model._meta.app_label for model in apps.get_models() if issubclass(model, Leased)}
    models = [model for model in apps.get_models() if model._meta.app_label in labels]
    models.append(apps.get_model("django_q", "Schedule"))
    elsewhere = {
        model._meta.app_label: alias
        for model in models
        for alias in (router.db_for_read(model), router.db_for_write(model))
        if alias != DEFAULT_DB_ALIAS
    }
    return [
        Error(
            f"A router sends {label} to the database {alias!r}, so its rows would not share the caller's transaction.",
            hint=f"Have DATABASE_ROUTERS read and write {label} on 'default'.",
            id="outbox.E005",
        )
        for label, alias in elsewhere.items()
    ]


def check_database(**kwargs: Any) -> list[CheckMessage]:
    if connection.vendor not in {"sqlite", "postgresql"}:
        message = f"The default database is {connection.display_name}, which outbox does not support."
        return [Error(message, hint="Use PostgreSQL or SQLite.", id="outbox.E006")]
    if getattr(connection, "Database").__name__ == "psycopg2":  # noqa: B009
        hint = "Install Waybill with its `postgres` extra. Django then prefers psycopg 3."
        return [Error("Waybill needs psycopg 3, and Django is using psycopg2.", hint=hint, id="outbox.E006")]
    given = connection.settings_dict["OPTIONS"]
    pragmas = "".join(given.get("init_command", "").lower().split())
    unsafe = (
        str(given.get("transaction_mode")).upper() not in {"IMMEDIATE", "EXCLUSIVE"}
        or "journal_mode=wal" not in pragmas
        or any(f"synchronous={level}" in pragmas for level in ("off", "0", "normal", "1"))
    )
    if connection.vendor == "sqlite" and unsafe:
        return [
            Warning(
                "SQLite needs WAL and immediate transactions to work beside a cluster, "
                "and full sync to keep commits through a power cut.",
                hint="Set DATABASES['default']['OPTIONS'] to outbox.conf.SQLITE_OPTIONS.",
                id="outbox.W003",
            )
        ]
    return []


def check_reverse_accessors(**kwargs: Any) -> list[CheckMessage]:
    """Django reports an accessor that clashes with a field, but lets one replace a method or a property."""
    return [
        Error(
            f"Its reverse accessor replaces {model._meta.label}.{name}, which Waybill needs.",
            hint="Give the field another related_name, or '+' for no reverse accessor.",
            obj=relation.field,
            id="outbox.E007",
        )
        for model, attributes in loading.own_attributes.items()
        for relation in model._meta.related_objects
        if (name := relation.get_accessor_name()) in attributes
    ]


def check_alert_remote(databases: Sequence[str] | None = None, **kwargs: Any) -> list[CheckMessage]:
    text = setting_name("OUTBOX", "ALERT_REMOTE") + " is {!r}, but there is no such remote."
    return missing_remotes([options.read()[0].alert_remote], databases, text, id="outbox.W004")


def missing_remotes(names: Iterable[str], databases: Sequence[str] | None, text: str, *, id: str) -> list[CheckMessage]:
    """A warning for each name that a setting gives and no remote has. `text` has a place for the name."""
    missing = set(filter(None, names)) - options.read()[0].remotes.keys()
    # A remote may also be a row, which only a check that is given the database can see.
    if not (missing and databases and is_migrated()):
        return []
    missing -= set(Remote.objects.values_list("name", flat=True))
    hint = f"Declare it in {setting_name('OUTBOX', 'REMOTES')}, or add it with `outbox remote add`."
    return [Warning(text.format(name), hint=hint, id=id) for name in sorted(missing)]


CHECKS = (
    check_options,
    check_declared,
    check_alert_remote,
    check_cluster,
    check_routing,
    check_database,
    check_reverse_accessors,
)
