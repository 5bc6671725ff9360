"""The loop of a run: claim what can start now, perform it on threads, record it, and claim more.

Work is divided into lanes, one for each kind and remote. A lane's turn is one short transaction of its own,
so a slow, locked or broken lane delays no other. The executor says what a turn does.
"""

import functools
import math
import queue
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Generic, Protocol, TypeVar

from django.db import connection

from outbox.core import clock, db, log, sql
from outbox.core.announcements import deferring_announcements
from outbox.core.budget import Budget
from outbox.core.connections import borrow
from outbox.core.jobs import Counts
from outbox.engine.listener import Listener
from outbox.engine.threads import Threads

Key = TypeVar("Key", bound=Hashable)
Item = TypeVar("Item")
Result = TypeVar("Result")

# Requests in flight in one process. A lane with none may always start one more.
MAX_THREADS = 256
LOOK_EVERY = 0.2
# A turn costs about as much for one row as for sixteen, so wait about this long for more to finish. A longer wait
# would leave a slow remote below its concurrency.
GATHER = 0.002
# Seconds before a lane's next turn if the database was unavailable (growing to the longest), or the turn raised.
SHORTEST_PAUSE = 0.05
LONGEST_PAUSE = 1.0
# The most turns that wait for a lock at once, each on a thread with a shared connection.
MAX_WAITING = 2


@dataclass(frozen=True)
class Finished(Generic[Item, Result]):
    item: Item
    result: Result | Exception


@dataclass(frozen=True)
class Claimed(Generic[Item]):
    items: Sequence[Item] = ()
    # Set where a limit, and not a lack of work, stopped the claim: seconds until it is worth another.
    again_in: float | None = None
    skipped_locked: bool = False


@dataclass(frozen=True)
class _Ended(Generic[Item]):
    counts: Counter[str]
    claimed: Claimed[Item]
    postponed: Sequence[Finished[Item, Any]]


class Lane(Protocol[Item, Result]):
    """One turn of one lane. Both methods run in the same transaction."""

    # The outcomes that this turn has recorded, by name.
    counts: Counter[str]

    def record(self, finished: Sequence[Finished[Item, Result]]) -> Sequence[Finished[Item, Result]] | None:
        """Returns those that must wait for a later turn, because their rows are locked."""

    def claim(self, room: int, running: int) -> Claimed[Item]:
        """Lease up to `room` items, beside the `running` that this run has in flight."""


class Work(Protocol[Key, Item, Result]):
    def due_times(self) -> Mapping[Key, datetime]:
        """When each lane that has work can next start some."""

    def open(self, key: Key) -> Lane[Item, Result]:
        """Begin a lane's turn in the open transaction, taking whatever lock it needs."""

    def perform(self, item: Item) -> Result:
        """Runs on a thread, with no transaction open."""


def dispatch(work: Work[Key, Item, Result], budget: Budget) -> Counts:
    """Serve every lane until nothing is due or the budget is spent, and count the outcomes."""
    return _Dispatcher(work, budget).run()


