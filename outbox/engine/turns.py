"""What a turn does: it records results under their leases, and claims more as far as each remote allows."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

from django.utils.functional import cached_property

from outbox.core import clock, db, log
from outbox.core.leases import LEASE_MARGIN, Leased, copy_of_row
from outbox.core.outcomes import Retry, Wait
from outbox.engine import tokens
from outbox.engine.due import lets_others_through
from outbox.engine.finder import LOOK_EVERY
from outbox.engine.items import Item
from outbox.engine.judging import DONE, LOST, Judge
from outbox.engine.kinds import Kind, Try, Turn
from outbox.engine.lanes import Claimed, Finished, Offer
from outbox.engine.results import Failure, Result
from outbox.errors import UnusableRemote
from outbox.models import Attempt, Remote
from outbox.models.logs import Logged
from outbox.remotes import health
from outbox.transport.base import BaseClient

# How long the breaker of periodic work stays open after its last failure, when nothing more is scheduled.
QUIET = timedelta(minutes=10)


class RemoteTurn:
    """One remote's part in a transaction."""

    def __init__(self, kind: Kind[Any], turn: Turn) -> None:
        self.kind, self.turn, self.remote = kind, turn, turn.remote
        self.judge = Judge(kind, turn.remote, turn.now)
        self.health, self.breaker = self.judge.health, self.judge.breaker
        self.claimed = Claimed()

    @property
    def may_send(self) -> bool:
        remote = self.remote
        return remote.mode == Remote.Mode.ACTIVE and not remote.is_withdrawn and not remote.is_waiting

    @property
    def is_probe_due(self) -> bool:
        return self.breaker.probe_at is not None and self.breaker.probe_at <= self.turn.now

    @cached_property
    def client(self) -> BaseClient | str:
        try:
            return self.kind.client_for(self.remote)
        except UnusableRemote as error:
            return str(error)

    def items(self, rows: Sequence[Any]) -> list[Item]:
        kind, tasks = self.kind, self.kind.prepare(self.turn, rows)
        batches = [rows] if kind.is_batched else [[row] for row in rows]
        return [Item(kind, self.turn, self.client, batch, task) for batch, task in zip(batches, tasks, strict=True)]

    def begin_probe(self) -> bool:
        """With the breaker open, return whether a row is to be selected as the probe."""
        kind, now, suspect = self.kind, self.turn.now, self.breaker.suspect
        if not (self.is_probe_due or lets_others_through(kind, self.breaker)):
            return False
        if kind.probe:
            self.claimed.items = [Item(kind, self.turn, self.client)]
        elif self.is_probe_due and suspect is not None and not kind.is_periodic:
            kind.rows.filter(pk=suspect, lease=None, due_at__gt=now).update(due_at=now)
        return not kind.probe

    def end_probe(self) -> None:
        if self.claimed.items:
            self.health.probe_in(self.remote.config.timeout + LEASE_MARGIN, probing=True)
        elif self.is_probe_due and self.turn.again_in is None:
            self._rest_or_close()

    def _rest_or_close(self) -> None:
        """Nothing is due that could be the probe, so the breaker cannot learn for itself that the remote is back."""
        kind, now, failed_at = self.kind, self.turn.now, self.breaker.failed_at or self.turn.now
        due_at, last_success = kind.due_time(self.remote), self.remote.last_success_at
        if due_at is None and kind.is_periodic and now < failed_at + QUIET:
            # The application may be about to push again.
            due_at = failed_at + QUIET
        seconds = (due_at - now).total_seconds() if due_at else 0
        if due_at is None or (seconds > kind.probes.cap and last_success and last_success > failed_at):
            self.breaker.close()
        else:
            self.health.probe_in(min(max(seconds, LOOK_EVERY), kind.probes.cap))


