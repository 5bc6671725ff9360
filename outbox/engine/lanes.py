"""A lane is one kind of work for one remote. Lanes share a run's places, and a place holds one request in flight."""

import math
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from enum import IntEnum, auto
from itertools import islice
from typing import Any, NamedTuple

from outbox.engine.results import Failure, Result
from outbox.transport.multi import max_connections

# A kind of work, and a remote's primary key.
Key = tuple[Any, int]

# The most rows that a lane claims ahead, and the seconds within which each must start, or else be released. That
# time bounds how long a pause, a new limit or an urgent row waits to take effect.
MAX_AHEAD = 512
AHEAD_SECONDS = 0.5
# Where there are too few places to go round, healthy lanes take turns with this many each, which costs fewer
# transactions than one each.
HEALTHY_SHARE = 8
# A lane that answers quickly may send this many before it goes to the end of the queue. By the time that it had come
# to the front again, its connections would have been closed to make room for others.
SLICE = 32
# The most lanes that are starting at once. With more, the process itself would delay their answers, so they would seem
# too slow to claim ahead. One that has had no answer within FIRST_ANSWER seconds no longer counts.
MAX_STARTING = 32
FIRST_ANSWER = 0.05
# While healthy lanes are busy, each failure keeps the other lanes from starting for this many seconds.
FAILURE_PAUSE = 0.01
# However many unknown lanes hang, one more may start after this many seconds, so that new work soon gets its try.
EXTRA_EVERY = 0.25
# Seconds without an answer after which a healthy lane may be hanging.
SILENCE = 0.5


class Standing(IntEnum):
    """Each standing has places of its own, so remotes that hang cannot take those of remotes that answer."""

    HEALTHY = auto()
    UNKNOWN = auto()
    FAILING = auto()


class Due(NamedTuple):
    key: Key
    at: datetime
    standing: Standing


class Finished(NamedTuple):
    item: Any
    # None for an item that was claimed ahead and never started.
    result: Result | None


@dataclass(frozen=True)
class Offer:
    """What a lane brings to its turn."""

    key: Key
    finished: Sequence[Finished] = ()
    # Its items that are in flight or claimed ahead.
    claimed: int = 0
    # The most that it may have in flight. With 0, the turn only records.
    places: int = 0
    # The most that it may have claimed ahead: in all, and for each place that it turns out to have.
    ahead: int = 0
    pace: int = 0


@dataclass
class Claimed:
    """What a lane takes from its turn."""

    items: Sequence[Any] = ()
    ahead: Sequence[Any] = ()
    # One that is claimed ahead starts only while fewer than this are in flight.
    places: int = 0
    # Set where a limit, and not a lack of work, stopped the claim: seconds until it is worth another.
    again_in: float | None = None
    skipped_locked: bool = False
    # Results that must wait for a later turn, because their rows are locked.
    postponed: Sequence[Finished] = ()


