"""Copying decisions to the registry, with at most one request in flight for each module."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from capabilities import registry, signals, wire
from capabilities.kinds import drift
from capabilities.kinds.base import RegistryWork, acknowledge_on_commit
from capabilities.models import MIXED, DriftCheck, ModuleDecision, merged
from capabilities.wire import TaskResult
from outbox.core import clock, log
from outbox.core.announcements import announce
from outbox.core.english import gettext_noop
from outbox.core.leases import copy_of_row
from outbox.core.outcomes import Done, Refused, Retry, Wait
from outbox.engine.kinds import Try, Turn, register
from outbox.engine.results import Failure, Result
from outbox.models import AuditEntry, Remote
from outbox.transport.client import Client

ACTOR = "projector"


@register
class Projections(RegistryWork[ModuleDecision]):
    name, model, job = "projections", ModuleDecision, registry.PROJECT
    counted_as = {Done: "projected", Retry: "failed", Wait: "failed", Refused: "failed"}

    def lock(self, remote: int) -> Remote:
        locked = super().lock(remote)
        DriftCheck.objects.select_for_update(no_key=True).first()
        return locked

    def locked_elsewhere(self, turn: Turn, rows: Sequence[ModuleDecision]) -> list[ModuleDecision]:
        free = {row.pk for row in self.rows.filter(pk__in=[row.pk for row in rows]).take()}
        return [row for row in rows if row.pk not in free]

    def prepare(self, turn: Turn, rows: Sequence[ModuleDecision]) -> list[tuple[Remote, ModuleDecision]]:
        for row in rows:
            if row.enabled and row.attempts == 1 and not row.last_error:
                # Record the terms before the first request is sent, so that a crash cannot lose them.
                row.write(held_terms=merged(row.held_terms, row.stray_terms, row.terms))
            if row.enabled and row.held_terms == MIXED:
                # Extend the lease, because a disable is sent before the enable.
                row.renew(turn.remote.config.timeout + self.lease_seconds(turn.remote))
        return [(turn.remote, row) for row in rows]

    def perform(self, task: tuple[Remote, ModuleDecision], client: Client) -> Result:
        return _send(*task).as_result()

    def apply(self, turn: Turn, tries: Sequence[Try[ModuleDecision]]) -> None:
        locked = self.rows.in_bulk([each.row.pk for each in tries])
        for each in tries:
            _record(locked[each.row.pk], each, turn.now)
            acknowledge_on_commit(each.result)


def _send(remote: Remote, decision: ModuleDecision) -> TaskResult:
    if not decision.enabled:
        return _disable(remote, decision.slug, decision.reason)
    # The registry answers `alreadyEnabled` without comparing terms. If it may have other terms, disable it first.
    if decision.held_terms != MIXED:
        return _enable(remote, decision, is_cleared=False)
    first = _disable(remote, decision.slug, gettext_noop("To be enabled again with another version or config."))
    if first.error:
        return replace(first, error=gettext_noop("Disabling it first: {error}", error=first.error))
    answer = _enable(remote, decision, is_cleared=True)
    return replace(answer, acknowledgements=first.acknowledgements + answer.acknowledgements)


def _enable(remote: Remote, decision: ModuleDecision, *, is_cleared: bool) -> TaskResult:
    payload = {"capability": decision.slug, "version": decision.version}
    answer = wire.ask(remote, "enable", payload | ({"config": decision.config} if decision.config else {}))
    if answer.code == "alreadyEnabled" and is_cleared:
        return replace(
            answer, error=gettext_noop("Another enable reached the registry just ahead of ours"), permanent=False
        )
    return replace(_confirmed(answer, "alreadyEnabled", payload | {"enabled": True}), cleared=is_cleared)


def _disable(remote: Remote, slug: str, reason: str) -> TaskResult:
    answer = wire.ask(remote, "disable", {"capability": slug} | ({"reason": reason} if reason else {}))
    return _confirmed(answer, "notEnabled", {"capability": slug, "enabled": False})


def _confirmed(answer: TaskResult, already_code: str, state: dict[str, Any]) -> TaskResult:
    """Succeed only if the registry reports `state`, or answers `already_code` because it was in that state."""
    if answer.code == already_code:
        return TaskResult(reply=answer.reply, acknowledgements=answer.acknowledgements)
    # The version is the only member that the reply may omit.
    reported = {"version": state.get("version")} | answer.payload
    if answer.error or (state.items() <= reported.items() and reported["enabled"] is state["enabled"]):
        return answer
    return answer.as_unsure(gettext_noop("The reply reports a different state from the one that was requested"))


def _record(row: ModuleDecision, tried: Try[ModuleDecision], now: datetime) -> None:
    """`row` is the decision as it is now, and `tried.row` as it was sent."""
    sent, answer, is_lost = tried.row, TaskResult.of(tried.result), tried.result.failure is Failure.LOST
    # A request that outlived its lease may have arrived after a later one.
    if answer.unsure or not tried.is_leased:
        _note_unanswered(row, row.held_terms if is_lost else sent.terms if sent.enabled else "")
    # Do not disable again on the retry: that would undo this enable, and with a slow registry it would never finish.
    # If an older unanswered enable arrives before ours, the drift check sends ours again.
    if tried.is_leased and answer.cleared and answer.unsure:
        row.write(held_terms=sent.terms)
    # The row of a lost worker has no attempts if it was decided again meanwhile. That decision is still untried.
    if not tried.is_leased or row.generation != sent.generation or (is_lost and not row.attempts):
        tried.outcome = Wait(
            error=gettext_noop("The reply was dropped, because a later decision or try has taken its place")
        )
        tried.counted_as = "superseded"
        if tried.is_leased:
            row.write(lease=None, due_at=now)
    elif answer.error:
        row.write(**row.outcome_changes(tried.outcome, now))
        if tried.result.permanent and tried.result.failure is Failure.REJECTED and row.state != row.State.FAILED:
            _fail(row)
    else:
        _apply(row, now)


def _note_unanswered(row: ModuleDecision, terms: str) -> None:
    row.write(unanswered_at=clock.now(), stray_terms=merged(row.stray_terms, terms))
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
    drift.check_again_if_failing()
    AuditEntry.of(row, "projected", actor=ACTOR, enabled=row.enabled, generation=row.generation).save()
    log.info("capabilities.projected", module=row.slug, enabled=row.enabled, generation=row.generation)
    announce(signals.module_projected, ModuleDecision, decision=copy_of_row(row))


def _fail(row: ModuleDecision) -> None:
    row.write(state=ModuleDecision.State.FAILED)
    AuditEntry.of(row, "projectionFailed", actor=ACTOR, reason=row.last_error, generation=row.generation).save()
    log.warning("capabilities.projection_failed", module=row.slug, generation=row.generation, error=row.last_error)
    announce(signals.projection_failed, ModuleDecision, decision=copy_of_row(row))
