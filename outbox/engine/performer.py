"""Starting the items that a dispatcher has claimed, and handing their results to their lanes."""

import functools
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from outbox.core import log
from outbox.core.text import internal_error
from outbox.engine.lanes import Lane
from outbox.engine.results import Failure, Result
from outbox.engine.threads import Threads

# A turn costs about as much for one row as for sixteen, so it waits for more to finish: briefly if places stand
# empty meanwhile, and longer if rows that were claimed ahead are filling them.
GATHER = 0.002
GATHER_AHEAD = 0.1


class Performs(Protocol):
    def start(self, item: Any, then: Callable[[Result | Exception], object]) -> bool:
        """Begin an item without blocking, if that can be done."""

    def perform(self, item: Any) -> Result:
        """Runs on a thread, with no transaction open."""


@dataclass
class Performer:
    work: Performs
    # None to perform each item on the caller's thread.
    threads: Threads | None
    # The dispatcher's lock on its lanes, and what ends its wait.
    lock: AbstractContextManager[object]
    wake: Callable[[], None]

    def start(self, lane: Lane, item: Any) -> None:
        """Any thread may call this. The item is counted as running already."""
        then = functools.partial(self._finish, lane, item, time.monotonic())
        try:
            if self.threads is None:
                self._perform(item, then)
            elif not self.work.start(item, then):
                self.threads.submit(functools.partial(self._perform, item, then))
        except Exception as error:
            then(error)

    def _perform(self, item: Any, then: Callable[[Result | Exception], None]) -> None:
        result: Result | Exception
        try:
            result = self.work.perform(item)
        except BaseException as error:
            # Even a SystemExit must not end the thread, or the dispatcher would wait for ever.
            result = error if isinstance(error, Exception) else RuntimeError(repr(error))
        then(result)

    def _finish(self, lane: Lane, item: Any, started: float, result: Result | Exception) -> None:
        """Called on the thread that made the request, which also fills its place, so that needs no turn."""
        if isinstance(result, Exception):
            log.exception("work.failed", result, lane=str(lane.key))
            result = Result(failure=Failure.INTERNAL, error=internal_error(result), data=result)
        now = time.monotonic()
        with self.lock:
            lane.add_result(item, result, now - started)
            following = lane.next_ahead(now)
            gather = _between_bursts(lane.seconds) if len(lane.ahead) > lane.running else GATHER
            turn_at = now + gather if lane.running else now
            must_wake = turn_at < lane.turn_at or not lane.running
            lane.turn_at = min(lane.turn_at, turn_at)
        if following:
            self.start(lane, following)
        if must_wake:
            self.wake()


def _between_bursts(seconds: float) -> float:
    """Answers come in bursts that are one request's time apart. A turn would delay one, so it falls between two."""
    return (GATHER_AHEAD // seconds + 0.5) * seconds if 0 < seconds < GATHER_AHEAD else min(seconds / 2, GATHER_AHEAD)
