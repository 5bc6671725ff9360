import csv
import io
from datetime import timedelta
from decimal import Decimal

import pytest
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from outbox import api
from outbox.admin.base import Page
from outbox.admin.export import cell
from outbox.admin.logs import result_badge
from outbox.core import bulk
from outbox.engine import bulk_actions
from outbox.models import Attempt, AuditEntry, Message
from tests.admin import history
from tests.admin.samples import escrow_rows, outbox_rows
from tests.support.helpers import Gate, emit, emit_numbers, fresh, in_background, remote, sqlite_steps
from tests.support.pages import act, page
from tests.support.processes import until

MESSAGES = "/office/outbox/message/"


def listed(client, url=MESSAGES, **query):
    return list(client.get(url, query).context["cl"].result_list)


def park_all():
    Message.objects.update(state="parked", due_at=None, line="", attempts=8)


def exported(client, url=MESSAGES, **query):
    response = client.get(f"{url}export.csv", query)
    assert response.streaming
    return list(csv.DictReader(io.StringIO(response.getvalue().decode("utf-8-sig"))))


def test_messages_and_attempts_filter_by_state_and_remote(client, root, crm, declare):
    declare("other", URL=crm.url)
    rows = {}
    for state, answer in (("delivered", 200), ("parked", 410), ("pending", 500)):
        crm.script(answer)
        rows[state] = emit()
        api.flush()
    rows["discarded"] = emit(remote="other")
    api.discard(rows["discarded"], actor="ada", reason="No")
    assert {state: listed(client, state__exact=state) for state in rows} == {k: [row] for k, row in rows.items()}
    assert listed(client, state__exact="owed") == [rows["pending"], rows["parked"]]
    assert listed(client, state__exact="in_flight") == []
    for name, found in (("crm", [rows["parked"]]), ("other", [])):
        assert listed(client, state__exact="owed", remote__id__exact=remote(name).pk, q=rows["parked"].key) == found
    assert listed(client, remote__id__exact=remote("other").pk) == [rows["discarded"]]
    for outcome, states in (("failed", ["pending", "parked"]), ("refused", ["parked"]), ("done", ["delivered"])):
        attempts = listed(client, "/office/outbox/attempt/", outcome__exact=outcome)
        assert [attempt.subject_id for attempt in attempts] == [rows[state].pk for state in states]
    assert client.get(MESSAGES, {"state__exact": "Parked"}).status_code == 400


@pytest.mark.parametrize("use_tz", [True, False])
def test_lists_filter_by_time_as_people_type_it(client, settings, root, crm, use_tz):
    settings.USE_TZ = use_tz
    old, recent, new = emit_numbers(3)
    for row, hours in ((old, 30), (recent, 2)):
        Message.objects.filter(pk=row.pk).update(created_at=timezone.now() - timedelta(hours=hours))

    def ago(hours):
        return (timezone.localtime() if use_tz else timezone.now()) - timedelta(hours=hours)

    assert listed(client, created_at__within="hour") == [new]
    assert listed(client, created_at__within="day") == [new, recent]
    assert listed(client, created_at__gte=f" {ago(3):%Y-%m-%dT%H:%M} ", created_at__lt=ago(1).isoformat()) == [recent]
    assert listed(client, created_at__gte="", created_at__lt=f"{ago(3):%Y-%m-%d %H:%M}") == [old]


def test_a_long_list_is_counted_up_to_a_limit_and_can_be_paged_to_its_end(client, root, crm):
    first, *_, last = emit_numbers(1120)
    assert "1 to 50 of more than 1,000" in page(client, MESSAGES)
    assert "1101 to 1120 of 1,120" in page(client, MESSAGES, p=23)
    assert listed(client, p=99)[-1] == first
    assert listed(client, o="1")[0] == last


def steps(client, url):
    return sqlite_steps(lambda: page(client, url))


@pytest.mark.only_on("sqlite")
def test_no_list_works_harder_as_finished_rows_pile_up(client, root, request, monkeypatch):
    outbox_rows(request.getfixturevalue), escrow_rows(request.getfixturevalue)
    monkeypatch.setattr(Page, "list_per_page", 2)
    urls = history.addresses(client)
    # The copies would not reconcile, so they are rolled back.
    with transaction.atomic():
        history.add(0, 1200)
        before = {url: steps(client, url) for url in urls}
        history.add(1200, 10_000)
        after = {url: steps(client, url) for url in urls}
        transaction.set_rollback(True)
    assert [url for url in urls if after[url] > 1.5 * before[url] + 10] == []