class Turns:
    """One transaction for one kind. Each remote's lock makes its limits and its breakers hold across processes."""

    def __init__(self, kind: Kind[Any], pks: list[int], holder: str = "", *, unlocked: Remote | None = None) -> None:
        self.kind, self.pks, self.holder, self.unlocked = kind, pks, holder or tokens.new_holder(), unlocked
        self.counts: Counter[str] = Counter()

    @cached_property
    def parts(self) -> dict[int, RemoteTurn]:
        """The first use takes the locks."""
        remotes = [self.unlocked] if self.unlocked else self.kind.lock_many(self.pks)
        now = clock.now()
        return {
            each.pk: RemoteTurn(self.kind, Turn(each, now, holder=self.holder, counts=self.counts)) for each in remotes
        }

    def take(self, finished: Sequence[Finished], offers: Sequence[Offer] = ()) -> None:
        """Record these results, and claim for these offers."""
        unblocked = self.kind.unblocked_by(self.record(finished)) if finished else ()
        for row in unblocked:
            self.parts[row.remote_id].turn.unblocked.append(row)
        self.claim(offers)
        self.kind.unblock(unblocked)

    # Recording.

    def record(self, finished: Sequence[Finished]) -> list[Try[Any]]:
        kind, applied = self.kind, []
        # Two processes that send to one remote would otherwise spend most of their time waiting for its lock.
        if is_early := kind.is_high_volume and len(self.pks) == 1:
            applied = self._apply_successes([each for each in finished if each.result and not each.result.failure])
        finished = [each for each in finished if each.item.turn.remote.pk in self.parts]
        remaining = [each for each in finished if not (is_early and each.result and not each.result.failure)]
        busy = self._postpone_locked(remaining)
        rows = [row for each in remaining for row in each.item.rows if id(row) not in busy]
        leased = set(map(id, kind.rows.still_leased(rows))) if rows else set()
        tries: defaultdict[RemoteTurn, list[Try[Any]]] = defaultdict(list)
        back, unsent = set(), []
        for item, result in finished:
            part = self.parts[item.turn.remote.pk]
            if result is None:
                unsent += [(row, row.release_changes(part.turn.now)) for row in item.rows if id(row) in leased]
                continue
            was_open = part.breaker.is_open
            if item.postponed_at is None:
                item.report(part.judge, result)
                if was_open and not result.failure:
                    back.add(part)
            for row in item.rows if result.failure or not is_early else ():
                if id(row) not in busy:
                    outcome = part.judge.outcome(row, result, was_open=was_open)
                    tries[part].append(_try(item, row, result, outcome, id(row) in leased))
        if not self.unlocked:
            health.save_all(part.health for part in self.parts.values())
        kind.rows.write((copy_of_row(row), changes) for row, changes in unsent)
        applied += self._apply([(part.turn, each) for part, each in tries.items()])
        for part in back if not kind.is_periodic else ():
            kind.end_backoffs(part.turn)
        return applied

    def _apply_successes(self, finished: Sequence[Finished]) -> list[Try[Any]]:
        if not finished:
            return []
        leased = set(map(id, self.kind.rows.still_leased([item.rows[0] for item, _ in finished])))
        tries = [_try(item, item.rows[0], result, DONE, id(item.rows[0]) in leased) for item, result in finished]
        return self._apply([(Turn(finished[-1].item.turn.remote, clock.now()), tries)])

    def _postpone_locked(self, finished: Sequence[Finished]) -> set[int]:
        """Keep the results of rows that the application has locked for a later turn, and return the rows' ids."""
        if self.unlocked or self.kind.is_high_volume or not self.parts:
            return set()
        [part], now = self.parts.values(), time.monotonic()
        busy = set(map(id, self.kind.locked_elsewhere(part.turn, [row for item, _ in finished for row in item.rows])))
        for item, result in finished if busy else ():
            rows, since = [row for row in item.rows if id(row) in busy], item.postponed_at or now
            if rows and now - since > db.PATIENCE:
                log.warning("result.abandoned", lane=str((self.kind, part.remote.pk)), count=len(rows))
            elif rows:
                later = Finished(replace(item, rows=rows, postponed_at=since), result)
                part.claimed.postponed = [*part.claimed.postponed, later]
        return busy

    def _apply_lost(self, part: RemoteTurn, rows: Iterable[Any]) -> None:
        tries, result = [], Result(failure=Failure.LOST, error=LOST)
        for row in rows:
            outcome = part.judge.outcome_of_lost(row)
            counted_as = "" if isinstance(outcome, Retry | Wait) and not outcome.delay else None
            known = {"row": row, "task": None, "started_at": None}
            tries.append(Try(**known, result=result, outcome=outcome, is_leased=True, counted_as=counted_as))
        self._apply([(part.turn, tries)])

    def _apply(self, applied: Sequence[tuple[Turn, list[Try[Any]]]]) -> list[Try[Any]]:
        if not applied:
            return []
        self.kind.apply_many(applied)
        entries: defaultdict[Remote, list[Logged]] = defaultdict(list)
        for turn, tries in applied:
            logged = entries[turn.remote]
            for each in tries:
                # A late answer is logged too, though it no longer changes its row.
                logged += [(each.row, each.outcome, each.result.reply)] if each.entries is None else each.entries
                if each.counted_as is None and each.is_leased:
                    self.counts[self.kind.counted_as[type(each.outcome)]] += 1
                elif each.counted_as:
                    self.counts[each.counted_as] += 1
        Attempt.log(entries, applied[0][0].now)
        return [each for _, tries in applied for each in tries]

    # Claiming.

    def claim(self, offers: Sequence[Offer]) -> None:
        sending = [(part, offer) for offer in offers if offer.places and (part := self.parts.get(offer.key[1]))]
        sending = [(part, offer) for part, offer in sending if part.may_send]
        for part, offer in sending:
            part.turn.running, part.turn.is_probe = offer.claimed, part.breaker.is_open
        selecting = [(part, offer) for part, offer in sending if not part.turn.is_probe or part.begin_probe()]
        limits: dict[RemoteTurn, int] = {}
        rooms = self.kind.room_many([part.turn for part, _ in selecting]) if selecting else []
        for (part, offer), room in zip(selecting, rooms, strict=True):
            turn, room = part.turn, min(room, 1 if part.turn.is_probe else offer.places - offer.claimed)
            turn.at_once, part.claimed.places = max(room, 0), room + offer.claimed
            may_go_ahead = self.kind.is_high_volume and part.claimed.places > 0 and not turn.is_probe
            ahead = min(offer.ahead, part.claimed.places * offer.pace) if may_go_ahead else 0
            limits[part] = max(room + ahead, 0) if turn.again_in is None else turn.at_once
        wanted = [(part, limit) for part, limit in limits.items() if limit]
        selected = self.kind.select_many([(part.turn, limit) for part, limit in wanted]) if wanted else []
        self._lease([(part, rows) for (part, _), rows in zip(wanted, selected, strict=True)])
        for part, _ in sending:
            claimed, turn = part.claimed, part.turn
            if turn.is_probe:
                part.end_probe()
            elif turn.again_in is None and len(claimed.items) >= turn.at_once:
                turn.again_in = LOOK_EVERY
            claimed.again_in, claimed.skipped_locked = turn.again_in, bool(turn.skipped)
        health.save_all(part.health for part, _ in sending if part.turn.is_probe)

    def claim_these(self, select: Callable[[Turn], Sequence[Leased]]) -> list[Item]:
        [part] = self.parts.values()
        if part.may_send:
            part.turn.is_probe = part.breaker.is_open
            self._lease([(part, select(part.turn))], lost_too=True)
        return list(part.claimed.items)

    def _lease(self, selected: Sequence[tuple[RemoteTurn, Sequence[Any]]], *, lost_too: bool = False) -> None:
        kind, taken = self.kind, []
        alike: defaultdict[tuple[float, int, bool], list[Any]] = defaultdict(list)
        for part, rows in selected:
            if relation := getattr(kind.model, "remote", None):
                for row in rows:
                    relation.field.set_cached_value(row, part.remote)
            if not lost_too and (lost := [row for row in rows if row.lease]):
                # Those that may go again at once are selected in the next turn.
                rows, part.turn.again_in = [row for row in rows if not row.lease], 0.0
                self._apply_lost(part, lost)
            if rows:
                seconds, at_once = kind.lease_seconds(part.remote), part.turn.at_once if kind.is_high_volume else None
                alike[seconds, part.claimed.places, False] += rows[:at_once]
                alike[seconds, part.claimed.places, True] += rows[len(rows[:at_once]) :]
                taken.append((part, rows, len(rows[:at_once])))
        for (seconds, places, ahead), rows in alike.items():
            kind.rows.claim(rows, seconds=seconds, lease=tokens.new(self.holder, places, ahead=ahead))
        for part, rows, at_once in taken:
            items = part.items(rows)
            part.claimed.items, part.claimed.ahead = items[:at_once], items[at_once:]


def _try(item: Item, row: Any, result: Any, outcome: Any, is_leased: bool) -> Try[Any]:
    return Try(row=row, task=item.task, started_at=item.turn.now, result=result, outcome=outcome, is_leased=is_leased)
