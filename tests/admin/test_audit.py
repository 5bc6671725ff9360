"""The list of the audit log."""

from django.db import transaction

from outbox import api
from outbox.core import bulk
from outbox.models import AuditEntry, Message
from outbox.models.logs import audit_together
from tests.admin.test_lists import exported, listed
from tests.support.helpers import emit, emit_numbers
from tests.support.pages import page, row_url

AUDIT = "/office/outbox/auditentry/"


def test_an_action_on_many_rows_is_one_line_and_each_row_keeps_its_history(client, root, crm, monkeypatch):
    monkeypatch.setattr(bulk, "BATCH", 2)
    *_, last = emit_numbers(5)
    api.discard(Message.objects.all(), actor="grace", reason="Stale")
    api.discard(emit(), actor="grace", reason="Another")
    single, first = listed(client, AUDIT)
    assert listed(client, AUDIT, q="grace") == listed(client, AUDIT, action="discarded") == [single, first]
    assert f'?with={first.pk}">and 4 more</a>' in page(client, AUDIT)
    assert len(listed(client, AUDIT, **{"with": first.pk})) == 5
    assert "<strong>grace</strong> discarded: Stale" in page(client, row_url(last))
    (entry,) = listed(client, AUDIT, q=last.key)
    assert "Stale" in page(client, row_url(entry))
    assert len(exported(client, AUDIT)) == 6


def test_it_is_filtered_by_action_and_by_kind(client, root, crm):
    api.retry(emit(), actor="ada"), api.discard(emit(), actor="ada", reason="Stale")
    api.set_mode("crm", "paused", actor="ada")
    assert [each.action for each in listed(client, AUDIT, action="retried")] == ["retried"]
    assert [each.subject_label for each in listed(client, AUDIT, subject_type="outbox.remote")] == ["crm"]
    assert listed(client, AUDIT, action="retried", subject_type="outbox.remote") == []
    text = page(client, AUDIT)
    assert ('"?action=discarded">Discarded<' in text, '"?subject_type=outbox.message">Message<' in text) == (True, True)
    assert client.get(AUDIT, {"with": "x"}).status_code == 400


def test_no_entry_is_hidden_behind_one_that_was_rolled_back(client, root, crm):
    lost, kept = emit_numbers(2)
    with audit_together():
        with transaction.atomic():
            api.retry(lost, actor="ada")
            transaction.set_rollback(True)
        api.retry(kept, actor="ada")
    assert listed(client, AUDIT) == [AuditEntry.objects.about(kept).get()]
