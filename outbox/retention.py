"""Trimming finished work, in small batches. Owed work, money and the audit log are never touched."""

import math
from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from django.db.models import Exists, ManyToOneRel, OuterRef, QuerySet
from django.utils import timezone

from outbox import panels
from outbox.engine import log
from outbox.engine.budget import Budget
from outbox.engine.db import write_transaction
from outbox.engine.jobs import Counts
from outbox.models import Attempt
from outbox.options import MAX_DAYS, options

BATCH = 500


class Trimmer:
    """What a panel's `trim` is given. Work that is not a query, such as emptying a trash, minds `budget` itself."""

    def __init__(self, budget: Budget, days: float) -> None:
        now = timezone.now()
        self.budget = budget
        # What finished before this loses its payload.
        self.old = now - timedelta(days=days)
        # What finished before this, much earlier, loses its row, and its key is no longer a repeat.
        self.forgotten = now - timedelta(days=max(options().key_retention_days, days))
        self.counts: Counter[str] = Counter()

    def update(self, name: str, rows: QuerySet[Any], **values: Any) -> None:
        """Give rows values that take them out of `rows`. They are counted under `name`."""
        self._in_batches(name, rows, lambda batch: batch.update(**values))

    def delete(self, name: str, rows: QuerySet[Any]) -> None:
        """Delete rows, but none that another row points at: that could cascade into anyone's rows."""
        for relation in rows.model._meta.get_fields(include_hidden=True):
            if isinstance(relation, ManyToOneRel):
                pointing = {relation.field.attname: OuterRef(relation.field.target_field.name)}
                rows = rows.exclude(Exists(QuerySet(relation.field.model).filter(**pointing)))
        self._in_batches(name, rows, QuerySet.delete)

    def _in_batches(self, name: str, rows: QuerySet[Any], trim: Callable[[QuerySet[Any]], object]) -> None:
        while not self.budget.spent and (pks := list(rows.values_list("pk", flat=True)[:BATCH])):
            with write_transaction():
                # Waiting for a row that a caller holds could deadlock with that caller.
                chosen = rows.filter(pk__in=pks).select_for_update(skip_locked=True, of=["self"])
                free = list(chosen.values_list("pk", flat=True))
                trim(rows.filter(pk__in=free))
            if not free:
                return
            self.counts[name] += len(free)


def prune(budget: Budget | None = None, *, days: float | None = None) -> Counts:
    """Drop payloads and attempts after `days`. Rows stay much longer, so that their keys still count."""
    trimmer = Trimmer(budget or Budget(math.inf), options().retention_days if days is None else min(days, MAX_DAYS))
    for trim in (*(panel.trim for panel in panels.registry.values() if panel.trim), _trim_attempts):
        try:
            trim(trimmer)
        except Exception:
            log.exception("retention.failed", step=f"{trim.__module__}.{trim.__name__}")
            trimmer.counts["errors"] += 1
    return trimmer.counts


def _trim_attempts(trimmer: Trimmer) -> None:
    attempts = Attempt.objects.filter(at__lt=trimmer.old)
    # An owed row keeps its history, which is what explains it.
    for panel in panels.registry.values():
        if panel.owed:
            is_owed = Exists(panel.owed().filter(pk=OuterRef("subject_id")))
            attempts = attempts.exclude(is_owed, subject_type=panel.model._meta.label_lower)
    trimmer.delete("attempts", attempts)
