"""Whether a dispatcher has time to spare."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

# It is overloaded if, over so many seconds, its whole process was idle for less than this share of them.
SECONDS = 0.5
SPARE_TIME = 1 / 4


class Load:
    def __init__(self) -> None:
        self._since, self._spare = time.monotonic(), 0.0

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """The dispatcher has nothing to do. That is spare time, except for what other threads use of it."""
        before = time.monotonic() - time.process_time()
        yield
        self._spare += time.monotonic() - time.process_time() - before

    def was_high(self) -> bool:
        """True once at the end of each period of overload."""
        if (elapsed := time.monotonic() - self._since) < SECONDS:
            return False
        spare, self._since, self._spare = self._spare, time.monotonic(), 0.0
        return spare < elapsed * SPARE_TIME
