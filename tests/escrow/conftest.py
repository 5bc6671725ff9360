import pytest

from escrow.testing import Casino, assert_reconciles
from outbox.testing import Receiver


class Remote(Casino):
    """A Casino whose routes a test can override, by the last word of their path."""

    def __init__(self):
        super().__init__()
        self.instead = {}
        self.server = Receiver(self.answer)

    def answer(self, request):
        answer = self.instead.get(request.path.removeprefix("/api/").removeprefix("games/escrow/"), self)
        return answer(request) if callable(answer) else answer

    def sent_to(self, word):
        return [request for request in self.server.requests if request.path.endswith(word)]


@pytest.fixture
def casino(transactional_db, declare, settings):
    """The remote `casino`, polled for crossings. The books must agree when the test ends."""
    remote = Remote()
    with remote.server:
        declare("casino", URL=remote.server.url, TOKEN="the-token")
        settings.ESCROW = {"REMOTES": ["casino"]}
        yield remote
    assert_reconciles()
