"""This app's jobs."""

from escrow import crossings, orders
from escrow.kinds.crossings import Crossings
from escrow.kinds.orders import Orders
from escrow.kinds.polls import CrossingPolls, OrderPolls
from escrow.models import Crossing
from escrow.options import options
from outbox.core.budget import Budget
from outbox.core.jobs import Counts
from outbox.engine import executor
from outbox.remotes.lookup import find_remote


def run_crossings(budget: Budget) -> Counts:
    # A remote that was declared since the last `migrate` gets its row here.
    for name in options().remotes:
        find_remote(name)
    CrossingPolls().bring_forward()
    return executor.run([CrossingPolls(), Crossings()], budget)


def run_orders(budget: Budget) -> Counts:
    for name, _path in orders.handlers:
        find_remote(name)
    return executor.run([OrderPolls(), Orders()], budget)


JOBS = (
    executor.job_for(
        crossings.POLL,
        # Only claims make it run between ticks.
        [Crossings()],
        run=run_crossings,
        every=crossings.POLL_EVERY,
        # A verdict on its way is counted among the messages.
        owed=lambda: Crossing.objects.owed().filter(decided_at=None).count(),
    ),
    executor.job_for(orders.ORDERS, [OrderPolls(), Orders()], run=run_orders, every=30),
)
