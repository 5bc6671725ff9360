"""The loop of a run: claim work, start it, record it, and claim more.

A turn is one short transaction for the lanes of one kind. A lane whose remote is locked, or whose turn raises, goes
on by itself, so it delays no other. The executor says what a turn does.
"""

import math
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from typing import Protocol

from django.db import connection

from outbox.core import db, log, sql
from outbox.core.announcements import deferring_announcements
from outbox.core.budget import Budget
from outbox.core.connections import borrow
from outbox.core.jobs import Counts
from outbox.engine.finder import LOOK_EVERY, Finder, Source
from outbox.engine.lanes import AHEAD_SECONDS, FAILURE_PAUSE, Claimed, Key, Lane, Offer, Places
from outbox.engine.load import Load
from outbox.engine.performer import GATHER_AHEAD, Performer, Performs
from outbox.engine.results import Failure
from outbox.engine.threads import Threads

# Seconds before a lane's next turn if the database was unavailable (growing to the longest), or the turn raised.
SHORTEST_PAUSE = 0.05
LONGEST_PAUSE = 1.0
# Seconds that a turn waits for a lock. Giving up undoes its records, so a lane that sends in batches waits out another
# worker's batch, unless it is stuck already and would hold up the other lanes again.
LOCK_WAIT = 0.1
BATCH_LOCK_WAIT = 0.3
# The most turns that wait for a lock on other threads.
MAX_WAITING = 2

# For each lane whose remote was not locked, what it has claimed; and the outcomes that were recorded, by name.
Ended = tuple[Mapping[Key, Claimed], Counter[str]]


class Work(Source, Performs, Protocol):
    def shares_turns(self, key: Key) -> bool:
        """Whether the lane's turns may be taken together with others of its kind."""

    def take_turn(self, offers: Sequence[Offer]) -> Ended:
        """Record and claim, in the open transaction."""

    def ask_for_help(self) -> None:
        """This process is what limits the rate."""


def dispatch(work: Work, budget: Budget) -> Counts:
    """Serve every lane until nothing is due or the budget is spent, and count the outcomes."""
    return _Dispatcher(work, budget).run()


