"""The application's process: callers who ask for work, the peer's endpoints, and two pages for the soak."""

import faulthandler
import logging
import random
import signal
import threading
import time
from pathlib import Path

import waitress
from django.conf import settings
from django.core.management import call_command
from django.core.wsgi import get_wsgi_application
from django.db import connection, transaction
from django.http import JsonResponse
from django.urls import include, path

from outbox.core import db
from tests.soak.project import journal
from tests.soak.project.watching import is_absence
from tests.soak.work import installed

ROLLED_BACK = 0.1
QUIET = Path("quiet")

# The callers who have not yet seen that they are to stop.
asking = set()


def main(*, migrate):
    faulthandler.register(signal.SIGUSR1)
    if migrate:
        call_command("migrate", verbosity=0)
        journal.create()
    # A process that follows a killed one must not ask for the same again.
    life = len(list(Path().glob("*.log")))
    for work in installed():
        for number in range(work.callers):
            asking.add(name := f"{work.name} {number}")
            rng = random.Random(f"{settings.SOAK['seed']} {settings.SOAK['node']} {life} {name}")
            threading.Thread(target=call, name=name, args=[work, name, rng], daemon=True).start()
    server = waitress.create_server(get_wsgi_application(), host="127.0.0.1", port=0, threads=8)
    Path("port").write_text(str(server.effective_port))
    server.run()


def call(work, name, rng):
    while True:
        time.sleep(rng.uniform(0, 2 * work.pace))
        try:
            if QUIET.exists():
                asking.discard(name)
            elif sum(rows.count() for rows in work.owed()) < work.backlog:
                ask(work, rng)
            work.between(rng, quiet=name not in asking)
        except Exception as error:
            if not (is_absence(error) or isinstance(error, work.excused)):
                logging.exception("The caller %s failed", name)
            db.reconnect()
        if connection.vendor == "postgresql":
            # As at the end of a request, it goes back to the pool.
            connection.close()


def ask(work, rng):
    with transaction.atomic():
        work.ask(rng)
        transaction.set_rollback(undone := rng.random() < ROLLED_BACK)
    if undone:
        journal.note(f"{work.name} undone")


@transaction.non_atomic_requests
def owed(request):
    rows = [f"the caller {name}" for name in list(asking)]
    for row in (row for work in installed() for found in work.owed() for row in found):
        facts = {name: str(getattr(row, name, "")) for name in ("state", "due_at", "attempts", "last_error")}
        rows.append(f"{row._meta.label} {row.pk} {facts}")
    return JsonResponse(rows, safe=False)


@transaction.non_atomic_requests
def records(request):
    return JsonResponse(
        {
            work.name: {
                "asked": journal.read(work.name),
                "stored": work.stored() | {"undone": len(journal.read(f"{work.name} undone"))},
            }
            for work in installed()
        }
    )


urlpatterns = [path("documents/", include("outbox.documents.urls")), path("owed", owed), path("records", records)]
urlpatterns += [path("outbox/", include("outbox.urls"))]
