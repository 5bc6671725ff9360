"""How long to wait after a failure."""

import random
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Backoff:
    """`base` seconds after the first failure, doubling up to `cap`, plus up to `jitter` of that."""

    base: float
    cap: float
    jitter: float = 0.0

    def floor(self, failures: int) -> float:
        # The exponent is bounded because work that is never dropped can fail without end.
        return min(self.base * 2.0 ** min(failures - 1, 64), self.cap)

    def delay(self, failures: int) -> float:
        return self.floor(failures) * (1 + random.random() * self.jitter)


@dataclass(frozen=True, kw_only=True)
class RetryPolicy(Backoff):
    """A backoff, and the number of attempts after which a row waits for a person. With none, it is never given up."""

    attempts: int | None = None

    def is_exhausted(self, attempts: int) -> bool:
        return self.attempts is not None and attempts >= self.attempts

    def longest(self) -> float:
        return self.cap * (1 + random.random() * self.jitter)
