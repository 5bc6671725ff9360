"""Comparing the registry's list with the decisions that it has confirmed."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from django.db.models import Max

from capabilities import registry, wire
from capabilities.kinds.base import RegistryWork, acknowledge_on_commit
from capabilities.models import MIXED, DriftCheck, ModuleDecision, merged
from outbox.core import log
from outbox.core.english import gettext_noop
from outbox.core.leases import copy_of_row, from_now
from outbox.engine.cluster import wake
from outbox.engine.kinds import Try, Turn, register
from outbox.engine.results import Result
from outbox.models import AuditEntry, Remote
from outbox.transport.client import Client

ACTOR = gettext_noop("drift check")
# Seconds from an unanswered request to the first check. The gap then doubles, as the request may arrive later.
SOON = 5
# An unanswered request is assumed to arrive within this time, or never.
LATEST = timedelta(hours=1)


@dataclass(frozen=True, kw_only=True)
class _ListRequest:
    remote: Remote
    asked_at: datetime
    # The generation and `applied_at` of each decision that was applied when the list was requested, by primary key. The
    # reply is compared with these decisions only.
    applied: dict[int, tuple[int, datetime | None]]


def check_within(seconds: float) -> DriftCheck:
    """Make the next check due within this time."""
    due_at = from_now(seconds)
    check = DriftCheck.objects.select_for_update(no_key=True).get_or_create(pk=1, defaults={"due_at": due_at})[0]
    # A list request in flight was sent too early to count, so end its lease and ignore its reply.
    if check.due_at is None or check.due_at > due_at or (check.lease and seconds <= SOON):
        DriftCheck.objects.write([(check, {"due_at": due_at, "lease": None, "attempts": 0})])
    return check


def check_again_if_failing() -> None:
    """The registry has just answered, so the last check's error may no longer hold."""
    if DriftCheck.objects.exclude(last_error="").not_in_flight().exists():
        check_within(SOON)


def _is_entry(entry: Any) -> bool:
    match entry:
        case {"manifest": {"capability": str(), "version": str()}, "enabled": bool()}:
            return True
    return False


@register
class DriftChecks(RegistryWork[DriftCheck]):
    name, model, job = "drift_checks", DriftCheck, registry.DRIFT

    def prepare(self, turn: Turn, rows: Sequence[DriftCheck]) -> list[_ListRequest]:
        decided = ModuleDecision.objects.filter(state=ModuleDecision.State.APPLIED)
        applied = {row.pk: (row.generation, row.applied_at) for row in decided}
        return [_ListRequest(remote=turn.remote, asked_at=turn.now, applied=applied) for _check in rows]

    def perform(self, request: _ListRequest, client: Client) -> Result:
        answer = wire.ask(request.remote, "list", {"status": "enabled"})
        entries = answer.payload.get("capabilities")
        # An incomplete list would look like drift.
        if not answer.error and not (isinstance(entries, list) and all(map(_is_entry, entries))):
            answer = answer.as_unsure(gettext_noop("The reply is not a list of capabilities"))
        return answer.as_result()

    def apply(self, turn: Turn, tries: Sequence[Try[DriftCheck]]) -> None:
        for each in tries:
            check, error = copy_of_row(each.row), each.result.error
            each.counted_as = "drift_checks"
            acknowledge_on_commit(each.result)
            # Log an attempt only when the check's result has changed.
            if each.is_leased and error == check.last_error:
                each.entries = []
            if not each.is_leased:
                continue
            if error and not check.last_error:
                log.warning("capabilities.drift_check_failing", error=error)
            elif check.last_error and not error:
                log.info("capabilities.drift_check_recovered")
            changes = check.outcome_changes(each.outcome, turn.now)
            if not error:
                found, is_whole = _compare(each.task, each.result.data.payload["capabilities"])
                turn.counts["drifted"] += len(found)
                due_at = from_now(_gap(turn.now) if is_whole else SOON)
                changes |= {"attempts": 0, "checked_at": turn.now, "found": found, "due_at": due_at}
            check.write_if_leased(**changes)


def _compare(request: _ListRequest, entries: list[Any]) -> tuple[dict[str, str], bool]:
    """Returns how each module that has drifted differs, and whether no decision was skipped because it was locked."""
    enabled = defaultdict(set)
    for entry in entries:
        if entry["enabled"]:
            enabled[entry["manifest"]["capability"]].add(entry["manifest"]["version"])
    compared = ModuleDecision.objects.filter(pk__in=request.applied)
    rows = compared.take()
    unchanged = [row for row in rows if (row.generation, row.applied_at) == request.applied[row.pk]]
    found = {row.slug: how for row in unchanged if (how := _judge(row, enabled[row.slug], request.asked_at))}
    return found, len(rows) == compared.count()


def _judge(row: ModuleDecision, versions: set[str], asked_at: datetime) -> str:
    """Project a decision again if it has drifted, and say how. `versions` are those that the registry has enabled."""
    found = _difference(row, versions)
    if row.unanswered_at and asked_at - row.unanswered_at >= LATEST:
        if row.enabled and merged(row.stray_terms, row.terms) == MIXED:
            found = found or gettext_noop(
                "An enable with another version or config got no answer, and may have been applied"
            )
        row.write(unanswered_at=None, stray_terms="")
    if found:
        row.write(**row.restart_changes(), held_terms=MIXED if versions else row.held_terms)
        AuditEntry.of(row, "drifted", actor=ACTOR, reason=found, generation=row.generation).save()
        log.warning("capabilities.drifted", module=row.slug, generation=row.generation, found=found)
        wake(registry.PROJECT)
    return found


def _difference(row: ModuleDecision, versions: set[str]) -> str:
    if not row.enabled:
        return gettext_noop("The registry has it enabled") if versions else ""
    if not versions:
        return gettext_noop("The registry does not have it enabled")
    return "" if row.version in versions else gettext_noop("The registry has another version enabled")


def _gap(now: datetime) -> float:
    """Seconds until the next check: the age of the last unanswered request, from SOON up to an hour."""
    last = ModuleDecision.objects.aggregate(at=Max("unanswered_at"))["at"]
    return min(max((now - last).total_seconds(), SOON), registry.HOUR) if last else registry.HOUR
