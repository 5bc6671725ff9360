"""outbox.testing, as an application's tests use it."""

import pytest
from django.test import TestCase

from outbox import api, signals, testing
from tests.host.models import Invoice
from tests.support.project import Project

IN_MEMORY = """
from django.test import TransactionTestCase
from outbox import api, testing

class Tests(TransactionTestCase):
    def test_providers(self):
        for number in range(40):
            api.snapshot_provider("crm", f"/{number}")(dict)
        with testing.receiving("crm"):
            self.assertEqual(testing.drain(), {"pushed": 40})
"""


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


def test_a_mistyped_remote_fails_an_assertion_that_nothing_was_emitted(db):
    with pytest.raises(api.UnknownRemote):
        testing.assert_not_emitted("cmr")


def test_draining_leaves_real_remotes_alone(db, declare, receiver, monkeypatch):
    # Were it sent, it would go no further than this proxy of ours.
    monkeypatch.setenv("HTTP_PROXY", receiver.url)
    declare("billing", URL="http://billing.invalid")
    api.snapshot_provider("billing", "/customers")(list)
    message = api.emit("billing", "/hook", {})
    assert (testing.drain(), receiver.requests) == ({}, [])
    message.remote.refresh_from_db()
    assert message.remote.mode == "active"


@pytest.mark.slow
def test_draining_works_on_djangos_in_memory_test_database(tmp_path):
    (tmp_path / "test_it.py").write_text(IN_MEMORY)
    with Project(tmp_path) as project:
        project.configure({})
        assert "Ran 1 test" in project.manage("test", "test_it").stderr
