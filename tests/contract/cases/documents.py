from outbox.documents import api
from tests.contract.cases import Case


class Documents(Case):
    kind, remote_name = "documents", "paris"

    def __init__(self, fixture):
        self.server = fixture("paris").receiver

    def owe(self):
        api.propose("paris", title="Minutes")

    def is_done(self):
        return self.row().state == "active"
