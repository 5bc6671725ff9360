"""Why a staff action left some of the chosen rows alone."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from django.db.models import BinaryField, QuerySet

from outbox.core import bulk
from outbox.core.english import gettext_noop, in_english
from outbox.models import AuditEntry

# For each reason: the number of rows, and the names of the first few.
Left = dict[str, tuple[int, list[str]]]
NAMES = 5
# Further reasons are counted together.
REASONS = 20


def subjects_of(model: Any, pks: Sequence[int], audited: str) -> tuple[dict[int, int], QuerySet[AuditEntry]]:
    """The key of each row's subject in the audit log, which its field `audited` has, and those subjects' entries."""
    subject = model if audited == "pk" else model._meta.get_field(audited).related_model
    keys = dict(model._base_manager.filter(pk__in=pks).values_list("pk", audited))
    return keys, AuditEntry.objects.filter(subject_id__in=keys.values(), subject_type=subject._meta.label_lower)


def explain(left: Left, model: Any, given: Mapping[int, str], *, since: datetime | None, audited: str = "pk") -> None:
    """Add rows to `left`. For one that is given with no reason, say who has acted on it `since`, and its state.

    The reasons may be stored, so they are in English.
    """
    with in_english():
        _explain(left, model, given, since, audited)


def _explain(left: Left, model: Any, given: Mapping[int, str], since: datetime | None, audited: str) -> None:
    payloads = [field.name for field in model._meta.fields if isinstance(field, BinaryField)]
    for pks in bulk.chunks(sorted(given)):
        rows = model._base_manager.defer(*payloads).in_bulk(pks)
        keys, entries = subjects_of(model, pks, audited)
        last = {entry.subject_id: entry for entry in entries.order_by("pk") if not since or entry.at >= since}
        for pk in pks:
            row = rows.get(pk)
            why = given[pk] or _why(row, last.get(keys.get(pk, 0)), is_recent=bool(since))
            why = why if why in left or len(left) < REASONS else gettext_noop("There were other reasons.")
            count, names = left.get(why, (0, []))
            left[why] = count + 1, [*names, str(row or f"#{pk}")] if len(names) < NAMES else names


def _why(row: Any, entry: AuditEntry | None, *, is_recent: bool) -> str:
    if row is None:
        return gettext_noop("Deleted meanwhile.")
    said = []
    if entry:
        first, last = (
            gettext_noop("{actor} got there first: {action}."),
            gettext_noop("Last action: {action}, by {actor}."),
        )
        said.append((first if is_recent else last).format(actor=entry.actor, action=entry.action))
    if getattr(row, "is_in_flight", False):
        said.append(gettext_noop("State now: {state}.", state=gettext_noop("In flight")))
    elif hasattr(row, "get_state_display"):
        said.append(gettext_noop("State now: {state}.", state=row.get_state_display()))
    return " ".join(said) or (
        gettext_noop("Changed meanwhile.") if is_recent else gettext_noop("The action does not apply.")
    )
