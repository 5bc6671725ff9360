import pytest

from escrow.testing import Casino, assert_reconciles
from outbox.testing import Receiver
from tests.escrow import purses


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


@pytest.fixture
def host_wallet(casino, settings):
    """The application keeps balances in a table of its own, where ada, bob and cy have nothing."""
    purses.create_tables("ada", "bob", "cy")
    settings.ESCROW |= {"WALLET": "tests.escrow.purses.Purses"}
    yield purses
    purses.drop_tables()


@pytest.fixture(params=["built-in", "host"])
def any_wallet(request, casino):
    return request.getfixturevalue("host_wallet") if request.param == "host" else None
