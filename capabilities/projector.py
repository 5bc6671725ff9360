"""Copying decisions to the registry. Each module is a lane, with one request in flight."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from django.db import transaction
from django.utils import timezone

from capabilities import drift, registry, signals, wire
from capabilities.models import MIXED, ModuleDecision, merged
from capabilities.wire import Answer
from outbox import remotes
from outbox.engine import db, log
from outbox.engine.budget import Budget
from outbox.engine.jobs import Counts
from outbox.engine.outcomes import Done, Outcome, Wait
from outbox.engine.pump import Claimed, Finished, pump
from outbox.engine.rows import LEASE_MARGIN, twin
from outbox.models import Attempt, AuditEntry, Remote

ACTOR = "projector"


@dataclass(frozen=True)
class _Send:
    remote: Remote
    # As it was when it was claimed.
    decision: ModuleDecision

    @property
    def disables_first(self) -> bool:
        """`alreadyEnabled` compares nothing, so other terms must be taken off before ours can go on."""
        return self.decision.enabled and self.decision.held_terms == MIXED


def project(budget: Budget) -> Counts:
    """Send each decision that is due."""
    # Decisions are rare, and the next one wakes a pass of its own.
    budget.linger = 0
    return pump(_Modules(), budget)


def next_due() -> datetime | None:
    return registry.next_due(ModuleDecision)


class _Modules:
    def due_times(self) -> dict[str, datetime]:
        owed: Any = ModuleDecision.objects.owed().values_list("slug", "due_at")
        return dict(owed) if next_due() else {}

    def open(self, key: str) -> "_Lane":
        return _Lane(key)

    def perform(self, item: _Send) -> Answer:
        remote, decision = item.remote, item.decision
        if not decision.enabled:
            return _disable(remote, decision.slug, decision.reason)
        if item.disables_first:
            answer = _disable(remote, decision.slug, "To be enabled again with another version or config.")
            if answer.error:
                return replace(answer, error=f"Disabling it first: {answer.error}")
        payload = {"capability": decision.slug, "version": decision.version}
        answer = wire.ask(remote, "enable", payload | ({"config": decision.config} if decision.config else {}))
        if answer.code == "alreadyEnabled" and item.disables_first:
            return replace(answer, error="Another enable reached the registry just ahead of ours", permanent=False)
        return replace(_confirmed(answer, "alreadyEnabled", payload | {"enabled": True}), cleared=item.disables_first)


def _disable(remote: Remote, slug: str, reason: str) -> Answer:
    answer = wire.ask(remote, "disable", {"capability": slug} | ({"reason": reason} if reason else {}))
    return _confirmed(answer, "notEnabled", {"capability": slug, "enabled": False})


def _confirmed(answer: Answer, as_good: str, state: dict[str, Any]) -> Answer:
    """A success only if the registry reports `state`, or says with the code `as_good` that it was so already."""
    if answer.code == as_good:
        return Answer(reply=answer.reply)
    # Of its members, only the version is optional.
    reported = {"version": state.get("version")} | answer.payload
    if answer.error or (state.items() <= reported.items() and reported["enabled"] is state["enabled"]):
        return answer
    return answer.doubted("The reply reports another state than the one that was asked for")


class _Lane:
    def __init__(self, slug: str) -> None:
        self.rows = ModuleDecision.objects.filter(slug=slug)
        self.counts: Counter[str] = Counter()

    def claim(self, room: int, running: int) -> Claimed[_Send]:
        remote = registry.active_remote() if room and not running else None
        taken = self.rows.filter(due_at__lte=timezone.now()).take(1) if remote else []
        if not (remote and taken):
            return Claimed()
        row = taken[0]
        if row.lease:
            # The last worker never came back, and may have sent its request.
            _note_unanswered(row, row.held_terms)
        if row.enabled and not row.attempts:
            # Written before the first request leaves, so that a crash cannot lose it.
            row.write(held_terms=merged(row.held_terms, row.stray_terms, row.terms))
        send = _Send(remote, row)
        self.rows.claim(taken, seconds=remote.config.timeout * (1 + send.disables_first) + LEASE_MARGIN)
        return Claimed([send])

    def record(self, finished: Sequence[Finished[_Send, Answer]]) -> None:
        for each in finished:
            self._record(each.item.remote, each.item.decision, Answer.of(each.result))

    def _record(self, remote: Remote, sent: ModuleDecision, answer: Answer) -> None:
        row, now = self.rows.select_for_update(no_key=True).get(), timezone.now()
        held = row.lease == sent.lease
        # A request that outlived its lease may have landed after a later one.
        if answer.unsure or not held:
            _note_unanswered(row, sent.terms if sent.enabled else "")
        # Disabling again would undo this enable, and a registry that is always slow would never be done.
        # Should a stray enable get there first instead, the drift check writes ours again.
        if held and answer.cleared and answer.unsure:
            row.write(held_terms=sent.terms)
        outcome: Outcome
        if not held or row.generation != sent.generation:
            outcome = Wait(error="The reply was dropped, because a later decision or try has taken its place")
            self.counts["superseded"] += 1
            if held:
                row.write(lease=None, due_at=now)
        elif answer.error:
            outcome = registry.retry(answer, row.attempts)
            row.write(**row.outcome_changes(outcome, now))
            self.counts["failed"] += 1
            if answer.permanent and row.state != ModuleDecision.State.FAILED:
                _fail(row)
        else:
            outcome = Done()
            _apply(row, now)
            self.counts["projected"] += 1
        Attempt.log(remote, [(row, outcome, answer.reply)], now)
        if not answer.error:
            transaction.on_commit(lambda: remotes.note_success(remote), robust=True)


def _note_unanswered(row: ModuleDecision, terms: str) -> None:
    row.write(unanswered_at=timezone.now(), stray_terms=merged(row.stray_terms, terms))
    drift.check_within(drift.SOON)


def _apply(row: ModuleDecision, now: datetime) -> None:
    row.write(
        **row.outcome_changes(Done(), now),
        state=ModuleDecision.State.APPLIED,
        applied_at=now,
        owed_from=None,
        held_terms=row.terms if row.enabled else "",
    )
    drift.check_within(registry.HOUR)
    AuditEntry.of(row, "projected", actor=ACTOR, enabled=row.enabled, generation=row.generation).save()
    log.info("capabilities.projected", module=row.slug, enabled=row.enabled, generation=row.generation)
    db.announce(signals.module_projected, ModuleDecision, decision=twin(row))


def _fail(row: ModuleDecision) -> None:
    row.write(state=ModuleDecision.State.FAILED)
    AuditEntry.of(row, "projectionFailed", actor=ACTOR, reason=row.last_error, generation=row.generation).save()
    log.warning("capabilities.projection_failed", module=row.slug, generation=row.generation, error=row.last_error)
    db.announce(signals.projection_failed, ModuleDecision, decision=twin(row))
