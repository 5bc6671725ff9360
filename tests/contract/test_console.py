"""What the console says of each kind of work while its remote answers HTTP 500."""

from outbox.core.budget import Budget
from outbox.models import Alert, Attempt
from outbox.monitoring.alerts import watcher


def test_it_alerts_within_minutes_and_does_not_claim_to_have_given_up(work, clock):
    work.server.default = 500
    for seconds in (0, 1, 2, 5, 10, 20, 40, 40, 40, 40, 60, 60, 60, 60, 60):
        clock.shift(seconds)
        work.run()
        watcher.watch(Budget(5))
        if Alert.objects.open().exists():
            break
    assert Alert.objects.open().exists()
    # A snapshot is dropped, and never tried again.
    assert Attempt.objects.filter(outcome="refused").exists() == (work.kind == "snapshots")
