# ruff: noqa: RUF001
"""Every page under a pseudo-locale, and under a language that Waybill has no catalogue for.

The pseudo-locale is Russian, for which Django has its own catalogue, formats and four plural forms. Our messages get
Cyrillic letters in place of Latin ones. So a word in Latin letters is either someone's data or was not translated.
"""

import ast
import os
import re
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
from django.conf.urls.i18n import i18n_patterns
from django.contrib.messages import get_messages
from django.core.management import CommandError, call_command
from django.urls import path
from django.utils import translation

from escrow.models import Account
from outbox import api
from outbox.core.budget import Budget
from outbox.core.english import catalogue, translated
from outbox.engine import bulk_actions
from outbox.models import Alert, Attempt, AuditEntry, BulkAction, Message, Remote
from outbox.monitoring.alerts import watcher
from outbox.webhooks import api as webhooks
from outbox.webhooks.models import Endpoint
from tests.admin.samples import ANSWERS, pages
from tests.admin.test_walk import addresses, keys, list_url, undone
from tests.host.urls import office
from tests.support.helpers import emit
from tests.support.pages import kept

ROOT = Path(__file__).parents[2]
PACKAGES = ("outbox", "escrow", "capabilities")
LATIN = "abcdefghijklmnopqrstuvwxyz"
CYRILLIC = str.maketrans(LATIN + LATIN.upper(), "абцдефгхийклмнопщрстувшжыз" + "абцдефгхийклмнопщрстувшжыз".upper())
# What a translator leaves alone: placeholders, markup, and the escapes of a .po file.
KEPT = re.compile(r"(%\(\w+\)\w|%\w|\{\w+\}|<[^>]+>|\\.)")
# A word that stands by itself, and is not a setting, a class, an id, a path, a URL or a quoted name.
WORD = re.compile(r"(?<![\w./:@'\[=-])[A-Za-z][a-z]+(?![\w/@'=(]|[.:-]\S)")
# The names, reasons and payloads of the samples, and what their remotes say.
DATA = {
    *("crm", "stored", "paused", "unused", "renamed", "casino", "cloud", "paris", "berlin", "ada", "acme", "me"),
    *("unheard", "Unheard", "flagged", "Flagged", "large", "placed", "Placed", "failing", "again", "cashout", "gift"),
    *("Stalled", "Waiting", "Failing", "report", "folder", "due", "polls", "Member", "Polls", "vote", "rest", "te"),
}
# Names of products, accounts and actors, which are the same in every language.
NAMES = {"waybill", "Django", "outside", "projector", "portal", "registry"}

urlpatterns = i18n_patterns(path("office/", office.urls))


def run(*command, cwd):
    # With our settings, makemessages would not be run as a host runs it.
    environment = {name: os.environ[name] for name in ("PATH", "PYTHONDONTWRITEBYTECODE") if name in os.environ}
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, env=environment, check=False)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    return done.stdout


def pseudo(text):
    return "".join(part if place % 2 else part.translate(CYRILLIC) for place, part in enumerate(KEPT.split(text)))


@pytest.fixture(scope="module")
def locale_folder(tmp_path_factory):
    """Made as the manual tells a host to, with no warning from any step."""
    project = tmp_path_factory.mktemp("project")
    (project / "locale").mkdir()
    for name in (*PACKAGES, "templates"):
        (project / name).symlink_to(ROOT / name)
    said = run(sys.executable, "-m", "django", "makemessages", "-l", "ru", "--symlinks", "--no-wrap", cwd=project)
    assert said == "processing locale ru\n"
    file = project / "locale/ru/LC_MESSAGES/django.po"
    header, entries = run("msgen", "--no-wrap", file, cwd=project).split("\n\n", 1)
    entries = re.sub(r'(?m)^(msgstr\S* )(".*(?:\n".*)*)', lambda found: found[1] + pseudo(found[2]), entries)
    entries = re.sub(r"(?m)^msgstr\[1\] (.*)", r"\g<0>\nmsgstr[2] \1\nmsgstr[3] \1", entries)
    file.write_text(f"{header}\n\n{entries}")
    run("msgfmt", "--check-format", "-o", file.with_suffix(".mo"), file, cwd=project)
    return project / "locale"


