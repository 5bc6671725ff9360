"""Carrying out a staff action in batches: a small one at once, and a large one in a job.

A stored batch is changed, counted and deleted in one transaction, so a killed worker neither repeats nor loses it.
"""

import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from datetime import datetime
from typing import Any

from django.contrib.auth import get_user_model
from django.db.models import QuerySet
from django.utils import translation
from django.utils.module_loading import import_string

from outbox.core import bulk, clock, db, log, sql
from outbox.core.budget import Budget
from outbox.core.english import gettext_noop
from outbox.core.jobs import Counts
from outbox.core.text import internal_error, storable
from outbox.engine import left_alone
from outbox.engine.cluster import wake
from outbox.errors import OutboxError
from outbox.models import AuditEntry, BulkAction, BulkBatch
from outbox.models.logs import audit_together, name_of

JOB = "outbox.bulk"
State = BulkAction.State
# Each row's primary key, and what staff were shown of it or None.
Batch = Sequence[Sequence[Any]]


def perform(action: BulkAction, batch: Batch, user: object) -> None:
    """Change one batch, and count what came of it on the instance.

    The action's function is given a queryset, `actor`, `reason`, its arguments and, if there is any, `shown` by key.
    It returns how many rows it changed and audited or, for each key, why that row was left alone or "".
    """
    model, pks = action.subject_model, [pk for pk, _shown in batch]
    shown = {pk: value for pk, value in batch if value is not None}
    arguments = action.arguments | ({"shown": shown} if shown else {})
    change, rows = import_string(action.function), model._default_manager.filter(pk__in=pks)
    try:
        with audit_together(action.first_entries), db.write_transaction() if action.is_atomic else nullcontext():
            result = change(rows, actor=user, reason=action.reason, **arguments)
    except OutboxError as error:
        result = dict.fromkeys(pks, storable(str(error)))
    if isinstance(result, Mapping):
        left = {pk: result.get(pk, "") for pk in pks if result.get(pk) != ""}
    else:
        left = dict.fromkeys(() if result == len(pks) else _not_audited(action, pks) if result else pks, "")
    action.reached += len(pks)
    action.changed += len(pks) - len(left)
    left_alone.explain(action.left, model, left, since=action.asked_at, audited=action.audited)


def _not_audited(action: BulkAction, pks: list[int]) -> list[int]:
    keys, entries = left_alone.subjects_of(action.subject_model, pks, action.audited)
    firsts = set(action.first_entries.values())
    # Filtering by `part_of` could read every entry of the action, for each batch.
    found = entries.values_list("subject_id", "pk", "part_of")
    done = {subject for subject, pk, part_of in found if (part_of or pk) in firsts}
    return [pk for pk in pks if keys.get(pk) not in done]


def start(action: BulkAction, batches: Sequence[Batch], user: object) -> None:
    with db.write_transaction():
        action.save()
        BulkBatch.objects.bulk_create((BulkBatch(action=action, rows=rows) for rows in batches), bulk.BATCH)
        AuditEntry.of(action, "started", actor=user, reason=action.reason, rows=action.total).save()
        wake(JOB)


def stop(action: BulkAction, *, actor: object) -> bool:
    """Change no more rows. What has been done stays done. Returns False if it had already ended."""
    with db.write_transaction():
        if is_stopped := _end(action, State.STOPPED, gettext_noop("{actor} stopped it.", actor=name_of(actor))):
            AuditEntry.of(action, "stopped", actor=actor).save()
    return is_stopped


def unfinished() -> QuerySet[BulkAction]:
    return BulkAction.objects.filter(finished_at=None).order_by("pk")


def next_due() -> datetime | None:
    return clock.now() if sql.run("SELECT 1 FROM outbox_bulkaction WHERE finished_at IS NULL LIMIT 1", []) else None


def run(budget: Budget) -> Counts:
    """Actions run in the order in which they were confirmed, since two may concern the same rows."""
    batches = 0
    while not budget.spent and (action := unfinished().first()):
        began = time.monotonic()
        with translation.override(action.language or None):
            try:
                batches += _next_batch(action)
            except Exception as error:
                if isinstance(error, db.UNAVAILABLE):
                    raise
                log.exception("job.failed", job=JOB)
                _end(action, State.FAILED, internal_error(error))
        bulk.let_others_write(began)
    return {"batches": batches} if batches else {}


def _next_batch(action: BulkAction) -> bool:
    user = get_user_model()._default_manager.filter(pk=action.actor_id).first()
    if not _may_go_on(user, action):
        text = gettext_noop("The account {actor} has lost the permission, or has been deactivated, renamed or deleted.")
        _end(action, State.STOPPED, text.format(actor=action.actor))
        return False
    row = BulkAction.objects.filter(pk=action.pk)
    with db.write_transaction() if action.is_atomic else nullcontext():
        # Stop waits for this lock, and so does another run.
        action = (row.select_for_update(no_key=True) if action.is_atomic else row).get()
        if batch := action.batches.order_by("pk").first():
            before = action.reached
            perform(action, batch.rows, user)
            _record(action, batch, before)
        if not action.batches.exists():
            _end(action, State.DONE)
    return bool(batch)


def _may_go_on(user: Any, action: BulkAction) -> bool:
    # A restore may have given the key to someone else, so the name must match too.
    if not (user and user.is_active and name_of(user) == action.actor) or (action.is_staff and not user.is_staff):
        return False
    return not action.permission or user.has_perm(action.permission)


def _record(action: BulkAction, batch: BulkBatch, before: int) -> None:
    # With no lock held, another run may have recorded this batch. A stop has not, though it deletes the batch too.
    with db.write_transaction():
        unchanged = BulkAction.objects.filter(pk=action.pk, reached=before)
        if unchanged.update(
            **{name: getattr(action, name) for name in ("reached", "changed", "left", "first_entries")}
        ):
            batch.delete()


def _end(action: BulkAction, state: str, ending: str = "") -> bool:
    with db.write_transaction():
        ended = unfinished().filter(pk=action.pk).update(state=state, ending=ending, finished_at=clock.now())
        action.batches.all().delete()
    return bool(ended)
