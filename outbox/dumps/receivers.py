"""Loading a dump into a database in which `migrate` has already made remotes, schedules and groups.

Those rows have the same names as rows in the dump, but other primary keys, so the dump's rows replace them.
"""

from functools import partial
from typing import Any

from django.apps import apps
from django.core import serializers
from django.db import connections, transaction
from django.db.models import Max, Model, QuerySet
from django.db.models.signals import pre_save

from outbox.engine.cluster import TASK
from outbox.models import BulkBatch, ReadyGroup, Remote
from outbox.models.logs import Entry

# The databases that are being loaded, and whose sequences are still to be advanced.
_loading: set[str] = set()


def connect() -> None:
    for name in ("json", "jsonl"):
        # A host's own serializer is left in place.
        if serializers.get_serializer(name).__module__ == f"django.core.serializers.{name}":
            serializers.register_serializer(name, f"outbox.dumps.{name}")
    pre_save.connect(_replace_remote, sender=Remote)
    pre_save.connect(_replace_schedule, sender="django_q.Schedule")
    pre_save.connect(_replace_ready_group, sender=ReadyGroup)
    if apps.is_installed("django.contrib.auth"):
        pre_save.connect(_replace_group, sender="auth.Group")
    if apps.is_installed("outbox.files"):
        pre_save.connect(_replace_staging_folder, sender="outbox_files.StagingFolder")


def _with_same_name(row: Model, using: str, **names: object) -> QuerySet[Any]:
    return QuerySet(type(row), using=using).filter(**names).exclude(pk=row.pk)


def _replace_remote(instance: Remote, raw: bool, using: str, **kwargs: Any) -> None:
    if not raw:
        return
    unused = {"source": Remote.Source.SETTINGS, "messages": None, "attempts": None}
    for pk in _with_same_name(instance, using, name=instance.name, **unused).values_list("pk", flat=True):
        # Not through the ORM: rows that are already loaded may refer to this key, and mean another remote by it.
        with connections[using].cursor() as cursor:
            cursor.execute("DELETE FROM outbox_remote WHERE id = %s", [pk])
    _loading.add(using)
    transaction.on_commit(partial(_advance_sequences, using), using)


def _replace_schedule(instance: Any, raw: bool, using: str, **kwargs: Any) -> None:
    if raw and instance.func == TASK:
        _with_same_name(instance, using, func=TASK, name=instance.name).delete()


def _replace_staging_folder(instance: Any, raw: bool, using: str, **kwargs: Any) -> None:
    if raw:
        _with_same_name(instance, using, path=instance.path).delete()


def _replace_group(instance: Any, raw: bool, using: str, **kwargs: Any) -> None:
    # A migration of the host's may load groups before our tables exist.
    if not raw or ReadyGroup._meta.db_table not in connections[using].introspection.table_names():
        return
    if ReadyGroup.objects.using(using).filter(group_name=instance.name).exists():
        for pk in _with_same_name(instance, using, name=instance.name).values_list("pk", flat=True):
            # As for a remote, the memberships that are already loaded must stay.
            instance.permissions.through.objects.using(using).filter(group_id=pk).delete()
            with connections[using].cursor() as cursor:
                cursor.execute("DELETE FROM auth_group WHERE id = %s", [pk])


def _replace_ready_group(instance: ReadyGroup, raw: bool, using: str, **kwargs: Any) -> None:
    if raw and (made := ReadyGroup.objects.using(using).filter(role=instance.role).first()):
        _with_same_name(instance, using, role=instance.role).delete()
        transaction.on_commit(partial(_follow_group, instance, made.group_id, using), using)


def _follow_group(record: ReadyGroup, made_id: int, using: str) -> None:
    """With `--natural-primary` the dump's group is loaded into the one that `migrate` made, and loses its own key."""
    if apps.get_model("auth.Group").objects.using(using).filter(pk=made_id, name=record.group_name).exists():
        ReadyGroup.objects.using(using).filter(pk=record.pk).update(group_id=made_id)


def _advance_sequences(using: str) -> None:
    """`loaddata` continues each sequence from its last row, but the logs also name rows that have been deleted.

    A new row must not get the id of such a row, and with it that row's history or its place in a bulk action.
    """
    if using not in _loading:
        return
    _loading.discard(using)
    connection = connections[using]
    tables = {model._meta.label_lower: model._meta.db_table for model in apps.get_models() if model._meta.auto_field}
    batches = BulkBatch.objects.using(using).values_list("action__subject_type", "rows")
    used = dict.fromkeys(tables, 0)
    for label, rows in batches.filter(action__subject_type__in=tables).iterator():
        used[label] = max(used[label], *(pk for pk, _shown in rows))
    for log in (model for model in apps.get_models() if issubclass(model, Entry)):
        named: Any = QuerySet(log, using=using).filter(subject_type__in=tables).values_list("subject_type")
        used |= {label: max(used[label], last) for label, last in named.annotate(Max("subject_id"))}
    with connection.cursor() as cursor:
        for label in filter(used.get, used):
            for statement in _ADVANCE[connection.vendor]:
                cursor.execute(statement, {"table": tables[label], "last": used[label]})


_ADVANCE = {
    "postgresql": [
        """SELECT setval(name, greatest(nextval(name), %(last)s))
        FROM pg_get_serial_sequence(quote_ident(%(table)s), 'id') AS name"""
    ],
    "sqlite": [
        """INSERT INTO sqlite_sequence SELECT %(table)s, 0
        WHERE NOT EXISTS (SELECT 1 FROM sqlite_sequence WHERE name = %(table)s)""",
        "UPDATE sqlite_sequence SET seq = max(seq, %(last)s) WHERE name = %(table)s",
    ],
}
