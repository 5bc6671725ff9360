import gc
import os
import sqlite3
import time

import environ
import hypothesis
import pytest
import time_machine
from django.conf import settings as django_settings
from django.contrib.auth.models import Permission
from django.db import connections
from django.test import TransactionTestCase
from xdist.scheduler import LoadFileScheduling

from capabilities import catalogue
from escrow import orders
from outbox.documents import hooks
from outbox.files import access
from outbox.messages import handlers
from outbox.snapshots import kinds as snapshot_kinds
from outbox.testing import Receiver
from outbox.transport import curl, oauth
from tests.host.models import Member
from tests.support import host, postgres, processes
from tests.support.project import Project
from tests.support.resetting import Snapshot

DATABASE_FIXTURES = {"db", "transactional_db", "django_db_setup", "server"}

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")
# Only here, so that the benchmarks and the soak start their processes as users do.
processes.PYTHONPATH.append(str(processes.ROOT / "tests/support/startup"))


def pytest_addoption(parser):
    parser.addoption("--database", choices=["sqlite", "postgres"], default="sqlite")


def pytest_configure(config):
    config.addinivalue_line("markers", "thorough: walks every page or plays random stories, which takes seconds")
    # Hypothesis asks the garbage collector what holds its own generator, and frozen objects are not in the answer.
    config.addinivalue_line("filterwarnings", "ignore:It looks like `register_random` was passed")


def pytest_report_header(config):
    if config.option.database == "sqlite":
        return f"database: SQLite {sqlite3.sqlite_version}"
    return f"database: {postgres.version()}"


class ByFile(LoadFileScheduling):
    """One worker takes all the files of tests/browser, so that the demo is started once."""

    def _split_scope(self, nodeid):
        return "tests/browser" if nodeid.startswith("tests/browser/") else super()._split_scope(nodeid)


def pytest_xdist_make_scheduler(config, log):
    return ByFile(config, log) if config.option.dist == "loadfile" else None


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The modules and tests that are collected live to the end, so the garbage collector need never visit them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(config, items):
    """Keep this round's tests. One that uses no database runs once, in the SQLite round."""

    def belongs(item):
        uses_database = DATABASE_FIXTURES & set(item.fixturenames) or item.get_closest_marker("django_db")
        if not (uses_database or item.get_closest_marker("only_on")):
            item.add_marker(pytest.mark.only_on("sqlite"))
        only_on = item.get_closest_marker("only_on")
        return not only_on or only_on.args[0] == config.option.database

    config.hook.pytest_deselected(items=[item for item in items if not belongs(item)])
    # Files with slow tests go first, so that no worker is still in one when the others have finished.
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items[:] = sorted(filter(belongs, items), key=lambda item: (item.path not in slow, item.path))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    # A clean checkout has no test vectors beside it, and nothing can install them.
    if report.skipped and os.environ.get("CI") and "Outside test files are not in" not in report.longrepr[2]:
        report.outcome, report.longrepr = "failed", f"In CI a skip is a failure. {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session", autouse=True)
def no_proxies():
    """Traffic for our loopback servers must not go to a developer's proxy."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            patch.delenv(name)
        yield


@pytest.fixture(scope="session")
def server(request):
    """The PostgreSQL server, in that database's round."""
    if request.config.option.database == "sqlite":
        yield None
        return
    if not postgres.find_programs():
        pytest.skip(postgres.MISSING)
    with host.MigratedPostgres() as running:
        yield running


@pytest.fixture(scope="session")
def django_db_modify_db_settings(server, tmp_path_factory):
    database = django_settings.DATABASES["default"]
    if server is None:
        # A file, because threads must lock each other out as they do in production.
        host.copy_sqlite(path := tmp_path_factory.mktemp("sqlite") / "db.sqlite3")
        database["TEST"]["NAME"] = str(path)
        return
    database.update(environ.Env.db_url_config(server.url()), OPTIONS={})
    database["TEST"]["NAME"] = server.database
    del connections["default"]


@pytest.fixture(scope="session")
def django_db_keepdb():
    """The copy of the migrated database is used as it is. It goes with its temporary folder."""
    return True


@pytest.fixture(scope="session")
def django_db_setup(django_db_setup, django_db_blocker):
    with django_db_blocker.unblock():
        migrated = Snapshot()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TransactionTestCase, "_fixture_teardown", lambda case: migrated.restore())
        yield


@pytest.fixture
def project(server, tmp_path):
    with Project(tmp_path, server and server.new_database()) as project:
        yield project


@pytest.fixture
def clock():
    """A running clock, which `clock.shift(seconds)` moves."""
    with time_machine.travel(time.time(), tick=True) as traveller:
        yield traveller


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture
def crm(transactional_db, declare):
    """A receiver, declared as the remote `crm`."""
    with Receiver() as receiver:
        declare(URL=receiver.url)
        yield receiver


@pytest.fixture
def declare(settings):
    """Declare a remote, or change some of its settings."""

    def declare(name="crm", **values):
        current = getattr(settings, "OUTBOX", {})
        remotes = current.get("REMOTES", {})
        settings.OUTBOX = {**current, "REMOTES": {**remotes, name: remotes.get(name, {}) | values}}

    return declare


@pytest.fixture
def heard():
    """`heard(signal)` is a list of the arguments of each time that it is sent."""
    connected = []

    def listen(signal):
        calls = []
        connected.append((signal, lambda signal, sender, **arguments: calls.append(arguments)))
        signal.connect(connected[-1][1])
        return calls

    yield listen
    for signal, function in connected:
        signal.disconnect(function)


@pytest.fixture(autouse=True)
def own_registries(monkeypatch):
    monkeypatch.setattr(snapshot_kinds, "providers", {})
    monkeypatch.setattr(handlers, "reply_handlers", dict(handlers.reply_handlers))
    monkeypatch.setattr(curl, "_resolved", {})
    monkeypatch.setattr(oauth, "_tokens", {})
    monkeypatch.setattr(orders, "handlers", {})
    monkeypatch.setattr(hooks, "registry", {})
    monkeypatch.setattr(access, "hooks", {})
    monkeypatch.setattr(catalogue, "modules", dict(catalogue.modules))


@pytest.fixture
def staff(client, transactional_db):
    """`staff("view_message", ...)` logs the client in as a new member of staff with just those permissions."""

    def log_in(*codenames, superuser=False):
        member = Member.objects.create(email=f"{Member.objects.count()}@example.com", is_superuser=superuser)
        permissions = [Permission.objects.get(codename=name) for name in codenames]
        member.user_permissions.set(permissions)
        client.force_login(member)
        return member

    return log_in


@pytest.fixture
def root(staff):
    return staff(superuser=True)
