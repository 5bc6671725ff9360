import subprocess
import sys

import pytest
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import connection

from outbox import api
from outbox.conf import Q_CLUSTER
from outbox.options import options
from tests.support.processes import clean_environment

URL = {"URL": "https://crm.example"}


def problems():
    return [f"{message.id} {message.msg} {message.hint}" for message in checks.run_checks(tags=["outbox"])]


def test_our_own_settings_and_the_keys_of_absent_apps_pass(settings):
    remote = URL | {
        "TOKEN": None,
        "TIMEOUT": "15",
        "CONCURRENCY": 16,
        "RETRY": {"BASE": 30, "CAP": 3600, "ATTEMPTS": 8},
    }
    settings.OUTBOX = {"REMOTES": {"crm": remote}, "STAGING_DIR": "/var/lib/staging", "NODE": "berlin"}
    assert problems() == []


@pytest.mark.parametrize(
    ("outbox", "said"),
    [
        ([], "OUTBOX must be a dict"),
        ({"REMOTE": {}}, "OUTBOX['REMOTE'] is not a setting. Did you mean 'REMOTES'?"),
        ({"REMOTES": {"crm": {}}}, "OUTBOX['REMOTES']['crm']['URL'] is required"),
        ({"REMOTES": {"crm": URL | {"token": "t"}}}, "Did you mean 'TOKEN'?"),
        ({"REMOTES": {"my crm": URL}}, "A name in OUTBOX['REMOTES'] must be"),
        ({"REMOTES": {"crm": URL | {"TIMEOUT": float("nan")}}}, "['TIMEOUT'] must be a number"),
        ({"REMOTES": {"crm": URL | {"CONCURRENCY": True}}}, "['CONCURRENCY'] must be a whole number"),
        ({"REMOTES": {"crm": URL | {"RETRY": {"ATTEMPTS": 0}}}}, "['RETRY']['ATTEMPTS'] must be"),
        ({"REMOTES": {"crm": URL | {"RETRY": {"CAP": 1}}}}, "['RETRY']['CAP'] must be at least"),
        ({"REMOTES": {"crm": URL | {"RETRY": 3}}}, "['RETRY'] must be a dict"),
        ({"REMOTES": {"crm": URL | {"TOKEN": "hunter2\nX: y"}}}, "['TOKEN'] must be printable"),
        ({"REMOTES": {"crm": URL | {"TOKEN": "hunter2", "USERNAME": "me"}}}, "one or the other"),
        ({"REMOTES": {"crm": URL | {"SIGNING_SECRETS": ["hunter2!"]}}}, "base64"),
        ({"METRICS_TOKEN": "Bearer hunter2"}, "leave out the word 'Bearer'"),
        ({"METRICS_TOKEN": 12345}, "OUTBOX['METRICS_TOKEN'] must be text"),
        ({"ALERT_REMOTE": "https://chat.example/hunter2"}, "must be the name of a remote"),
        ({"ALERT_PATH": "https://chat.example/hunter2"}, "not a URL"),
        ({"ALERT_DELAY": -1}, "OUTBOX['ALERT_DELAY'] must be a number"),
        ({"ADMIN_URL": "ops.example/admin"}, "OUTBOX['ADMIN_URL'] must start with"),
        ({"ALLOWED_NETWORKS": ["10.0.0.1/8"]}, "has host bits set"),
        ({"MAX_PAYLOAD_BYTES": "1 MiB"}, "OUTBOX['MAX_PAYLOAD_BYTES'] must be a whole number"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistaken_setting_is_named_with_its_fix(settings, outbox, said):
    settings.OUTBOX = outbox
    [problem] = problems()
    assert (problem.startswith("outbox.E001"), said in problem, "hunter2" in problem) == (True, True, False)
    with pytest.raises(ImproperlyConfigured):
        options()


def test_every_mistake_in_a_remote_is_reported_at_once(settings):
    settings.OUTBOX = {"REMOTES": {"crm": {"URL": "crm.example", "TIMEOUT": 0, "RETRY": {"CAP": "never"}}, "erp": 7}}
    assert [problem.split()[1] for problem in problems()] == [
        "OUTBOX['REMOTES']['crm']['URL']",
        "OUTBOX['REMOTES']['crm']['TIMEOUT']",
        "OUTBOX['REMOTES']['crm']['RETRY']['CAP']",
        "OUTBOX['REMOTES']['erp']",
    ]


def test_a_blank_value_means_the_default_but_a_password_keeps_its_spaces(settings):
    settings.OUTBOX = {"REMOTES": {"crm": URL | {"TIMEOUT": " ", "USERNAME": " me ", "PASSWORD": " p \r\n"}}}
    config = options().remotes["crm"]
    assert (config.timeout, config.username, config.password) == (15, "me", " p ")


@pytest.mark.parametrize(
    ("cluster", "code"),
    [
        (None, "E002"),
        ({"orm": "default"}, "E003"),
        (Q_CLUSTER | {"timeout": 60, "retry": 60}, "E003"),
        (Q_CLUSTER | {"orm": "other"}, "E004"),
        (Q_CLUSTER | {"scheduler": False}, "W001"),
    ],
)
def test_an_unsafe_cluster_is_caught(settings, cluster, code):
    settings.Q_CLUSTER = cluster
    assert [problem.split()[0] for problem in problems()] == [f"outbox.{code}"]


def test_a_router_that_splits_us_from_the_caller_is_caught(settings):
    class Router:
        def db_for_write(self, model, **hints):
            return "other" if model._meta.app_label == "outbox" else None

    settings.DATABASE_ROUTERS = [Router()]
    assert ["outbox.E005 A router sends outbox to the database 'other'" in problem for problem in problems()] == [True]


def test_sqlite_as_startproject_sets_it_up_is_warned_of(monkeypatch):
    monkeypatch.setitem(connection.settings_dict, "OPTIONS", {})
    assert ["SQLITE_OPTIONS" in problem for problem in problems()] == [True]


def test_a_settings_file_can_import_ours_without_loading_django():
    code = "import sys, outbox.conf; print([name for name in sys.modules if name.startswith('django')])"
    assert subprocess.check_output([sys.executable, "-c", code], env=clean_environment(), text=True) == "[]\n"


def test_an_alert_remote_must_exist(settings, transactional_db):
    def found():
        return [message.id for message in checks.run_checks(tags=["outbox"], databases=["default"])]

    settings.OUTBOX = {"ALERT_REMOTE": " chat\n", "METRICS_TOKEN": None, "ADMIN_URL": ""}
    assert found() == ["outbox.W004"]
    api.save_remote("chat", actor="ada", url="https://chat.example")
    assert found() == []


def test_only_a_command_that_names_a_database_looks_for_remotes_in_it(settings, db):
    settings.OUTBOX = {"ALERT_REMOTE": "chat"}
    settings.ESCROW = {"REMOTES": ["casino"]}
    assert [message.id for message in checks.run_checks()] == []
    assert {message.id for message in checks.run_checks(databases=["default"])} == {"outbox.W004", "escrow.W001"}


@pytest.mark.only_on("postgres")
def test_psycopg_2_is_refused_with_the_fix(db, monkeypatch):
    monkeypatch.setattr(connection.Database, "__name__", "psycopg2")
    assert [problem[:36] for problem in problems()] == ["outbox.E006 Waybill needs psycopg 3,"]
