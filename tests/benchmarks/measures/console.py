"""The console's pages and the metrics, with few finished rows and with many.

Each size is the number of finished rows in every table of seeds/finished.py, all from the last hour.
"""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor

import django
import environ

from tests.benchmarks.report import Goal

PACKAGES = {"outbox", "escrow", "capabilities"}
TOKEN = "for-the-benchmark"


def addresses(searches):
    from django.contrib import admin
    from django.urls import reverse

    from outbox.monitoring import panels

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
    """The milliseconds that a page takes in each run after a first, and its number of queries."""
    from django.db import connection
    from django.test.utils import CaptureQueriesContext

    times = []
    for _ in range(runs + 1):
        with CaptureQueriesContext(connection) as queries:
            started = time.perf_counter()
            response = client.get(url)
            times.append(1000 * (time.perf_counter() - started))
        assert response.status_code == 200, (url, response.status_code)
    return times[1:], len(queries)


def _time_pages(database_url, folder, sizes, runs):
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

    from tests.benchmarks.seeds import finished
    from tests.host.models import Member

    call_command("migrate", verbosity=0)
    client = Client(headers={"Authorization": f"Bearer {TOKEN}"})
    client.force_login(Member.objects.create(email="ada@example.com", is_superuser=True))
    history, results = finished.History(), []
    for size in sizes:
        history.grow_to(size)
        results.append({url: timed(client, url, runs) for url in addresses(history.searches)})
    return results


def measure(rig):
    """Each address of the console with 1,000,000 finished rows, against 10,000"""
    sizes = rig.scaled(10_000), rig.scaled(1_000_000, least=40)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        small, large = process.submit(_time_pages, rig.new_database(), rig.folder(), sizes, rig.options.runs).result()
    for url, (times, _) in large.items():
        measure = f"`{url.removeprefix('/admin')}` with {sizes[1]:,} rows"
        rig.row(measure, times, " ms", against=f"{sizes[0]:,} rows", theirs=small[url][0], goal=Goal("≤", 3))
    changed = [url for url in large if large[url][1] != small[url][1]]
    rig.row(" ".join(["Addresses whose number of queries changed", *changed]), [len(changed)], "", goal=Goal("≤", 0))
