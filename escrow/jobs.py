"""This app's jobs."""

from escrow import crossings, orders
from escrow.models import Crossing, Order
from outbox.core.jobs import Job

JOBS = (
    Job(
        name=crossings.POLL,
        run=crossings.poll,
        every=crossings.POLL_EVERY,
        next_due=crossings.next_due,
        # A verdict on its way is counted among the messages.
        owed=lambda: Crossing.objects.owed().filter(decided_at=None).count(),
    ),
    Job(
        name=orders.ORDERS,
        run=orders.poll,
        every=30,
        next_due=orders.next_due,
        owed=lambda: Order.objects.owed().count(),
    ),
)