class _Dispatcher:
    def __init__(self, work: Work, budget: Budget) -> None:
        self.work, self.budget = work, budget
        self.counts: Counter[str] = Counter()
        self.claiming = True
        # Work is performed on this thread where others could not see its rows, which happens only in tests.
        self.inline = db.is_private()
        self.announcements: deque[Callable[[], object]] = deque()
        self.threads, self.places, self.load = Threads(), Places(), Load()
        self.finder = Finder(work, self.places, self.hasten)
        self.lock = threading.Lock()
        self.performer = Performer(work, None if self.inline else self.threads, self.lock, self.finder.wake)
        # The lanes that are busy or have a turn to come.
        self.lanes: dict[Key, Lane] = {}
        # Turns that were taken on other threads.
        self.ended: deque[tuple[list[Offer], Ended | Exception]] = deque()
        self.has_started = True
        # Times are by the monotonic clock.
        self.linger_until = math.inf if budget.linger == math.inf else 0.0

    def run(self) -> Counts:
        with closing(self.threads), closing(self.finder):
            try:
                self.serve()
            finally:
                # Also on a timeout or Ctrl-C: what was sent must be recorded, or it is sent again.
                self.claiming = False
                with self.lock:
                    for lane in self.lanes.values():
                        lane.release_ahead()
                        lane.turn_at = 0.0
                while self.is_busy() or self.announcements:
                    self.take_turns()
                    self.announce()
                    if self.is_busy():
                        self.wait(LOOK_EVERY)
        return dict(+self.counts)

    def serve(self) -> None:
        while not (self.budget.spent and (not self.is_busy() or self.budget.hand_over())):
            if self.is_over():
                if not self.has_started:
                    return
                self.has_started = False
                self.finder.look_at_once()
            self.look()
            started = time.monotonic()
            served, has_begun = self.take_turns()
            seconds = time.monotonic() - started
            self.announce()
            self.gather(served, seconds)
            if not self.is_over():
                if self.budget.linger:
                    self.finder.listen()
                seconds = (0 if has_begun else FAILURE_PAUSE) if self.places else LOOK_EVERY
                self.wait(min(seconds, self.finder.look_at - time.monotonic()))
                self.check_load()

    def is_busy(self) -> bool:
        return any(lane.is_busy for lane in self.lanes.values())

    def is_over(self) -> bool:
        return not (self.lanes or self.places) and time.monotonic() >= self.linger_until

    def announce(self) -> None:
        """Send the signals of the last turns. While receivers are slow, answers are still recorded in time."""
        while self.announcements:
            until = time.monotonic() + LONGEST_PAUSE
            while self.announcements and time.monotonic() < until:
                self.announcements.popleft()()
            if self.announcements:
                claiming, self.claiming = self.claiming, False
                self.take_turns()
                self.claiming = claiming

    def look(self) -> None:
        try:
            self.finder.look(is_idle=not self.lanes)
        except db.UNAVAILABLE:
            if not self.is_busy():
                raise
            # Giving up now would leave every lane waiting for the slowest request.
            db.reconnect()

    def hasten(self, key: Key) -> bool:
        """If a lane that has work is under way, make sure that it has a turn to come."""
        if lane := self.lanes.get(key):
            with self.lock:
                lane.turn_at = 0.0 if lane.turn_at == math.inf else lane.turn_at
        return lane is not None

    def wait(self, seconds: float) -> None:
        """Sleep until a turn is due or something is committed, and for `seconds` at most."""
        now = time.monotonic()
        turn_at = min((lane.turn_at for lane in self.lanes.values() if not lane.is_waiting), default=math.inf)
        with self.load.waiting():
            self.finder.wait(min(seconds, turn_at - now))

    def gather(self, lanes: Sequence[Lane], seconds: float) -> None:
        """Wait for these lanes' requests as long as their turns took. Turns taken back to back would each do little."""
        if any(lane.ahead and not lane.is_in_slice for lane in lanes):
            # That lane's turns are large already, and it must not run out of rows.
            return
        until, has_waited = time.monotonic() + min(seconds, GATHER_AHEAD), False
        while any(lane.running for lane in lanes) and (left := until - time.monotonic()) > 0:
            with self.load.waiting():
                self.finder.wait(left)
            has_waited = True
        if has_waited:
            # Whatever ended those waits must end the next one too.
            self.finder.wake()

    def check_load(self) -> None:
        if self.load.was_high() and any(lane.ahead for lane in self.lanes.values()):
            with suppress(*db.UNAVAILABLE):
                self.work.ask_for_help()

    # Turns.

    def take_turns(self) -> tuple[list[Lane], bool]:
        """Give a turn to each lane whose time has come. Returns them, and whether any had waited for a place."""
        while self.ended:
            self.end_turn(*self.ended.popleft())
        with self.lock:
            now, lanes = time.monotonic(), list(self.lanes.values())
            due = [lane for lane in lanes if lane.turn_at <= now and not lane.is_waiting]
            given = self.places.share_out(lanes, due) if self.claiming else {}
            begun = [self.lanes.setdefault(key, Lane(key, standing)) for key, (standing, _) in given.items()]
            has_begun = not set(begun) <= set(due)
            groups: defaultdict[object, list[tuple[Lane, int]]] = defaultdict(list)
            for lane in dict.fromkeys([*due, *begun]):
                if lane.is_waiting:
                    continue
                places = given[lane.key][1] if lane.key in given else 0
                if places > lane.running or lane.finished or lane.ahead:
                    group = (lane.key[0], lane.standing) if self.shares_turns(lane) else lane
                    groups[group].append((lane, places))
                else:
                    self.rest(lane, None)
        for members in groups.values():
            if members[0][0].stuck_since is not None and self.may_wait():
                self.turn_elsewhere(*members[0])
            else:
                self.turn_here(members)
            self.linger_until = time.monotonic() + self.budget.linger
        return [lane for members in groups.values() for lane, _ in members], has_begun

    def shares_turns(self, lane: Lane) -> bool:
        return lane.stuck_since is None and self.work.shares_turns(lane.key)

    def may_wait(self) -> bool:
        # On SQLite every lane needs the same lock, so there is nothing to gain.
        waiting = sum(lane.is_waiting for lane in self.lanes.values())
        return not self.inline and connection.vendor == "postgresql" and waiting < MAX_WAITING

    def offer(self, lane: Lane, places: int) -> Offer:
        with self.lock:
            if lane.ahead and time.monotonic() >= lane.ahead[0][2]:
                lane.release_ahead()
            ahead = lane.wanted_ahead if not self.inline else 0
            offer = Offer(lane.key, list(lane.finished), lane.running + len(lane.ahead), places, ahead, lane.pace)
            lane.turn_at, lane.has_failed = math.inf, False
            return offer

    def turn_here(self, members: Sequence[tuple[Lane, int]]) -> None:
        offers: list[Offer] = []

        def make_offers() -> list[Offer]:
            offers.extend(self.offer(lane, places) for lane, places in members)
            return offers

        wait = BATCH_LOCK_WAIT if self.shares_turns(members[0][0]) else LOCK_WAIT
        token = sql.impatient.set(not self.inline)
        try:
            ended = self.turn(make_offers, wait)
        finally:
            sql.impatient.reset(token)
        self.end_turn(offers or make_offers(), ended)

    def turn_elsewhere(self, lane: Lane, places: int) -> None:
        """Take a turn on another thread, where it can wait for a lock without holding up the other lanes."""

        def take() -> None:
            offers = []
            try:
                with borrow():
                    offers = [self.offer(lane, places)]
                    ended = self.turn(lambda: offers, LOCK_WAIT)
            except Exception as error:
                ended = error
            self.ended.append((offers or [Offer(lane.key)], ended))
            self.finder.wake()

        self.threads.submit(take)
        lane.is_waiting = True

    def turn(self, make_offers: Callable[[], list[Offer]], lock_wait: float) -> Ended | Exception:
        try:
            with deferring_announcements(self.announcements), db.write_transaction():
                sql.limit_waits(lock_wait)
                # Results are collected only now, or a long wait for SQLite's lock could make our own rows look lost.
                return self.work.take_turn(make_offers())
        except Exception as error:
            if not isinstance(error, db.UNAVAILABLE):
                log.exception("lane.failed")
            return error

    def end_turn(self, offers: Sequence[Offer], ended: Ended | Exception) -> None:
        if isinstance(ended, db.UNAVAILABLE):
            db.reconnect()
        elif not isinstance(ended, Exception):
            self.counts.update(ended[1])
        for offer in offers:
            lane = self.lanes[offer.key]
            lane.is_waiting = False
            if not isinstance(ended, Exception) and offer.key in ended[0]:
                self.go_on(lane, offer, ended[0][offer.key])
            elif not isinstance(ended, Exception) or (len(offers) > 1 and not isinstance(ended, db.UNAVAILABLE)):
                # Its remote was locked, or the fault may be another lane's. Its next turn is one of its own.
                lane.stuck_since, lane.turn_at = time.monotonic(), 0.0
            elif isinstance(ended, db.UNAVAILABLE):
                self.postpone(lane, ended)
            else:
                self.record_singly(lane)

    def go_on(self, lane: Lane, offer: Offer, claimed: Claimed) -> None:
        now, again_in = time.monotonic(), claimed.again_in
        if failures := sum(bool(result and result.failure is Failure.OUTAGE) for _, result in offer.finished):
            self.places.note_failures(failures)
        was_stuck, lane.stuck_since = lane.stuck_since is not None, None
        if claimed.postponed or claimed.skipped_locked:
            lane.stuck_since, again_in = now, LOOK_EVERY if was_stuck else SHORTEST_PAUSE
        with self.lock:
            lane.finished[: len(offer.finished)] = claimed.postponed
            lane.running += len(claimed.items)
            lane.ahead.extend((item, claimed.places, now + AHEAD_SECONDS) for item in claimed.ahead)
            if not self.claiming:
                lane.release_ahead()
            items = [*claimed.items, *iter(lambda: lane.next_ahead(now), None)]
            if len(lane.finished) > len(claimed.postponed) and lane.turn_at == math.inf:
                again_in = 0.0
            self.rest(lane, again_in, lane.turn_at)
        self.has_started |= bool(items)
        for item in items:
            self.performer.start(lane, item)

    def rest(self, lane: Lane, again_in: float | None, latest: float = math.inf) -> None:
        """Set the time of a lane's next turn, or forget a lane that needs none."""
        lane.turn_at = latest if again_in is None else min(latest, time.monotonic() + again_in)
        if lane.ahead:
            lane.turn_at = min(lane.turn_at, lane.ahead[0][2])
        if not lane.is_busy and lane.turn_at == math.inf:
            self.finder.standings[lane.key] = self.lanes.pop(lane.key).standing

    def postpone(self, lane: Lane, error: Exception) -> None:
        now = time.monotonic()
        lane.stuck_since = lane.stuck_since or now
        stuck_for = now - lane.stuck_since
        with self.lock:
            lane.turn_at = now + min(max(stuck_for, SHORTEST_PAUSE), LONGEST_PAUSE)
            if stuck_for > LONGEST_PAUSE:
                log.warning("database.unavailable", lane=str(lane.key), error=str(error))
            if stuck_for > db.PATIENCE and lane.finished:
                log.warning("result.abandoned", lane=str(lane.key), count=len(lane.finished))
                lane.finished = []

    def record_singly(self, lane: Lane) -> None:
        """After a turn that raised, record its results one by one: the fault may be a single row's."""
        self.counts["errors"] += 1
        for finished in list(lane.finished):
            try:
                with db.write_transaction():
                    claimed, counts = self.work.take_turn([Offer(lane.key, [finished])])
                self.counts.update(counts)
                kept = claimed[lane.key].postponed
            except db.UNAVAILABLE:
                kept = [finished]
            except Exception:
                log.exception("result.lost", lane=str(lane.key))
                kept = []
            with self.lock:
                lane.finished = [*lane.finished[1:], *kept]
        lane.turn_at = time.monotonic() + LONGEST_PAUSE