@pytest.fixture
def russian(settings, locale_folder):
    """It is the language of the site, so the workers have it too."""
    settings.LOCALE_PATHS, settings.LANGUAGE_CODE = [locale_folder], "ru"


class Reader(HTMLParser):
    """The texts that a person sees or hears. Payloads and code are left out."""

    def __init__(self, page):
        super().__init__()
        self.texts, self.skipped = [], 0
        self.feed(page)

    def handle_starttag(self, tag, attrs):
        self.skipped += tag in {"script", "style", "pre", "code", "textarea"}
        given = dict(attrs)
        spoken = ["title", "placeholder", "aria-label", *["value"] * (given.get("type") == "submit")]
        spoken += ["data-copied", "data-generate", "data-tested", "data-failed", "data-leave"]
        self.texts += [given[name] for name in spoken if given.get(name)]

    def handle_endtag(self, tag):
        self.skipped -= tag in {"script", "style", "pre", "code", "textarea"}

    def handle_data(self, data):
        # JSON, such as the detail of an audit entry, is data too.
        if not self.skipped and not data.startswith('{"'):
            self.texts.append(" ".join(data.split()))


def english_in(responses):
    found = {}
    for response in responses:
        assert response.status_code < 500
        texts = Reader(response.text).texts if response["Content-Type"].startswith("text/html") else []
        # Reading a redirect's messages here saves drawing the list that would show them.
        texts += [text for each in get_messages(response.wsgi_request) for text in Reader(str(each)).texts]
        response.client.cookies.pop("messages", None)
        for text in texts:
            if set(WORD.findall(text)) - DATA - NAMES:
                found.setdefault(text, response.wsgi_request.path)
    return "\n".join(f"{url}: {text}" for text, url in found.items())


def every_page(client):
    for page in pages():
        # The list of a log shows all that its rows' pages do.
        urls = addresses(page, every_row=page.model not in {Attempt, AuditEntry})
        yield from (client.get(url) for url in urls if not url.endswith(("/history/", "/delete/", ".csv")))
    yield from (client.get("/office/outbox/overview/", {"q": term}) for term in ("ada", "report", "acme"))
    yield client.get("/office/")
    yield client.get("/office/outbox/message/", {"state__exact": "?"})
    yield client.get("/office/outbox/message/", {"figure": "messages.parked"})
    yield client.get("/office/outbox/overview/", {"q": "?"})
    yield client.get("/office/outbox/overview/", {"remote": "?"})
    yield client.get("/office/outbox_files/node/download/", {"remote": "cloud", "path": "0"})


def every_action(client):
    """Each is asked for all rows, or else for one at a time. It is answered badly, and then well."""
    for page in pages():
        for action in page.actions or ():
            for chosen in [keys(page), *keys(page)]:
                data = {"action": action, "_selected_action": chosen}
                with undone():
                    yield (asked := client.post(list_url(page), data | {"amount": "1"}))
                    if is_asking(asked):
                        yield from answers(client, asked, data)
                        break


def is_asking(response):
    return "kept" in (response.context or ())


def answers(client, asked, data):
    wrong = dict.fromkeys({"name", "secret", "path"} & set(asked.context["form"].fields), "#")
    for answer in [wrong] * bool(wrong) + [ANSWERS]:
        if is_asking(asked):
            given = answer | kept(asked) | data | {"confirmed": 1, "reason": "1"}
            yield (asked := client.post(asked.wsgi_request.path, given))


def refusals(client):
    """Forms that are filled in wrongly, and what the API refuses."""
    form = {"name": "x1", "url": "https://example.com", "timeout": 5, "concurrency": 1, "retry_base": 1}
    form |= {"retry_cap": 2, "retry_attempts": 3}
    mistakes = [{"name": "?"}, {"url": "http://10.0.0.1"}, {"url": "https://a:b@example.com"}, {"password": "1"}]
    mistakes += [{"headers": "te: 1"}, {"ca_bundle": "1"}, {"oauth2_client_id": "1"}, {"timeout": 0}]
    yield from (client.post("/office/outbox/remote/add/", form | mistake) for mistake in mistakes)
    for remote in Remote.objects.filter(name__in=["crm", "stored", "paused"]):
        data = {"action": "remove", "_selected_action": remote.pk}
        with undone():
            if is_asking(asked := client.post("/office/outbox/remote/", data)):
                yield from answers(client, asked, data)
    account = Account.objects.get(name="ada").pk
    yield client.post("/office/escrow/account/", {"action": "correct", "_selected_action": account, "amount": "1,"})
    for config in ("{", "[]", "{}"):
        data = {"version": "2.0", "config": config}
        yield client.post("/office/capabilities/moduledecision/enable/polls/", data, follow=True)


