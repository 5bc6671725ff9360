"""The console's pages and the metrics, with few finished rows and with many. Exits 1 if one has slowed too much.

    python -m tests.benchmarks.console [--small 10000] [--large 1000000] [--database sqlite|postgres]

Each size is the number of finished rows in every table of tests/benchmarks/finished.py, all from the last hour.
"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import django
import environ

from tests.support import postgres

LIMIT = 3.0
PACKAGES = {"outbox", "escrow", "capabilities"}
TOKEN = "for-the-benchmark"


def addresses(searches):
    from django.contrib import admin
    from django.urls import reverse

    from outbox.console import panels

    def list_of(model):
        return reverse(f"admin:{model._meta.app_label}_{model._meta.model_name}_changelist")

    ours = [model for model, page in admin.site._registry.items() if type(page).__module__.split(".")[0] in PACKAGES]
    yield from sorted(map(list_of, ours))
    yield "/admin/outbox/overview/?remote=crm"
    yield "/admin/outbox/attention/?remote=crm"
    for panel in panels.registry.values():
        figures = {each.name: each.rows().model for each in (*panel.troubles, *panel.figures)}
        figures |= {"waiting": panel.model, "owed.crm": panel.model} if panel.owed else {}
        yield from (f"{list_of(model)}?figure={panel.name}.{name}" for name, model in figures.items())
    yield from (f"{list_of(model)}?q={term}" for model, term in searches)
    yield "/outbox/metrics"


def timed(client, url, runs):
    """The median of the milliseconds that a page takes, and its number of queries."""
    from django.db import connection
    from django.test.utils import CaptureQueriesContext

    times = []
    for _ in range(runs + 1):
        with CaptureQueriesContext(connection) as queries:
            started = time.perf_counter()
            response = client.get(url)
            times.append(1000 * (time.perf_counter() - started))
        assert response.status_code == 200, (url, response.status_code)
    return statistics.median(times[1:]), len(queries)


def measure(database_url, folder, sizes, runs):
    """For each size, the timings by address. It sets Django up, so it needs a process of its own."""
    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
    from tests import settings

    database = environ.Env.db_url_config(database_url)
    settings.DATABASES = {
        "default": database | ({"OPTIONS": settings.SQLITE_OPTIONS} if "sqlite" in database["ENGINE"] else {})
    }
    settings.ALLOWED_HOSTS = ["testserver"]
    settings.OUTBOX = {"METRICS_TOKEN": TOKEN, "STAGING_DIR": f"{folder}/staging", "NODE": "berlin"}
    settings.LOGGING = {"version": 1, "loggers": {"waybill": {"level": "CRITICAL"}}}
    django.setup()

    from django.core.management import call_command
    from django.test import Client

    from tests.benchmarks import finished
    from tests.host.models import Member

    call_command("migrate", verbosity=0)
    client = Client(headers={"Authorization": f"Bearer {TOKEN}"})
    client.force_login(Member.objects.create(email="ada@example.com", is_superuser=True))
    history, results = finished.History(), []
    for size in sizes:
        history.grow_to(size)
        results.append({url: timed(client, url, runs) for url in addresses(history.searches)})
    return results


def report(name, sizes, small, large):
    print(f"\n{name:<66}{sizes[0]:>11,}{sizes[1]:>11,}  ratio  queries")
    missed = 0
    for url, (before, asked) in small.items():
        after, asked_after = large[url]
        miss = after > LIMIT * before or asked != asked_after
        missed += miss
        times = f"{before:>8.1f} ms{after:>8.1f} ms{after / before:>6.1f}x"
        print(f"{url.removeprefix('/admin'):<66}{times}  {asked} {asked_after}{'  MISSED' * miss}", flush=True)
    return missed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", type=int, default=10_000)
    parser.add_argument("--large", type=int, default=1_000_000)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--database", choices=["sqlite", "postgres"], help="only this one")
    arguments = parser.parse_args()
    sizes, missed = (arguments.small, arguments.large), 0
    for name in [arguments.database] if arguments.database else ["sqlite", "postgres"]:
        if name == "postgres" and not postgres.find_programs():
            print(postgres.MISSING)
            continue
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
            url = f"sqlite:///{folder}/db.sqlite3"
            if name == "postgres":
                url = running.enter_context(postgres.Postgres()).new_database()
            process = running.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            missed += report(name, sizes, *process.submit(measure, url, folder, sizes, arguments.runs).result())
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
