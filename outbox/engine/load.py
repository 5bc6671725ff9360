"""Whether a dispatcher has time to spare."""

import time

# It is overloaded if, over so many seconds, it or its process was idle for less than this share of them.
SECONDS = 0.5
SPARE_TIME = 1 / 3


class Load:
    def __init__(self) -> None:
        self._begin()

    def _begin(self) -> None:
        self._since, self._processor_time, self._waited = time.monotonic(), time.process_time(), 0.0

    def note_wait(self, seconds: float) -> None:
        self._waited += seconds

    def was_high(self) -> bool:
        """True once at the end of each period of overload."""
        if (elapsed := time.monotonic() - self._since) < SECONDS:
            return False
        spare = min(self._waited, elapsed - (time.process_time() - self._processor_time))
        self._begin()
        return spare < elapsed * SPARE_TIME
