from outbox.documents import api, repairs
from outbox.documents.models import Repair
from tests.contract.cases import Case


class Documents(Case):
    kind, remote_name = "documents", "paris"

    def __init__(self, fixture):
        self.server = fixture("paris").receiver

    def owe(self):
        api.propose("paris", title="Minutes")

    def is_done(self):
        return self.row().state == "active"


class Repairs(Case):
    kind, remote_name = "repairs", "paris"

    def __init__(self, fixture):
        self.paris = fixture("paris")
        self.server = self.paris.receiver

    def owe(self):
        document = self.paris.propose("Minutes")
        repairs.request(document.peer, document)
        # Only its last request is left.
        Repair.objects.update(direction="in")

    def is_done(self):
        return self.row().due_at is None
