"""Comparing the registry's list with the decisions that it has confirmed."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from django.db.models import Max
from django.utils import timezone

from capabilities import decisions, registry, wire
from capabilities.models import MIXED, DriftCheck, ModuleDecision, merged
from capabilities.wire import Answer
from outbox.engine import db, log
from outbox.engine.budget import Budget
from outbox.engine.cluster import wake
from outbox.engine.jobs import Counts
from outbox.engine.outcomes import Done, Outcome
from outbox.engine.pump import Claimed, Finished, pump
from outbox.engine.rows import LEASE_MARGIN, from_now, twin
from outbox.models import Attempt, AuditEntry, Remote

ACTOR = "drift check"
# Seconds from an unanswered send to the first check. The gap then doubles, since it may land later still.
SOON = 5
# An unanswered request is taken to have landed by now, if it ever will.
LATEST = timedelta(hours=1)


@dataclass(frozen=True, kw_only=True)
class _Question:
    remote: Remote
    check: DriftCheck
    asked_at: datetime
    # What was applied as it was asked, which is all that the reply may judge: by key, the generation and when.
    applied: dict[int, tuple[int, datetime | None]]


def check_drift(*, actor: object, reason: str | None = None) -> None:
    """Have the registry's list compared with our decisions now, by the job."""
    decisions.name_of(actor)
    reason = decisions.clean_reason(reason)
    with db.write_transaction():
        AuditEntry.of(check_within(0), "requested", actor=actor, reason=reason).save()
        wake(registry.DRIFT)


def check_within(seconds: float) -> DriftCheck:
    """Bring the next check forward. Whoever locks decisions too has locked them first."""
    due_at = from_now(seconds)
    check = DriftCheck.objects.select_for_update(no_key=True).get_or_create(pk=1, defaults={"due_at": due_at})[0]
    # A list that is on its way was asked for too early, so its lease is taken away.
    if check.due_at is None or check.due_at > due_at or (check.lease and seconds <= SOON):
        DriftCheck.objects.write([(check, {"due_at": due_at, "lease": None, "attempts": 0})])
    return check


def compare(budget: Budget) -> Counts:
    """Make the check, if it is due."""
    budget.linger = 0
    return pump(_Registry(), budget)


def next_due() -> datetime | None:
    return registry.next_due(DriftCheck)


class _Registry:
    def due_times(self) -> dict[str, datetime]:
        due_at = next_due()
        return {"registry": due_at} if due_at else {}

    def open(self, key: str) -> "_Lane":
        return _Lane()

    def perform(self, item: _Question) -> Answer:
        answer = wire.ask(item.remote, "list", {"status": "enabled"})
        entries = answer.payload.get("capabilities")
        # Half a list would pass for drift.
        if answer.error or (isinstance(entries, list) and all(map(_is_entry, entries))):
            return answer
        return answer.doubted("The reply is not a list of capabilities")


def _is_entry(entry: Any) -> bool:
    match entry:
        case {"manifest": {"capability": str(), "version": str()}, "enabled": bool()}:
            return True
    return False


class _Lane:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()

    def claim(self, room: int, running: int) -> Claimed[_Question]:
        remote, now = registry.active_remote() if room and not running else None, timezone.now()
        taken = DriftCheck.objects.filter(due_at__lte=now).take(1) if remote else []
        if not (remote and taken):
            return Claimed()
        DriftCheck.objects.claim(taken, seconds=remote.config.timeout + LEASE_MARGIN)
        rows = ModuleDecision.objects.filter(state=ModuleDecision.State.APPLIED)
        applied = {row.pk: (row.generation, row.applied_at) for row in rows}
        return Claimed([_Question(remote=remote, check=taken[0], asked_at=now, applied=applied)])

    def record(self, finished: Sequence[Finished[_Question, Answer]]) -> None:
        for each in finished:
            self._record(each.item, Answer.of(each.result))

    def _record(self, question: _Question, answer: Answer) -> None:
        rows = ModuleDecision.objects.select_for_update(no_key=True).filter(pk__in=question.applied).order_by("pk")
        unchanged = [row for row in rows if (row.generation, row.applied_at) == question.applied[row.pk]]
        # A copy, so that the claim still stands if this transaction fails and is tried again.
        check, now = twin(question.check), timezone.now()
        self.counts["drift_checks"] += 1
        if not DriftCheck.objects.still_held([check]):
            return
        outcome: Outcome = registry.retry(answer, check.attempts) if answer.error else Done()
        # An hourly check that finds nothing new leaves nothing in the logs.
        if answer.error != check.last_error:
            Attempt.log(question.remote, [(check, outcome, answer.reply)], now)
        if answer.error and not check.last_error:
            log.warning("capabilities.drift_check_failing", error=answer.error)
        elif check.last_error and not answer.error:
            log.info("capabilities.drift_check_recovered")
        changes = check.outcome_changes(outcome, now)
        if not answer.error:
            enabled = defaultdict(set)
            for entry in answer.payload["capabilities"]:
                if entry["enabled"]:
                    enabled[entry["manifest"]["capability"]].add(entry["manifest"]["version"])
            for row in unchanged:
                self._judge(row, enabled[row.slug], question.asked_at)
            changes |= {"attempts": 0, "checked_at": now, "due_at": from_now(_gap(now))}
        check.write_if_held(**changes)

    def _judge(self, row: ModuleDecision, versions: set[str], asked_at: datetime) -> None:
        """`versions` are those that the registry has enabled."""
        found = _difference(row, versions)
        if row.unanswered_at and asked_at - row.unanswered_at >= LATEST:
            if row.enabled and merged(row.stray_terms, row.terms) == MIXED:
                found = found or "An enable on other terms went unanswered, and the list shows no config"
            row.write(unanswered_at=None, stray_terms="")
        if found:
            row.write(**row.afresh(), held_terms=MIXED if versions else row.held_terms)
            AuditEntry.of(row, "drifted", actor=ACTOR, reason=found, generation=row.generation).save()
            log.warning("capabilities.drifted", module=row.slug, generation=row.generation, found=found)
            self.counts["drifted"] += 1
            wake(registry.PROJECT)


def _difference(row: ModuleDecision, versions: set[str]) -> str:
    if not row.enabled:
        return "The registry has it enabled" if versions else ""
    if not versions:
        return "The registry does not have it enabled"
    return "" if row.version in versions else "The registry has another version enabled"


def _gap(now: datetime) -> float:
    """Seconds to the next check: an hour, or as long again as the last unanswered send is old."""
    last = ModuleDecision.objects.aggregate(at=Max("unanswered_at"))["at"]
    return min(max((now - last).total_seconds(), SOON), registry.HOUR) if last else registry.HOUR
