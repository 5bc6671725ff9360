"""Trimming finished work, in small batches. Owed work, money and the audit log are never touched."""

import math
import time
from collections import Counter
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any

from django.db.models import Exists, ManyToOneRel, OuterRef, QuerySet

from outbox.core import clock, sql
from outbox.core.budget import Budget
from outbox.core.db import write_transaction
from outbox.core.jobs import Counts
from outbox.models import Alert, Attempt, BulkAction
from outbox.models.confirmation import LIFETIME, Confirmation
from outbox.monitoring import panels, tallies
from outbox.options import MAX_DAYS, options

PRUNE = "outbox.prune"
UNFINISHED = "unfinished"
BATCH = 500
CHOSEN = 50 * BATCH


class Trimmer:
    """The argument of a panel's `trim`. Other work, such as emptying a trash, must check `budget` itself."""

    def __init__(self, budget: Budget, days: float) -> None:
        now = clock.now()
        self.budget = budget
        # Rows that finished before this time lose their payloads.
        self.old = now - timedelta(days=days)
        # Rows that finished before this earlier time are deleted, and their keys can then be used again.
        self.forgotten = now - timedelta(days=max(options().key_retention_days, days))
        self.counts: Counter[str] = Counter()

    def update(self, name: str, rows: QuerySet[Any], **values: Any) -> None:
        """Update rows with values that remove them from `rows`, and count them under `name`."""
        self._in_batches(name, rows, lambda batch: batch.update(**values))

    def delete(self, name: str, rows: QuerySet[Any]) -> None:
        """Delete rows, except those that another row references, because the delete could cascade to any model."""
        for relation in rows.model._meta.get_fields(include_hidden=True):
            if isinstance(relation, ManyToOneRel):
                pointing = {relation.field.attname: OuterRef(relation.field.target_field.name)}
                rows = rows.exclude(Exists(QuerySet(relation.field.model).filter(**pointing)))
        self._in_batches(name, rows, QuerySet.delete)

    def _in_batches(self, name: str, rows: QuerySet[Any], trim: Callable[[QuerySet[Any]], object]) -> None:
        # Select many batches at once, because each query has to skip the old rows that must be kept.
        while not self.budget.spent and (pks := list(rows.values_list("pk", flat=True)[:CHOSEN])):
            before = self.counts[name]
            for start in range(0, len(pks), BATCH):
                if not self.budget.spent and (count := _trim_batch(rows, pks[start : start + BATCH], trim)):
                    self.counts[name] += count
            if self.counts[name] - before < CHOSEN // 2:
                return


def _trim_batch(rows: QuerySet[Any], pks: list[Any], trim: Callable[[QuerySet[Any]], object]) -> int:
    started = time.monotonic()
    # Select by primary key only. With the conditions of `rows` too, the planner may scan all old rows for each batch.
    table: QuerySet[Any] = QuerySet(rows.model)
    with write_transaction():
        # Waiting for a row that a caller has locked could deadlock with that caller.
        locked = list(table.filter(pk__in=pks).select_for_update(skip_locked=True).values_list("pk", flat=True))
        free = list(table.filter(Exists(rows.filter(pk=OuterRef("pk"))), pk__in=locked).values_list("pk", flat=True))
        trim(table.filter(pk__in=free))
    if len(pks) == BATCH:
        # SQLite's lock is not fair: without a pause, the drain and the application would not get it.
        time.sleep(min(time.monotonic() - started, 0.2))
    return len(free)


def prune(budget: Budget | None = None, *, days: float | None = None) -> Counts:
    """Drop payloads and attempts after `days`. Rows stay much longer, so that repeated keys are still detected."""
    trimmer = Trimmer(budget or Budget(math.inf), options().retention_days if days is None else min(days, MAX_DAYS))
    failure = None
    for trim in (_trim_monitoring, *(panel.trim for panel in panels.registry.values() if panel.trim), _trim_attempts):
        try:
            trim(trimmer)
        except Exception as error:
            # Go on trimming for the other apps, and fail the job afterwards so that the error is visible.
            failure = failure or error
    if failure:
        raise failure
    return {**+trimmer.counts, **({UNFINISHED: 1} if trimmer.budget.spent and +trimmer.counts else {})}


def next_due() -> datetime | None:
    """Now, if the last run ran out of time."""
    # The counts come as JSON text or as a dict, depending on the driver.
    last = sql.run("SELECT counts FROM outbox_heartbeat WHERE job = %s", [PRUNE])
    return clock.now() if any(UNFINISHED in counts for (counts,) in last) else None


def _trim_monitoring(trimmer: Trimmer) -> None:
    tallies.fold(trimmer.budget)
    trimmer.delete("alerts", Alert.objects.filter(cleared_at__lt=trimmer.old))
    trimmer.delete("bulk_actions", BulkAction.objects.filter(finished_at__lt=trimmer.old))
    trimmer.delete("confirmations", Confirmation.objects.filter(asked_at__lt=clock.now() - LIFETIME))


def _trim_attempts(trimmer: Trimmer) -> None:
    attempts = Attempt.objects.filter(at__lt=trimmer.old)
    # Keep the attempts of owed rows, and of related rows that a panel counts, such as stalled documents.
    for panel in panels.registry.values():
        counted = [each.rows() for each in (*panel.troubles, *panel.figures)] if panel.also_tried else []
        others = [rows for rows in counted if rows.model in panel.also_tried]
        for rows in [panel.owed(), *others] if panel.owed else others:
            is_kept = Exists(rows.filter(pk=OuterRef("subject_id")))
            attempts = attempts.exclude(is_kept, subject_type=rows.model._meta.label_lower)
    trimmer.delete("attempts", attempts)