def the_portal(client):
    home = webhooks.portal_url("acme")
    yield from (client.get(url) for url in (home, f"{home}events/", f"{home}add/", "/webhooks/0/"))
    for mistake in ({"url": "http://10.0.0.1"}, {"url": "?"}, {"events": "0"}, {"events": []}):
        yield client.post(f"{home}add/", {"url": "https://example.com", "events": "*"} | mistake)
    for endpoint in Endpoint.objects.order_by("pk"):
        url = f"{home}endpoints/{endpoint.public_id}/"
        yield from (client.get(url + name) for name in ("", "change/", "rotate/", "delete/", "deliveries/0/"))
        yield from (client.get(f"{url}deliveries/{each.webhook_id}/") for each in endpoint.deliveries.all())
        for name in ("reveal", "rotate", "test", "recover", "pause", "enable", "delete"):
            yield client.post(f"{url}{name}/", {"old": "later", "type": "invoice.paid"}, follow=True)


@pytest.mark.thorough
def test_a_translated_site_shows_no_english_and_stores_only_english(
    russian, client, samples, member_of, clock, monkeypatch
):
    # The index has the same names, and this takes longer to draw than the rest of a page.
    monkeypatch.setattr(office, "enable_nav_sidebar", False)
    member = member_of("administrator")
    found = english_in(every_action(client)), english_in(refusals(client)), english_in(the_portal(client))
    for seconds in (86_400, 600):
        clock.shift(seconds)
        watcher.watch(Budget(5))
    api.check_remote("crm", actor=member)
    bulk_actions.stop(BulkAction.objects.get(), actor=member)
    mixed = "\n".join([*found, english_in(every_page(client))]).strip()
    assert not mixed, mixed

    assert Alert.objects.open().count() > 10
    for model in {page.model for page in pages()}:
        assert not re.search("[а-я]", str(list(model._base_manager.values()))), model


def test_a_bulk_action_is_stored_in_english_and_read_in_any_language(russian, client, crm, member_of, monkeypatch):
    monkeypatch.setattr("outbox.admin.actions.MAX_AT_ONCE", 1)
    member_of("administrator")
    first, second = emit(key="1"), emit(key="2")
    asked = client.post("/office/outbox/message/", {"action": "discard", "_selected_action": [first.pk, second.pk]})
    url = client.post("/office/outbox/message/", kept(asked) | {"confirmed": 1, "reason": "1"}).url
    api.discard(Message.objects.filter(pk=first.pk), actor="ada", reason="1")
    waiting = client.get(url)
    bulk_actions.run(Budget(5))
    assert english_in([waiting, client.get(url)]) == ""
    action = BulkAction.objects.get()
    assert (action.name, list(action.left)) == ("Discard", ["ada got there first: discarded. State now: Discarded."])


def test_commands_and_errors_of_the_api_stay_english(russian, crm, capsys):
    emit(), api.save_remote("unused", actor="ada", url=crm.url), emit(remote="unused")
    with pytest.raises(api.InvalidRemote, match=r"cannot be deleted: it has owed messages \(1\)") as refused:
        api.delete_remote("unused", actor="ada")
    assert WORD.findall(translated(refused.value)) == []
    with pytest.raises(CommandError):
        call_command("outbox", "status")
    assert not re.search("[а-я]", capsys.readouterr().out)


def test_stored_text_is_translated_and_other_words_are_not(russian):
    assert translated("Last error: Timed out after 5 s.") == f"{pseudo('Last error: Timed out after 5 s')}."
    assert translated("Last error: no such user.") == f"{pseudo('Last error:')} no such user."
    assert translated("approved is down") == f"approved {pseudo('is down')}"
    assert translated("Parked messages: 12,345") == f"{pseudo('Parked messages')}: 12\xa0345"
    for text in ("", ".", "{error} %s", "a. b: " * 600):
        assert translated(text) == text


