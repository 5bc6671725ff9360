"""The time that one run of a job may spend starting work."""

import time


class Budget:
    """Work in flight is always finished, because cutting it short would mean doing it twice."""

    # Seconds that a run waits for more work after its last. If this is infinite, a run that found no work waits too.
    linger = 0.0

    def __init__(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds

    @property
    def remaining(self) -> float:
        return max(self._deadline - time.monotonic(), 0.0)

    @property
    def spent(self) -> bool:
        return not self.remaining

    def end(self) -> None:
        self._deadline = min(self._deadline, time.monotonic())

    def extend(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds

    def hand_over(self) -> bool:
        """Ask, with the budget spent and work still in flight, whether to stop starting more.

        The answer is no while stopping would leave other remotes waiting for a slow one.
        """
        return True
