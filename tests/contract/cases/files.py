from outbox.files.api import drive
from outbox.testing import Response
from outbox.transport.reply import OUTAGE_STATUSES
from tests.contract.cases import Case
from tests.files.gateway import Gateway, answer


class Front(Gateway):
    """In front of a real WebDAV server. An outage meets every request, and any other `default` only the changes."""

    def __init__(self, port):
        super().__init__(port)
        self.default, self.requests, self.intercept = None, [], self.respond

    def respond(self, head):
        if "\r\nauthorization:" not in head.lower():
            # The client only wants to learn the kind of authentication.
            return None
        response = self.default
        self.requests.append(head)
        if response is None:
            return None
        response = response(head) if callable(response) else response
        response = Response(response) if isinstance(response, int) else response
        if response.status is None:
            return b""
        if response.status in OUTAGE_STATUSES or not head.startswith("PROPFIND"):
            return answer(response.status, **response.headers)
        return None


class Files(Case):
    kind, remote_name = "files", "cloud"

    def __init__(self, fixture):
        self.store = fixture("stores")("wsgidav")
        self.server = Front(self.store.port)
        fixture("request").addfinalizer(self.server.close)
        fixture("staging")
        url = self.store.url.replace(f":{self.store.port}", f":{self.server.port}")
        fixture("declare")("cloud", **self.store.settings | {"URL": url})

    def owe(self):
        drive("cloud").write("a", b"1")

    def is_done(self):
        return self.row().state == "done" and self.store.tree() == {"a": b"1"}
