"""Finding the lanes that have work: when a commit is heard of, when a row falls due, and every so often anyway."""

import queue
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from outbox.core import clock
from outbox.engine.lanes import Due, Key, Places, Standing
from outbox.engine.listener import Listener

LOOK_EVERY = 0.2
# The same while nothing is in flight, and commits are known to be announced.
IDLE_LOOK_EVERY = 1.0
# A full look takes longer the more remotes have work. The next waits so many times as long, up to so many seconds.
GAP_FACTOR = 12
LONGEST_GAP = 2.5


class Source(Protocol):
    def due_lanes(self) -> Sequence[Due]:
        """When each lane that has work can next start some."""

    def new_work(self) -> Iterable[Key] | None:
        """The lanes that have just been given work, or None if only `due_lanes` can tell."""


class Finder:
    """Times are by the monotonic clock."""

    def __init__(self, source: Source, places: Places, hasten: Callable[[Key], bool]) -> None:
        """A lane that has work joins the queue for `places`, unless `hasten` says that it is under way already."""
        self._source, self._places, self._hasten = source, places, hasten
        # The last known standing of every lane.
        self.standings: dict[Key, Standing] = {}
        # An entry ends a wait. True means that something has been committed.
        self._inbox: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._listener: Listener | None = None
        self._thread: threading.Thread | None = None
        self._is_closed = self._has_news = False
        self.look_at = self._may_look_at = self._full_look_at = 0.0

    def look_at_once(self) -> None:
        self.look_at = self._may_look_at = 0.0

    def look(self, *, is_idle: bool) -> None:
        """Look for work, if there is news or it is time to."""
        now, has_news, self._has_news = time.monotonic(), self._has_news, False
        if not has_news and now < self.look_at:
            return
        look_at, self.look_at = self.look_at, now + LOOK_EVERY
        is_overdue = now >= max(self._may_look_at, self._full_look_at)
        if (has_news or now < self._may_look_at) and not is_overdue and (new := self._source.new_work()) is not None:
            for key in new:
                self._note_due(key, self.standings.get(key, Standing.UNKNOWN), first=True)
            # The new work starts before the full look, which finds what else the commit may have changed.
            self.look_at = min(max(self._may_look_at, min(look_at, now + 0.02)), self.look_at)
            return
        if now < self._may_look_at:
            self.look_at = self._may_look_at
            return
        lanes = self._source.due_lanes()
        self._may_look_at = time.monotonic() + min(GAP_FACTOR * (time.monotonic() - now), LONGEST_GAP)
        if is_idle and self._listener and self._listener.is_proven:
            self.look_at = now + IDLE_LOOK_EVERY
        self._full_look_at = self.look_at
        self._note_all(lanes)

    def _note_all(self, lanes: Sequence[Due]) -> None:
        now, moment = time.monotonic(), clock.now()
        self.standings = {key: standing for key, _, standing in lanes}
        # Their order has been worked out afresh. The others keep their places in their queues.
        self._places.forget(Standing.UNKNOWN)
        for key, at, standing in lanes:
            if at <= moment:
                self._note_due(key, standing)
            else:
                self.look_at = min(self.look_at, max(now + (at - moment).total_seconds(), self._may_look_at))

    def _note_due(self, key: Key, standing: Standing, *, first: bool = False) -> None:
        if not self._hasten(key):
            self._places.queue(key, standing, first=first and standing is Standing.UNKNOWN)

    def wait(self, seconds: float) -> None:
        """Sleep until something is committed or `wake` is called, and for `seconds` at most."""
        try:
            self._has_news |= self._inbox.get(timeout=max(seconds, 0))
            while True:
                self._has_news |= self._inbox.get_nowait()
        except queue.Empty:
            return

    def wake(self) -> None:
        """Any thread may call this."""
        self._inbox.put(False)

    def listen(self) -> None:
        """Hear of commits from now on."""
        if not self._thread:
            thread = threading.Thread(target=self._relay, name="waybill-listener", daemon=True)
            thread.start()
            self._thread = thread

    def _relay(self) -> None:
        self._listener = listener = Listener()
        while not self._is_closed:
            if listener.wait(0.03):
                self._inbox.put(True)
        listener.close()

    def close(self) -> None:
        self._is_closed = True
        if self._thread:
            self._thread.join()
