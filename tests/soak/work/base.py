import hashlib
from typing import NamedTuple
from urllib.parse import urlsplit

from outbox.transport.fakes import Receiver


class Violation(NamedTuple):
    kind: str
    detail: str


class Work:
    """One kind of work, with three records in plain JSON.

    `asked` is the application's journal, `stored` is what Waybill's tables say, and `heard` is the remote's own.
    """

    name = ""
    # The jobs that send its requests.
    jobs = ()
    # The share of its requests that the proxy spoils.
    fault_rate = 0.15
    # The threads that ask for it, the mean seconds between their transactions, and the errors that they expect.
    callers, pace, excused = 1, 0.5, ()
    # They pause while so many rows are owed, so that a slow machine does less, and settles as soon.
    backlog = 40

    # These run in the installation.

    def install(self):
        """Register its hooks, in every process."""

    def ask(self, rng):
        """Ask for some work and note it in the journal, in a transaction that may be rolled back."""
        raise NotImplementedError

    def between(self, rng, *, quiet):
        """What a caller does outside its transactions, also once the asking has stopped."""

    def owed(self):
        """Querysets that must become empty."""
        return []

    def stored(self):
        return {}

    # These run in the soak.

    def serve(self, soak):
        """Start the remote, and declare it with `soak.add_remote`."""
        raise NotImplementedError

    def lateness(self, request):
        """The most seconds by which a held request lands after its sender has given it up."""
        return 3

    def stir(self, rng):
        """The remote's own doings, ten times a second."""

    def heard(self):
        raise NotImplementedError

    def check(self, asked, stored, heard):
        """Yield each Violation."""
        raise NotImplementedError

    def count(self, asked, stored, heard):
        """What has happened, by name. The soak fails if one of them is zero."""
        raise NotImplementedError

    def receive(self, soak, remote, answer, **settings):
        port = urlsplit(soak.stack.enter_context(Receiver(answer, keep=0)).url).port
        soak.add_remote(remote, lambda: port, self, **settings)


def digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


def differences(wanted, found):
    """Yield a line for each key on which two dicts differ."""
    for key in sorted(wanted.keys() | found.keys()):
        if wanted.get(key) != found.get(key):
            yield f"{key} should be {wanted.get(key, 'absent')}, and is {found.get(key, 'absent')}"
