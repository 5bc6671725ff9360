import pytest

from escrow import api
from escrow.fakes import ORDERS_CLAIM_PATH, ORDERS_PENDING_PATH
from escrow.models import Account, BadRow, Crossing, Order, Transfer
from escrow.testing import assert_reconciles
from outbox.api import set_mode
from outbox.models import Attempt, AuditEntry, Message
from outbox.testing import Response, drain
from tests.support.pages import MARKUP, act, confirm, page, row_url

CROSSINGS = "/office/escrow/crossing/"
LISTS = ["account", "transfer", "crossing", "order", "feed", "badrow"]


@pytest.fixture
def busy(casino, settings):
    """One of everything, with markup in every text: settled and unheard, in review, flagged, failing, malformed."""
    settings.ESCROW |= {"REVIEW_ABOVE": 100}

    @api.order_handler("casino", pending_path=ORDERS_PENDING_PATH, claim_path=ORDERS_CLAIM_PATH, accepts=[MARKUP])
    def handle(ticket):
        ticket.credit(MARKUP, 1, reason=MARKUP)
        assert ticket.guid != "failing", MARKUP
        return api.Verdict(MARKUP, MARKUP)

    casino.instead["settled"] = Response(410, body=MARKUP.encode())
    for guid, amount in ((MARKUP, 5), ("large", 500), ("flagged", 1)):
        casino.offer("cashout", MARKUP, amount, guid=guid)
    casino.crossings[""] = {"guid": "", "note": MARKUP, "state": "pending"}
    casino.order(guid=MARKUP)
    casino.order(guid="failing")
    drain()
    casino.offer(MARKUP, MARKUP, 1, guid="flagged")
    drain()


def test_every_page_opens_with_text_as_text_and_nothing_can_be_edited_or_deleted(client, root, busy):
    rows = [row for model in (Account, Transfer, Crossing, Order, BadRow) for row in model.objects.all()]
    for url in [*(f"/office/escrow/{name}/" for name in LISTS), *map(row_url, rows)]:
        assert MARKUP not in page(client, url), url
    for row in rows:
        assert client.post(row_url(row), {"cents": 1}).status_code == 403
        assert client.post(row_url(row).replace("change", "delete"), {"post": "yes"}).status_code == 403


@pytest.mark.parametrize("name", LISTS)
def test_a_list_needs_its_permission(client, staff, name):
    staff()
    assert client.get(f"/office/escrow/{name}/").status_code == 403
    staff(f"view_{name}")
    assert client.get(f"/office/escrow/{name}/").status_code == 200


def test_one_page_tells_a_crossings_whole_story(client, root, staff, busy):
    crossing = Crossing.objects.get(guid=MARKUP)
    html = page(client, row_url(crossing))
    steps = ["<strong>Offer", "<strong>Claim", "<strong>Transfer", "<strong>Verdict", "send the verdict", "Claims,"]
    assert sorted(steps, key=html.index) == steps
    assert "Money has moved, and the remote has not heard. Parked after: HTTP 410." in html
    assert (row_url(crossing.transfer) in html, row_url(crossing.message) in html, "balance_after" in html) == (1, 1, 1)
    staff("view_crossing")
    assert "balance_after" not in page(client, row_url(crossing))


def test_lists_filter_by_attention_and_search_by_guid(client, root, casino, busy):
    def listed(url, **query):
        return sorted(row.guid for row in client.get(url, query).context["cl"].result_list)

    casino.instead.clear()
    casino.offer("cashout", "ada", 1, guid="fine")
    del casino.crossings[MARKUP]
    drain()
    assert listed(CROSSINGS, attention="needed") == sorted([MARKUP, "flagged", "large"])
    assert listed("/office/escrow/order/", attention="needed") == ["failing"]
    assert listed(CROSSINGS, q=" fine ") == listed(CROSSINGS, q="ada") == ["fine"]


def test_an_account_has_a_statement(client, root):
    for number in range(1, 53):
        api.credit("ada", 1000, external_id=f"pay {number}")
    url = row_url(Account.objects.get(name="ada"))
    newest, oldest = page(client, url), page(client, url, page=2)
    assert ("52,000.00" in newest, "pay 2<" in newest, "pay 2<" in oldest) == (True, False, True)


@pytest.mark.parametrize(
    ("name", "lookup", "action", "permission", "audited"),
    [
        ("crossing", {"guid": "large"}, "approve", "review_crossing", "approved"),
        ("crossing", {"guid": "large"}, "decline", "review_crossing", "declined"),
        ("crossing", {"guid": "flagged"}, "dismiss", "review_crossing", "dismissed"),
        ("badrow", {}, "dismiss", "review_crossing", "dismissed"),
        ("order", {"guid": "failing"}, "retry", "retry_order", "retried"),
    ],
)
def test_each_action_needs_its_permission_and_is_audited(
    client, staff, busy, name, lookup, action, permission, audited
):
    row = {"crossing": Crossing, "badrow": BadRow, "order": Order}[name].objects.get(**lookup)
    url = f"/office/escrow/{name}/"
    staff(f"view_{name}", *{"review_crossing", "retry_order", "correct_account"} - {permission})
    act(client, url, action, row, confirmed=1)
    member = staff(f"view_{name}", permission)
    assert MARKUP not in act(client, url, action, row).content.decode()
    assert not AuditEntry.objects.exists()
    act(client, url, action, row, confirmed=1)
    assert list(AuditEntry.objects.about(row).values_list("actor", "action")) == [(member.email, audited)]


