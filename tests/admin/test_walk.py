"""Every address and action of every app's pages, as each kind of person and with hostile text."""

import contextlib
import csv
import html
import io
import re

import pytest
from django.db import DatabaseError, connection, models, transaction
from django.db.models import QuerySet
from django.test import Client

from outbox.admin.base import Page
from outbox.core.append_only import AppendOnly
from outbox.core.budget import Budget
from outbox.core.leases import Owed
from outbox.models import Alert, AuditEntry, Confirmation, Remote
from outbox.monitoring import retention
from outbox.monitoring.alerts import watcher
from outbox.monitoring.groups import GROUPS
from outbox.monitoring.panels import registry
from tests.admin.samples import ACTIONS, ANSWERS, ARGUMENTS, SECRETS, STRUCTURED, VIEWS, our_models, pages
from tests.support.helpers import shared_out
from tests.support.pages import kept

pytestmark = pytest.mark.thorough

HOSTILE = '=1"><hr x>'
STOCK = ("_changelist", "_export", "_add", "_history", "_delete", "_change")
ARGUMENT = re.compile(r"<[^>]+>")


def list_url(page):
    return f"/office/{page.opts.app_label}/{page.opts.model_name}/"


def keys(page):
    return list(page.model._base_manager.order_by("pk").values_list("pk", flat=True)[:12])


def addresses(page, *, every_row=False):
    """Each address of a page, with its name."""
    found = {}
    # The pattern with no name only redirects to a row's page.
    for pattern in (pattern for pattern in page.get_urls() if pattern.name):
        route = ARGUMENT.sub(lambda part: ARGUMENTS.get(part[0], part[0]), str(pattern.pattern))
        for key in keys(page)[: None if every_row and "change" in route else 1]:
            found[list_url(page) + ARGUMENT.sub(str(key), route)] = pattern.name
    return found


def text_of(response):
    return response.getvalue().decode("utf-8-sig", "replace")


@contextlib.contextmanager
def undone():
    """Yields the set of our tables that are written to. All of it is rolled back."""
    ours, written = {model._meta.db_table for model in our_models() if model is not Confirmation}, set()

    def note(execute, sql, params, many, context):
        result = execute(sql, params, many, context)
        found = re.match(r'\s*(INSERT (?:OR IGNORE )?INTO|UPDATE|DELETE FROM) "?(\w+)', sql)
        if found and found[2] in ours and (context["cursor"].rowcount or "RETURNING" in sql):
            written.add(found[2])
        return result

    with transaction.atomic(), connection.execute_wrapper(note):
        yield written
        transaction.set_rollback(True)


def contents(tables):
    return [
        {**row, "due_at": None}
        for model in our_models()
        if model._meta.db_table in tables
        for row in model._base_manager.order_by("pk").values()
    ]


def post(client, page, action, key, **data):
    chosen = {"action": action, "_selected_action": key, **data}
    response = client.post(list_url(page), chosen)
    if "confirmed" in data and "kept" in (response.context or ()):
        return client.post(list_url(page), kept(response) | chosen)
    return response


def test_the_samples_cover_every_page_and_action(samples):
    assert [page.opts.label for page in pages() if isinstance(page, Page) and not keys(page)] == []
    assert {page.opts.label_lower: set(page.actions) for page in pages() if page.actions} == {
        label: set(actions) for label, actions in ACTIONS.items()
    }


@pytest.mark.parametrize("role", shared_out(["nobody", *GROUPS, "administrator"]))
def test_each_person_can_do_just_what_their_group_allows_and_all_of_it_is_audited(client, samples, member_of, role):
    member = member_of(role)
    for page in pages():
        for url, name in addresses(page).items():
            with undone() as written:
                response = client.get(url)
                text = text_of(response)
            # A folder's page keeps what the remote has listed.
            assert written <= {"outbox_files_node"}, url
            assert not [secret for secret in (SECRETS["token"], *SECRETS["signing_secrets"]) if secret[6:] in text], url
            if not name.endswith(STOCK):
                allowed = role in {"administrator", *VIEWS[name].split()}
                with undone() as written:
                    posted = client.post(url, {"confirmed": 1, **ANSWERS})
                    assert AuditEntry.objects.filter(actor_id=member.pk).exists() == bool(written), url
                refused = {response.status_code, posted.status_code} - {405} == {403}
                assert (refused, bool(written) and refused) == (not allowed, False), url
            elif role == "nobody" or url.endswith("/delete/"):
                assert response.status_code == 403, url
            elif url == list_url(page) or url.endswith(("/change/", ".csv")):
                assert response.status_code == 200, url
            if role in {"nobody", "viewer"} or url.endswith("/delete/"):
                with undone() as written:
                    client.post(url, {"post": "yes", "confirmed": 1, "state": "delivered", **ANSWERS})
                assert not written, url

        for action, groups in {"delete_selected": None, **ACTIONS.get(page.opts.label_lower, {})}.items():
            allowed = groups is not None and role in {"administrator", *groups.split()}
            for key in keys(page)[: None if allowed else 1]:
                with undone() as written:
                    status = post(client, page, action, key, confirmed=1, post="yes", **ANSWERS).status_code
                    audited = AuditEntry.objects.filter(actor_id=member.pk).exists()
                    after = contents(written)
                assert status in {200, 302, 403, 405}, (page, action, key)
                if audited:
                    break
                # An action that finds nothing to do may still work a due time out again.
                assert after == contents(written), (page, action, key)
                assert allowed or not written, (page, action, key)
            else:
                audited = False
            assert audited == allowed, (page, action)


