from django.utils import timezone

from escrow import api, kinds
from escrow.fakes import ORDERS_CLAIM_PATH, ORDERS_PENDING_PATH
from escrow.models import Crossing, Feed
from escrow.options import options
from outbox.core.budget import Budget
from outbox.engine import executor
from tests.contract.cases import Case


class _Casino(Case):
    remote_name = "casino"

    def __init__(self, fixture):
        self.casino = fixture("casino")
        self.server = self.casino.server
        paths = {"pending_path": ORDERS_PENDING_PATH, "claim_path": ORDERS_CLAIM_PATH}
        api.order_handler("casino", **paths, accepts=["placed"])(lambda ticket: api.Verdict("placed"))


class CrossingPolls(_Casino):
    kind = "crossing_polls"

    def path(self):
        return options().pending_path

    def owe(self):
        Feed.objects.create(remote=self.remote(), path=self.path(), due_at=timezone.now())

    def is_done(self):
        return self.row().polled_at is not None and not self.row().last_error


class OrderPolls(CrossingPolls):
    kind = "order_polls"

    def path(self):
        return ORDERS_PENDING_PATH


class Crossings(_Casino):
    kind = "crossings"

    def owe(self):
        self.casino.offer("cashout", "ada", 5)
        executor.run([kinds.polls.CrossingPolls()], Budget(30))

    def is_done(self):
        return self.row().state == Crossing.State.SETTLED and api.balance("ada") == 5


class Orders(_Casino):
    kind = "orders"

    def owe(self):
        self.casino.order()
        executor.run([kinds.polls.OrderPolls()], Budget(30))

    def is_done(self):
        return self.row().state == "answered"