def test_an_approval_names_its_terms_and_never_covers_a_whole_filter(client, root, busy):
    large = Crossing.objects.get(guid="large")
    assert "cashout of 500.00 for" in act(client, CROSSINGS, "approve", large).content.decode()
    act(client, CROSSINGS, "approve", large, select_across=1, confirmed=1)
    assert Crossing.objects.get(guid="large").state == "review"


def test_orders_transfers_and_attempts_are_searched_by_a_whole_value(client, root, busy):
    correlation_id = Attempt.objects.first().correlation_id
    for url, term in (("escrow/order", "failing"), ("escrow/transfer", "flagged"), ("outbox/attempt", correlation_id)):
        whole, part = (client.get(f"/office/{url}/", {"q": q}).context["cl"] for q in (f" {term} ", term[:-1]))
        assert (whole.result_count > 0, part.result_count) == (True, 0), url


def test_the_verdict_on_a_crossing_that_the_remote_dropped_can_be_abandoned(client, root, casino, settings, declare):
    declare("casino", RETRY={"ATTEMPTS": 1})
    settings.ESCROW |= {"REVIEW_ABOVE": 100}
    casino.offer("cashout", "ada", 500, guid="large")
    drain()
    crossing, offer = Crossing.objects.get(), casino.crossings.pop("large")
    api.decline(crossing, actor="ada")
    assert (
        "Nothing was done" in act(client, CROSSINGS, "abandon", crossing, confirmed=1, reason="Soon").content.decode()
    )
    casino.instead["settled"] = 404
    drain()
    assert f'It waits for a person. <a href="{row_url(Message.objects.get())}">' in page(client, CROSSINGS)
    act(client, CROSSINGS, "abandon", crossing, confirmed=1, reason=" ")
    assert list(Crossing.objects.needing_attention()) == [crossing]

    act(client, CROSSINGS, "abandon", crossing, confirmed=1, reason="They dropped it")
    assert [rows.count() for rows in (Crossing.objects.owed(), Crossing.objects.needing_attention())] == [0, 0]
    assert (Message.objects.owed().count(), "was abandoned" in page(client, row_url(crossing))) == (0, True)
    assert_reconciles()

    casino.instead.clear()
    casino.crossings["large"] = offer
    drain()
    assert (Message.objects.get().state, casino.sent_to("settled")[-1].json()["reason"]) == ("delivered", "declined")


def test_an_owed_crossing_links_to_what_blocks_it(client, root, casino):
    casino.instead["claim"] = 500
    casino.offer("cashout", "ada", 5, guid="first")
    casino.offer("buyin", "ada", 5, guid="second")
    drain()
    first, second = Crossing.objects.order_by("pk")
    Crossing.objects.filter(pk=first.pk).update(attempts=1)
    Crossing.objects.filter(pk=second.pk).update(queued=True)
    html = page(client, CROSSINGS)
    assert f'earlier crossing of its account. <a href="{row_url(first)}">' in html
    assert f'offered again after: HTTP 500. <a href="{row_url(first.remote)}">' in html
    set_mode("casino", "paused", actor="ada")
    assert page(client, CROSSINGS).count(f'is paused. <a href="{row_url(first.remote)}">') == 2
    assert client.get(CROSSINGS, {"q": Attempt.objects.first().correlation_id}).context["cl"].result_count


@pytest.mark.parametrize(("model", "action"), [(Order, "retry"), (Crossing, "dismiss")])
def test_a_bulk_action_takes_a_few_queries_for_each_batch(
    client, root, busy, django_assert_max_num_queries, model, action
):
    feed = Order.objects.first().feed
    own = {"feed": feed, "last_error": "Odd"} if model is Order else {"flag": "Odd"}
    rows = model.objects.bulk_create(model(remote=feed.remote, guid=number, **own) for number in range(1100))
    url = f"/office/escrow/{model._meta.model_name}/"
    assert (
        f"1,101 {model._meta.verbose_name_plural}?"
        in act(client, url, action, rows[0], select_across=1).content.decode()
    )
    with django_assert_max_num_queries(100):
        act(client, url, action, rows[0], select_across=1, confirmed=1)
    assert AuditEntry.objects.count() == 1101


def test_a_flag_that_changes_after_the_question_is_shown_before_it_is_dismissed(client, root, casino, busy, clock):
    flagged = Crossing.objects.get(guid="flagged")
    asked = act(client, CROSSINGS, "dismiss", flagged)
    casino.offer("cashout", "ada", 77, guid="flagged")
    clock.shift(60)
    drain()
    asked = confirm(client, asked)
    assert ("cashout of 77.00" in asked.content.decode(), AuditEntry.objects.count()) == (True, 0)
    confirm(client, asked)
    assert Crossing.objects.get(guid="flagged").flag == ""


def test_a_retry_counts_and_changes_only_orders_that_are_backing_off(client, root, busy):
    failing = Order.objects.get(guid="failing")
    Order.objects.create(remote=failing.remote, feed=failing.feed, guid="waiting its turn")
    asked = act(client, "/office/escrow/order/", "retry", *Order.objects.all())
    assert "Retry 1 order?" in asked.content.decode()
    assert api.retry_orders(Order.objects.all(), actor="ada") == 1