@dataclass(eq=False)
class Lane:
    """Other threads change it as requests finish, so it is used under the dispatcher's lock. Times are monotonic."""

    key: Key
    standing: Standing
    running: int = 0
    # Each item that is claimed ahead, its places, and the time by which it must start.
    ahead: deque[tuple[Any, int, float]] = field(default_factory=deque)
    finished: list[Finished] = field(default_factory=list)
    # Whether a request has met an outage since its last turn began, how long the last one took, and when it ended.
    has_failed: bool = False
    seconds: float = math.inf
    heard_at: float = field(default_factory=time.monotonic)
    # When it began, and how many requests have ended since.
    began_at: float = field(default_factory=time.monotonic)
    ended: int = 0
    turn_at: float = math.inf
    # Since when its turns have met a lock or no database, and whether one is waiting on another thread.
    stuck_since: float | None = None
    is_waiting: bool = False

    @property
    def is_busy(self) -> bool:
        return bool(self.running or self.ahead or self.finished or self.is_waiting)

    @property
    def pace(self) -> int:
        """How many requests one place gets through in half the time that a row may wait ahead."""
        return 0 if self.has_failed else int(AHEAD_SECONDS / 2 / (self.seconds or 1e-6))

    @property
    def is_in_slice(self) -> bool:
        return self.standing is Standing.HEALTHY and self.ended < SLICE and self.pace > 0

    def is_starting(self, now: float) -> bool:
        """Whether it is in its first slice, or may be about to be."""
        if self.ended:
            return self.is_in_slice and self.is_busy and now < self.began_at + SILENCE
        return self.running > 0 and now < self.heard_at + FIRST_ANSWER

    def needed_places(self, share: int) -> int:
        """Each place costs a connection, so a quick lane has enough for a slice at first, and more as it goes on."""
        return min(share, max(math.ceil(SLICE / self.pace), 2, self.ended // 8)) if self.pace else share

    def add_result(self, item: Any, result: Result, seconds: float) -> None:
        self.running -= 1
        self.ended += 1
        self.finished.append(Finished(item, result))
        self.seconds, self.heard_at = seconds, time.monotonic()
        if result.failure is None or result.failure is Failure.REJECTED:
            self.standing = Standing.HEALTHY
            return
        self.has_failed = True
        if result.failure is Failure.OUTAGE:
            self.standing = Standing.FAILING

    def next_ahead(self, now: float) -> Any:
        """The item that may start now, if any. It is counted as running."""
        if self.ahead and (self.has_failed or now > self.ahead[0][2]):
            self.release_ahead()
        if not self.ahead or self.running >= self.ahead[0][1]:
            return None
        self.running += 1
        return self.ahead.popleft()[0]

    def release_ahead(self) -> None:
        self.finished += [Finished(item, None) for item, _, _ in self.ahead]
        self.ahead.clear()

    @property
    def wanted_ahead(self) -> int:
        """Twice what has been in flight since its last turn."""
        return min(max(2 * (len(self.finished) + self.running), SLICE), MAX_AHEAD) if self.finished else 0


class Places:
    """Decides which of the lanes that have work may claim, and how much."""

    def __init__(self) -> None:
        tenth = max(max_connections() // 10, 1)
        self._size = {Standing.HEALTHY: 4 * tenth, Standing.UNKNOWN: 4 * tenth, Standing.FAILING: tenth}
        # Healthy and unknown lanes each have this many more, for when their own are taken by requests that hang.
        self._extra = (tenth + 1) // 2
        # The lanes that wait for a first place, in order.
        self._queues: dict[Standing, OrderedDict[Key, None]] = {standing: OrderedDict() for standing in Standing}
        self._paused_until = self._extra_at = 0.0

    def __bool__(self) -> bool:
        return any(self._queues.values())

    def queue(self, key: Key, standing: Standing, *, first: bool = False) -> None:
        if key not in self._queues[standing]:
            for queue in self._queues.values():
                queue.pop(key, None)
            self._queues[standing][key] = None
            self._queues[standing].move_to_end(key, last=not first)

    def forget(self, standing: Standing) -> None:
        self._queues[standing].clear()

    def note_failures(self, count: int) -> None:
        now = time.monotonic()
        self._paused_until = min(max(self._paused_until, now) + count * FAILURE_PAUSE, now + 1)

    def share_out(self, lanes: Sequence[Lane], due: Sequence[Lane]) -> dict[Key, tuple[Standing, int]]:
        """The places of each lane that may claim now: those in `due` that have some, and some that have none.

        A due lane that has nothing in flight joins the queue. `lanes` are all that the run knows.
        """
        now, given = time.monotonic(), {}
        used: Counter[Standing] = Counter()
        active: Counter[Standing] = Counter()
        for lane in lanes:
            used[lane.standing] += lane.running
            active[lane.standing] += bool(lane.running)
        going_on = {lane.key: lane for lane in due if not lane.running and lane.is_in_slice}
        is_crowded, starting = bool(self), sum(lane.is_starting(now) for lane in lanes)
        # They begin in groups, each of which shares its transactions.
        most = MAX_STARTING - starting if starting <= MAX_STARTING // 2 else 0
        for lane in due:
            if not lane.running:
                self.queue(lane.key, lane.standing, first=lane.key in going_on)
        is_paused = now < self._paused_until and any(
            each.standing is Standing.HEALTHY and each.is_busy for each in lanes
        )
        for standing, queue in self._queues.items():
            size = self._size[standing]
            least = HEALTHY_SHARE if standing is Standing.HEALTHY else 1
            free, share = size - used[standing], max(size // max(active[standing] + len(queue), 1), least)
            if standing is Standing.HEALTHY:
                silent = sum(
                    each.running for each in lanes if each.standing is standing and now > each.heard_at + SILENCE
                )
                free += min(silent, self._extra)
            else:
                # A lane takes its requests with it when its standing changes, so the total is checked too.
                spare = sum(self._size.values()) + self._extra - used.total()
                free = 0 if is_paused else min(free, spare - self._extra)
                if standing is Standing.UNKNOWN and free <= 0 < spare and queue and now >= self._extra_at:
                    free, self._extra_at = 1, now + EXTRA_EVERY
            beginning = most + len(going_on) * (standing is Standing.HEALTHY)
            for key in list(islice(queue, beginning)):
                if free > 0:
                    del queue[key]
                    places = going_on[key].needed_places(share) if is_crowded and key in going_on else share
                    given[key] = standing, min(places, free)
                    free -= places
            for lane in due:
                if lane.running and lane.standing is standing and (free > 0 or not queue):
                    places = min(lane.needed_places(share) if is_crowded else share, lane.running + max(free, 0))
                    given[lane.key] = standing, places
                    free -= max(places - lane.running, 0)
        return given