class _Dispatcher(Generic[Key, Item, Result]):
    def __init__(self, work: Work[Key, Item, Result], budget: Budget) -> None:
        self.work = work
        self.budget = budget
        self.counts: Counter[str] = Counter()
        self.claiming = True
        # Work is performed on this thread where others could not see its rows, which happens only in tests.
        self.inline = db.is_private()
        self.announcements: deque[Callable[[], object]] = deque()
        self.threads = Threads()
        self.cleanup = ExitStack()
        self.listening = False
        # Results from the threads. None only ends a wait: something has been committed, or a turn has ended.
        self.inbox: queue.SimpleQueue[tuple[Key, Finished[Item, Result]] | None] = queue.SimpleQueue()
        # The lanes whose turn is on another thread, and those turns once they have ended.
        self.waiting: set[Key] = set()
        self.ended: deque[tuple[Key, int, _Ended[Item] | Exception]] = deque()
        self.running: Counter[Key] = Counter()
        self.unrecorded: defaultdict[Key, list[Finished[Item, Result]]] = defaultdict(list)
        # When each lane's next turn is, by the monotonic clock.
        self.turns: dict[Key, float] = {}
        self.stuck_since: dict[Key, float] = {}
        self.look_at = 0.0
        self.linger_until = math.inf if budget.linger == math.inf else 0.0

    def run(self) -> Counts:
        with self.cleanup:
            self.cleanup.callback(self.threads.close)
            try:
                self.serve()
            finally:
                # Also on a timeout or Ctrl-C: what was sent must be recorded, or it is sent again.
                self.claiming = False
                self.turns = dict.fromkeys(self.unrecorded, 0.0)
                while self.in_flight() or self.announcements:
                    self.take_turns()
                    self.announce()
                    self.wait()
        return dict(+self.counts)

    def serve(self) -> None:
        while not self.should_stop():
            idle = not self.in_flight() and not self.turns and time.monotonic() >= self.linger_until
            if idle or time.monotonic() >= self.look_at:
                self.look()
            started = self.take_turns()
            self.announce()
            if idle and not (started or self.turns or time.monotonic() < self.linger_until):
                return
            self.wait()

    def in_flight(self) -> bool:
        return self.running.total() > 0 or bool(self.waiting) or any(self.unrecorded.values())

    def should_stop(self) -> bool:
        return self.budget.spent and (not self.in_flight() or self.budget.hand_over())

    def announce(self) -> None:
        """Send the signals of the last turns. While receivers are slow, answers are still recorded in time."""
        while self.announcements:
            until = time.monotonic() + LONGEST_PAUSE
            while self.announcements and time.monotonic() < until:
                self.announcements.popleft()()
            if self.announcements:
                self.collect()
                claiming, self.claiming = self.claiming, False
                self.take_turns()
                self.claiming = claiming

    def look(self) -> None:
        self.look_at = time.monotonic() + LOOK_EVERY
        try:
            due_times = self.work.due_times()
        except db.UNAVAILABLE:
            if not self.in_flight():
                raise
            # Giving up now would leave every lane waiting for the slowest request.
            db.reconnect()
            return
        for key, due_at in due_times.items():
            ahead = (due_at - clock.now()).total_seconds()
            if ahead <= 0:
                self.turns.setdefault(key, 0.0)
            else:
                self.look_at = min(self.look_at, time.monotonic() + ahead)

    def wait(self) -> None:
        """Sleep until a request finishes, something is committed, or a turn or a look is due."""
        now = time.monotonic()
        if not self.in_flight() and not (self.claiming and (self.turns or now < self.linger_until)):
            return
        if self.claiming and self.budget.linger and not self.listening:
            self.listen()
        until = min([self.look_at if self.claiming else now + LOOK_EVERY, *self.next_turns().values()])
        if not self.ended and self.collect(until - now):
            until = time.monotonic() + GATHER
            while self.running.total() and time.monotonic() < until and self.collect(GATHER):
                pass

    def collect(self, seconds: float = 0.0) -> bool:
        """Empty the inbox, waiting up to `seconds` for the first entry. True if a result came."""
        came = False
        try:
            entry = self.inbox.get(timeout=max(seconds, 0))
            while True:
                if entry is None:
                    self.look_at = 0.0
                else:
                    key, finished = entry
                    self.running[key] -= 1
                    self.unrecorded[key].append(finished)
                    self.turns[key] = 0.0
                    came = True
                entry = self.inbox.get_nowait()
        except queue.Empty:
            return came

    def listen(self) -> None:
        over = threading.Event()

        def relay() -> None:
            listener = Listener()
            while not over.is_set():
                if listener.wait(0.03):
                    self.inbox.put(None)
            listener.close()

        thread = threading.Thread(target=relay, name="waybill-listener", daemon=True)
        thread.start()
        self.listening = True
        self.cleanup.callback(thread.join)
        self.cleanup.callback(over.set)

    def next_turns(self) -> dict[Key, float]:
        return {key: at for key, at in self.turns.items() if key not in self.waiting}

    def take_turns(self) -> bool:
        """Give a turn to each lane whose time has come. True if any started something."""
        started = False
        while self.ended:
            started |= self.end_turn(*self.ended.popleft())
        for key in [key for key, at in self.next_turns().items() if at <= time.monotonic()]:
            if not self.claiming and not self.unrecorded[key]:
                self.turns.pop(key, None)
            elif key in self.stuck_since and self.may_wait():
                self.wait_for_turn(key)
            else:
                started |= self.end_turn(key, *self.turn_here(key))
            self.linger_until = time.monotonic() + self.budget.linger
        return started

    def may_wait(self) -> bool:
        # On SQLite every lane needs the same lock, so there is nothing to gain.
        return not self.inline and connection.vendor == "postgresql" and len(self.waiting) < MAX_WAITING

    def turn_here(self, key: Key) -> tuple[int, _Ended[Item] | Exception]:
        def current() -> tuple[Sequence[Finished[Item, Result]], int, int]:
            # Results are collected once the lock is taken, or a long wait could make our own rows look lost.
            self.collect()
            return self.unrecorded[key], self.room(key), self.running[key]

        token = sql.impatient.set(not self.inline)
        try:
            ended = self.turn(key, current)
        finally:
            sql.impatient.reset(token)
        return len(self.unrecorded[key]), ended

    def wait_for_turn(self, key: Key) -> None:
        """Take a turn on another thread, where it can wait for a lock without holding up the other lanes."""
        state = list(self.unrecorded[key]), self.room(key), self.running[key]

        def take() -> None:
            with borrow():
                ended = self.turn(key, lambda: state)
            self.ended.append((key, len(state[0]), ended))
            self.inbox.put(None)

        self.waiting.add(key)
        self.turns.pop(key)
        self.submit(take)

    def turn(
        self, key: Key, state: Callable[[], tuple[Sequence[Finished[Item, Result]], int, int]]
    ) -> _Ended[Item] | Exception:
        try:
            with deferring_announcements(self.announcements), db.write_transaction(), sql.bundling():
                sql.limit_waits()
                lane = self.work.open(key)
                finished, room, running = state()
                postponed = lane.record(finished) if finished else None
                claimed = lane.claim(room, running) if self.claiming else Claimed[Item]()
                return _Ended(lane.counts, claimed, postponed or ())
        except Exception as error:
            if not isinstance(error, db.UNAVAILABLE):
                log.exception("lane.failed", lane=str(key))
            return error

    def end_turn(self, key: Key, recorded: int, ended: _Ended[Item] | Exception) -> bool:
        self.waiting.discard(key)
        if isinstance(ended, db.UNAVAILABLE):
            self.postpone(key, ended)
        elif isinstance(ended, Exception):
            self.record_singly(key)
        if isinstance(ended, Exception):
            return False
        was_stuck = self.stuck_since.pop(key, None) is not None
        self.turns.pop(key, None)
        if rest := self.unrecorded.pop(key, [])[recorded:]:
            self.unrecorded[key], self.turns[key] = rest, 0.0
        elif ended.claimed.again_in is not None:
            self.turns[key] = time.monotonic() + ended.claimed.again_in
        if ended.postponed or ended.claimed.skipped_locked:
            self.unrecorded[key] += ended.postponed
            self.stuck_since[key] = now = time.monotonic()
            self.turns[key] = 0.0 if rest else now + (LOOK_EVERY if was_stuck else SHORTEST_PAUSE)
        self.counts.update(ended.counts)
        for item in ended.claimed.items:
            self.start(key, item)
        return bool(ended.claimed.items)

    def room(self, key: Key) -> int:
        """The lane's fair share of the threads, less what it has."""
        share = MAX_THREADS // len({key, *self.turns, *+self.running})
        free = min(share - self.running[key], MAX_THREADS - self.running.total())
        return max(free, 0 if self.running[key] else 1)

    def start(self, key: Key, item: Item) -> None:
        if self.inline:
            self.perform(key, item)
        else:
            self.submit(functools.partial(self.perform, key, item))
        self.running[key] += 1

    def submit(self, task: Callable[[], None]) -> None:
        self.threads.grow_to(self.running.total() + len(self.waiting) + 1)
        self.threads.submit(task)

    def perform(self, key: Key, item: Item) -> None:
        result: Result | Exception
        try:
            result = self.work.perform(item)
        except BaseException as error:
            log.exception("work.failed", lane=str(key))
            # Even a SystemExit must not end the thread, or the dispatcher would wait for ever.
            result = error if isinstance(error, Exception) else RuntimeError(repr(error))
        self.inbox.put((key, Finished(item, result)))

    def postpone(self, key: Key, error: Exception) -> None:
        db.reconnect()
        now = time.monotonic()
        stuck_for = now - self.stuck_since.setdefault(key, now)
        self.turns[key] = now + min(max(stuck_for, SHORTEST_PAUSE), LONGEST_PAUSE)
        if stuck_for > LONGEST_PAUSE:
            log.warning("database.unavailable", lane=str(key), error=str(error))
        if stuck_for > db.PATIENCE and self.unrecorded[key]:
            log.warning("result.abandoned", lane=str(key), count=len(self.unrecorded.pop(key)))

    def record_singly(self, key: Key) -> None:
        """After a turn that raised, record its results one by one: the fault may be a single row's."""
        self.counts["errors"] += 1
        for finished in self.unrecorded.pop(key, []):
            try:
                with db.write_transaction():
                    lane = self.work.open(key)
                    postponed = lane.record([finished])
                self.unrecorded[key] += postponed or ()
                self.counts.update(lane.counts)
            except db.UNAVAILABLE:
                self.unrecorded[key].append(finished)
            except Exception:
                log.exception("result.lost", lane=str(key))
        self.turns[key] = time.monotonic() + LONGEST_PAUSE