def test_no_change_is_made_without_the_csrf_token(samples, member_of):
    client = Client(enforce_csrf_checks=True)
    client.force_login(member_of("administrator"))
    for page in pages():
        assert {client.post(url, ANSWERS).status_code for url in addresses(page)} == {403}, page


def test_nothing_owed_and_no_history_can_go_by_cascade():
    lasting = [
        model for model in our_models() if issubclass(model, Owed | AppendOnly) or model in [p.model for p in pages()]
    ]
    links = [field for model in lasting for field in model._meta.concrete_fields if field.is_relation]
    assert links
    assert [str(field) for field in links if field.remote_field.on_delete is models.CASCADE] == []


def spoil():
    """Put markup and a formula in every field of free text, of every row."""
    spoiled = set()
    for model in our_models():
        for field in model._meta.concrete_fields:
            name = f"{model._meta.label_lower}.{field.name}"
            is_text = isinstance(field, models.CharField | models.TextField | models.BinaryField)
            if not is_text or field.choices or field.primary_key or {name, field.name} & STRUCTURED:
                continue
            for number, pk in enumerate(model._base_manager.values_list("pk", flat=True)):
                text = f"{HOSTILE}{number}"
                # A constraint may keep this row's field empty.
                with contextlib.suppress(DatabaseError), transaction.atomic():
                    value = text.encode() if isinstance(field, models.BinaryField) else text
                    QuerySet(model).filter(pk=pk).update(**{field.name: value})
                    spoiled.add(name)
    return spoiled


def test_markup_and_formulas_in_every_text_field_are_inert(client, samples, member_of):
    member = member_of("administrator")
    member.email = HOSTILE
    member.save()
    shown = set()
    with undone():
        assert {"outbox.message.key", "outbox.auditentry.reason", "escrow.crossing.flag"} <= spoil()
        for page in pages():
            responses = [client.get(url) for url in addresses(page, every_row=True)]
            responses.append(client.get(list_url(page), {"q": HOSTILE}))
            for action in page.actions or ():
                responses += [post(client, page, action, key) for key in keys(page)[:3]]
                responses.append(
                    post(client, page, action, keys(page)[0], confirmed=1, **dict.fromkeys(ANSWERS, HOSTILE))
                )
                responses.append(client.get(list_url(page)))
            for response in responses:
                text, url = text_of(response), response.wsgi_request.path
                if response["Content-Type"].startswith("text/csv"):
                    cells = [cell for row in csv.reader(io.StringIO(text)) for cell in row]
                    assert not [cell for cell in cells if re.match(r"[=+@]|-\D", cell)], url
                    shown |= {"csv" for cell in cells if cell.startswith(f"'{HOSTILE}")}
                elif not response.get("Content-Disposition", "").startswith("attachment"):
                    assert "<hr x>" not in text, url
                    shown |= {page.opts.label_lower} if html.escape(HOSTILE) in text else set()
    assert shown >= {"csv", *ACTIONS}


def test_an_address_edited_by_hand_never_breaks_a_page(client, samples, member_of):
    member_of("administrator")
    huge, tried = "9" * 30, set()
    for page in pages():
        url = list_url(page)
        listed = client.get(url).context.get("cl")
        names = {name for spec in listed.filter_specs for name in spec.expected_parameters()} if listed else set()
        queries = [{name: value} for name in names - tried for value in ("(", huge, "0001-01-01T00:00+23:00")]
        queries += [{"q": "\0"}, {"p": huge, "o": "-1.99.x", "all": ""}, {"_to_field": "x"}, {"figure": "x.y.z"}]
        tried |= names
        for query in queries:
            assert client.get(url, query).status_code in {200, 400}, (url, query)
        for each in ("?state__regex=(", "?remote__sealed_secrets__gt=v", "export.csv?id__gt=0") if listed else ():
            assert client.get(url + each).status_code == 400, (url, each)
        for key in ("x", "%00", huge):
            assert client.get(f"{url}{key}/change/").status_code in {302, 404}, (url, key)
        for key in ("x", "\0", huge) if page.actions else ():
            assert post(client, page, page.actions[0], key).status_code == 400, (url, key)


def test_every_kind_of_work_can_be_overdue_and_its_alert_links_to_it(client, samples, member_of, clock):
    Remote.objects.update(mode="paused")
    for seconds in (86_400, 600):
        clock.shift(seconds)
        watcher.watch(Budget(5))
    member_of("administrator")
    overdue = Alert.objects.open().filter(key__contains=".overdue")
    assert {alert.key.split(".")[0] for alert in overdue} == {name for name, each in registry.items() if each.owed}
    for alert in overdue:
        assert client.get(f"/office/{alert.path}").context["cl"].result_count, alert.key
    assert "payloads" in retention.prune(days=0)
