from outbox import api
from tests.contract.cases import Case
from tests.support.helpers import emit


class Messages(Case):
    kind, remote_name = "messages", "crm"

    def __init__(self, fixture):
        self.server = fixture("crm")

    def owe(self):
        emit()

    def is_done(self):
        return self.row().state == "delivered"


class Snapshots(Case):
    kind, remote_name = "snapshots", "crm"

    def __init__(self, fixture):
        self.server = fixture("crm")

    def owe(self):
        api.snapshot_provider("crm", "/state", interval=30)(dict)
        api.is_enabled("crm")
        self.remote().snapshots.create(path="/state", due_at=self.remote().created_at)

    def is_done(self):
        return bool(self.row().landed)
