"""A second worker, which takes half of a large backlog when the drain asks: one process can use only one core."""

import random
from datetime import datetime

from outbox.core.budget import Budget
from outbox.core.jobs import Counts
from outbox.core.leases import from_now
from outbox.engine import executor
from outbox.messages import queue
from outbox.messages.kinds import Messages
from outbox.models import Remote

# When this many remotes answer quickly, it helps with every remote that waits: many small backlogs make a large one.
SEVERAL = 4


class _Assisting(Messages):
    def __init__(self) -> None:
        super().__init__()
        self._helps_all = False

    def is_shared(self, remote: Remote, *, has_leases: bool) -> bool:
        return True

    def remotes(self) -> dict[int, datetime]:
        self._helps_all = self._helps_all or len(queue.quick_remotes()) >= SEVERAL
        remotes = queue.quick_remotes(with_more=True) | (queue.waiting_remotes() if self._helps_all else set())
        # In a random order, so that it seldom meets the drain at one of many remotes.
        return {pk: from_now(-random.random()) for pk in remotes}


def assist(budget: Budget) -> Counts:
    kind = _Assisting()
    return executor.run([kind], budget, only=kind.remotes)
