"""The old installation, migrated once into a database of its own. Each test starts from the moment after that."""

import copy
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import datetime, timedelta
from types import SimpleNamespace

import pytest
import requests
import time_machine
from django.contrib.contenttypes.models import ContentType
from django.core.management import call_command
from django.db import connection
from django.test import override_settings

from capabilities.testing import Registry
from escrow.testing import Casino
from outbox.documents.testing import Peer
from outbox.testing import Receiver, Request
from tests.files.servers import PASSWORD, USERNAME, WsgiDAV
from tests.support.resetting import Snapshot
from tests.upgrade import loading

DOWNTIME = timedelta(hours=2)


@contextmanager
def running(facts, database, staging, blocker):
    """Take on the installation's settings, database and time."""
    settings = facts["settings"] | {"OUTBOX": facts["settings"]["OUTBOX"] | {"STAGING_DIR": staging}}
    usual = connection.settings_dict["NAME"]

    def switch_to(name):
        # The connections of other threads are made from this same dict.
        connection.settings_dict["NAME"] = name
        connection.close()
        ContentType.objects.clear_cache()

    now = datetime.fromisoformat(facts["stopped_at"]) + DOWNTIME
    with blocker.unblock(), override_settings(**settings), time_machine.travel(now) as clock:
        switch_to(database)
        try:
            yield clock
        finally:
            switch_to(usual)


def fill(store, files):
    """Put the files on the drive, and return the placeholder of each with the version that it now has."""
    store.clear()
    for path, content in files.items():
        store.write(path, content)
    replies = {path: requests.head(store.url + path, auth=(USERNAME, PASSWORD), timeout=60) for path in files}
    return {f"version of {path}": reply.headers["ETag"].strip('"') for path, reply in replies.items()}


@pytest.fixture(scope="module")
def migrated(django_db_setup, django_db_blocker, server, tmp_path_factory):
    folder, facts = tmp_path_factory.mktemp("upgrade"), loading.read()
    database = server.new_database().rpartition("/")[2] if server else str(folder / "db.sqlite3")
    with ExitStack() as stack:
        store = stack.enter_context(WsgiDAV())
        servers = {name: stack.enter_context(Receiver(keep=0)) for name in facts["paths"]}
        # The old commit stored a URL in the clear, so nothing that is encrypted has to change.
        places = {name: each.url.split("/")[2] for name, each in (servers | {"cloud": store}).items()}
        facts = loading.read(places | fill(store, facts["drive"]))
        (staging := folder / "staging").mkdir()
        for name, content in facts["staging"].items():
            (staging / name).write_bytes(content)
        with running(facts, database, staging, django_db_blocker):
            loading.load(facts)
            call_command("migrate", verbosity=0, skip_checks=False)
            snapshot = Snapshot()
        yield SimpleNamespace(
            facts=facts, database=database, staging=staging, snapshot=snapshot, servers=servers, store=store
        )


@pytest.fixture
def upgraded(migrated, django_db_blocker):
    """Its remotes hold what they held at the stop. `heard` has the requests that each has had since."""
    facts = copy.deepcopy(migrated.facts)
    casino, registry, paris = Casino(), Registry(token="registry-token"), Peer("paris", "berlin")
    vars(casino).update(facts["casino"])
    registry.enabled = facts["registry"]
    (paris.secret,) = facts["signing_secrets"]["paris"]
    for request in facts["paris"]:
        paris(Request(method="POST", arrived_at=0, **request))
    answers, heard = {"casino": casino, "registry": registry, "paris": paris}, {name: [] for name in facts["paths"]}

    def answer_beneath_its_path(name):
        def answer(request):
            heard[name].append(request)
            base = facts["paths"][name].rstrip("/")
            if not request.path.startswith(base):
                return 404
            return answers[name](replace(request, path=request.path.removeprefix(base))) if name in answers else 200

        return answer

    for name, receiver in migrated.servers.items():
        receiver.default = answer_beneath_its_path(name)
    with running(facts, migrated.database, migrated.staging, django_db_blocker) as clock:
        migrated.snapshot.restore()
        yield SimpleNamespace(**vars(migrated), **answers, heard=heard, clock=clock)
