"""outbox.testing, as an application's tests use it."""

import pytest
from django.test import TestCase

from outbox import api, signals, testing
from tests.host.models import Invoice


class InATestCase(TestCase):
    def test_a_message_is_asserted_drained_and_announced(self):
        delivered = []

        def note(message, **kwargs):
            delivered.append(message)

        signals.message_delivered.connect(note)
        self.addCleanup(signals.message_delivered.disconnect, note)
        with testing.receiving("crm", TOKEN="t") as crm:
            crm.script(200, 500)
            for number in range(2):
                api.emit("crm", "/hook", {"n": number, "ok": True})
            first = testing.assert_emitted("crm", "hook", {"ok": True, "n": 0})
            assert testing.drain() == {"delivered": 1, "failed": 1}
        assert (delivered, crm.requests[0].headers["authorization"]) == ([first], "Bearer t")

    def test_a_provider_sees_the_tests_rows(self):
        Invoice.objects.create()
        api.snapshot_provider("crm", "/count")(Invoice.objects.count)
        with testing.receiving("crm") as crm:
            testing.drain()
        assert crm.requests[0].json() == 1


def test_a_failed_assertion_lists_what_was_emitted(db):
    with testing.receiving("crm"):
        testing.assert_not_emitted()
        api.emit("crm", "/hook", {"n": 1}, key="k")
    testing.assert_not_emitted("crm", payload={"n": True})
    with pytest.raises(AssertionError, match=r"found 0. Emitted:\n  crm /hook key='k'"):
        testing.assert_emitted("crm", key="other")
    with pytest.raises(AssertionError, match="found 1"):
        testing.assert_not_emitted("crm", "/hook")


def test_waiting_for_requests_that_never_come_fails(receiver):
    with pytest.raises(AssertionError, match="0 of 1 requests"):
        receiver.wait_for(1, timeout=0)