def test_a_bulk_action_covers_the_whole_filter_as_it_was_counted(client, root, crm):
    first, *_ = emit_numbers(1200)
    park_all()
    pending = emit()
    url = MESSAGES + "?state__exact=parked"
    asked = act(client, url, "discard", first, select_across=1, index=0)
    assert "Discard 1,200 messages?" in asked.content.decode()
    late = emit()
    Message.objects.filter(pk=late.pk).update(state="parked", due_at=None, line="")
    done = client.post(url, {**dict(asked.context["kept"]), "confirmed": "1", "reason": "Stale"}, follow=True)
    assert "1,200 messages were discarded." in done.content.decode()
    assert (set(Message.objects.owed()), AuditEntry.objects.count()) == ({pending, late}, 1200)
    entry = AuditEntry.objects.about(first).get()
    assert (entry.actor, entry.subject_label, entry.reason, entry.detail) == (
        root.email,
        first.key,
        "Stale",
        {"was": "parked"},
    )


def test_a_bulk_action_commits_as_it_goes_even_with_atomic_requests(client, root, crm, monkeypatch):
    first, *_ = emit_numbers(5)
    park_all()
    seen, perform = [], bulk_actions.perform

    def watched(*args):
        perform(*args)
        with in_background(Message.objects.needing_attention().count) as count:
            seen.append(count.result())

    monkeypatch.setattr(bulk, "BATCH", 2)
    monkeypatch.setattr(bulk_actions, "perform", watched)
    act(client, MESSAGES, "retry", first, select_across=1, confirmed=1)
    assert seen == [3, 1, 0]


@pytest.mark.parametrize("action", ["retry", "discard", "replay"])
def test_a_message_in_flight_is_left_to_its_worker(client, root, crm, action):
    message = emit()
    with Gate() as gate:
        crm.script(gate)
        with in_background(api.flush):
            until(lambda: crm.requests)
            assert listed(client, state__exact="in_flight") == [message]
            act(client, MESSAGES, action, message, confirmed=1, reason="Now")
            gate.opened.set()
    assert (fresh(message).state, len(crm.requests), AuditEntry.objects.count()) == ("delivered", 1, 0)


def test_an_export_has_the_whole_filter_and_payloads_only_for_those_who_may_see_them(client, staff, crm):
    emit_numbers(230)
    park_all()
    delivered = api.emit("crm", "/", {"name": "Zoë"}, key='a "b",\nc', priority=-3)
    api.flush()
    staff("view_message", "view_attempt")
    parked = exported(client, state__exact="parked", p=2)
    assert (len(parked), "body" in parked[0], "reply" in exported(client, "/office/outbox/attempt/")[0]) == (230, 0, 0)
    staff("view_message", "view_payload")
    with CaptureQueriesContext(connection) as queries:
        newest, *_ = exported(client)
    assert (newest["key"], newest["priority"], newest["body"]) == (delivered.key, "-3", bytes(delivered.body).decode())
    assert len(queries) < 20
    assert Attempt.objects.count() == 1


@pytest.mark.parametrize(
    ("value", "written"),
    [
        *((text, f"'{text}") for text in ("=1+1", "+1", "-1+1", "@SUM(A1)", "  =1", '"=1"', "\uff1d1")),
        ("\t=1", "\t'=1"),
        ("a;=1\r\n@b", "a;'=1\r\n'@b"),
        ("a-b = c", "a-b = c"),
        (Decimal("-2.50"), "-2.50"),
        (b"=\xff\x00", "'=\\xff\ufffd"),
        (None, ""),
    ],
)
def test_a_cell_is_never_a_formula_and_a_number_stays_a_number(value, written):
    assert cell(value) == written


@pytest.mark.parametrize("url", ["/office/outbox/remote/", "/office/escrow/account/"])
def test_a_search_for_a_thousand_words_finds_nothing(client, root, url):
    assert client.get(url, {"q": "x " * 1500}).context["cl"].result_count == 0


def test_an_attempt_that_ended_its_work_with_an_error_status_is_not_green():
    badges = [result_badge(Attempt(outcome="done", status=status)) for status in (None, 200, 404)]
    assert ["outbox-good" in each for each in badges] == [True, True, False]