def sources(pattern):
    return [file for name in (*PACKAGES, "templates") for file in (ROOT / name).rglob(pattern)]


def test_every_stored_message_is_recognised_once_it_is_filled(russian):
    messages = [key for key in catalogue().keys() if isinstance(key, str) and "{" in key]  # noqa: SIM118
    ours = [each for each in messages if catalogue()[each] == pseudo(each)]
    assert len(ours) > 150
    filled = [re.sub(r"\{\w+\}", "7", each) for each in ours]
    assert [text for text in filled if re.search("[A-Za-z]{2}", re.sub(r"%\w+", "", translated(text)))] == []


def test_messages_name_their_placeholders_and_are_not_translated_at_import(locale_folder):
    entries = (locale_folder / "ru/LC_MESSAGES/django.po").read_text()
    assert re.findall(r'(?m)^msgid\S* "(.*%[sdr].*)"', entries) == []
    for file in sources("*.py"):
        text = file.read_text()
        eager = {"gettext", "ngettext", *["_"] * ("import gettext as _" in text)}
        nodes = [ast.parse(text)] if "gettext" in text else []
        for node in nodes:
            assert not (isinstance(node, ast.Call) and getattr(node.func, "id", "") in eager), (file, node.lineno)
            nodes += () if isinstance(node, ast.FunctionDef | ast.Lambda) else ast.iter_child_nodes(node)


def test_makemessages_finds_every_message_and_each_is_given_its_values(russian):
    """Some versions of gettext do not look inside an f-string."""
    for file in sources("*.py"):
        for node in ast.walk(ast.parse(text)) if "gettext" in (text := file.read_text()) else ():
            name = getattr(getattr(node, "func", None), "id", "")
            if re.fullmatch(r"_|n?gettext(_lazy|_noop)?", name) and isinstance(
                node.args[0], ast.Constant | ast.JoinedStr
            ):
                message = ast.literal_eval(node.args[0])
                key = (message, 0) if name.startswith("n") else message
                assert catalogue().get(key) == pseudo(message), (file, node.lineno)
                if node.keywords and all(names := {each.arg for each in node.keywords}):
                    assert names | {"subject"} == {"subject", *re.findall(r"\{(\w+)\}", message)}, (file, node.lineno)


def test_no_template_has_unmarked_words():
    """Also in the branches that no sample takes."""
    tags = r"(?s)\{% blocktranslate.*?endblocktranslate %\}|\{%.*?%\}|\{\{.*?\}\}|\{#.*?#\}"
    for file in sources("*.html"):
        texts = Reader(re.sub(tags, " ", file.read_text())).texts
        assert set(WORD.findall(" ".join(texts))) <= NAMES, file


@pytest.fixture
def german(settings):
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, "django.middleware.locale.LocaleMiddleware"]
    yield {"accept-language": "de"}
    translation.deactivate()


def test_with_no_catalogue_our_pages_are_wholly_english(german, client, crm, member_of):
    member_of("administrator")
    emit()
    for url in ("/office/outbox/message/", "/office/outbox/remote/add/", f"{webhooks.portal_url('acme')}add/"):
        response = client.get(url, headers=german)
        assert Reader(response.text).texts == Reader(client.get(url).text).texts
        assert (response["Content-Language"], '<html lang="en"' in response.text) == ("en", True)
    assert "Abmelden" in client.get("/office/", headers=german).text


@pytest.mark.parametrize("languages", [["de", "en-gb"], ["de"]])
def test_links_work_where_they_name_their_language(german, client, member_of, settings, languages):
    member_of("administrator")
    settings.ROOT_URLCONF, settings.LANGUAGE_CODE = __name__, "de"
    settings.LANGUAGES = [(code, code) for code in languages]
    link = f"/{languages[-1]}/office/outbox/remote/add/"
    assert f'href="{link}"' in client.get("/de/office/outbox/remote/").text
    assert client.get(link).status_code == 200
