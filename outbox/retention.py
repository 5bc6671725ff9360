"""Trimming finished work, in small batches. Owed work and the audit log are never touched."""

from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from django.db.models import Exists, ManyToOneRel, OuterRef, QuerySet
from django.utils import timezone

from outbox.engine.db import write_transaction
from outbox.engine.jobs import Counts
from outbox.models import Attempt, Message, StreamLock
from outbox.options import MAX_DAYS, options

BATCH = 500


def prune(*, days: float | None = None) -> Counts:
    """Drop payloads and attempts after `days`. A message's row stays much longer, so its key still counts."""
    days = options().retention_days if days is None else min(days, MAX_DAYS)
    old = timezone.now() - timedelta(days=days)
    forgotten = timezone.now() - timedelta(days=max(options().key_retention_days, days))
    # An owed message keeps its history, which is what explains it.
    of_owed_message = Exists(Message.objects.owed().filter(pk=OuterRef("subject_id")))
    attempts = Attempt.objects.filter(at__lt=old).exclude(of_owed_message, subject_type=Message._meta.label_lower)
    steps: dict[str, tuple[QuerySet[Any], Callable[[QuerySet[Any]], object]]] = {
        "payloads": (
            Message.objects.filter(finished_at__lt=old, body__isnull=False),
            lambda rows: rows.update(body=None),
        ),
        "attempts": (attempts, QuerySet.delete),
        "messages": (_unreferenced(Message.objects.filter(finished_at__lt=forgotten)), QuerySet.delete),
        "stream_locks": (StreamLock.objects.filter(locked_at__lt=old), QuerySet.delete),
    }
    counts: Counter[str] = Counter()
    for name, (rows, trim) in steps.items():
        after = 0
        while pks := list(rows.filter(pk__gt=after).order_by("pk").values_list("pk", flat=True)[:BATCH]):
            with write_transaction():
                # Waiting for a row that a caller holds could deadlock with that caller.
                free = list(rows.filter(pk__in=pks).select_for_update(skip_locked=True).values_list("pk", flat=True))
                trim(rows.filter(pk__in=free))
            counts[name] += len(free)
            after = pks[-1]
    return counts


def _unreferenced(messages: QuerySet[Message]) -> QuerySet[Message]:
    """Leave a message that another app points at: deleting it could cascade into that app's rows."""
    for relation in Message._meta.get_fields(include_hidden=True):
        if isinstance(relation, ManyToOneRel):
            pointing = {relation.field.attname: OuterRef(relation.field.target_field.name)}
            messages = messages.exclude(Exists(QuerySet(relation.field.model).filter(**pointing)))
    return messages
