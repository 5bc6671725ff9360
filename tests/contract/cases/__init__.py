"""How the contract suite drives each kind of work. Each module here defines the cases of one app."""

from outbox.core import log
from outbox.core.budget import Budget
from outbox.engine import executor, kinds
from outbox.models import Attempt, Remote

CASES = {}


class Case:
    """One kind of work, with a real server that a test can break. `fixture` gets a pytest fixture by its name."""

    # The kind's name, and that of its remote, which must be declared in the settings.
    kind = remote_name = ""
    # A Receiver, or anything with its `default` and `requests`.
    server = None

    def __init_subclass__(cls):
        if cls.kind:
            CASES[cls.kind] = cls

    def owe(self):
        """Make one row due. No request of this kind has been made yet."""
        raise NotImplementedError

    def row(self):
        return kinds.registry[self.kind].rows.get()

    def is_done(self):
        raise NotImplementedError

    def run(self):
        """Run this kind alone."""
        with log.correlated():
            return executor.run([type(kinds.registry[self.kind])()], Budget(30))

    def remote(self):
        return Remote.objects.get(name=self.remote_name)

    def attempts(self):
        return list(Attempt.objects.about(self.row()).order_by("pk"))
