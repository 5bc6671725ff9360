"""Builds a long history by copying the sample rows, and lists the URLs that must not slow down with it."""

from datetime import timedelta

from django.db import connection
from django.utils import timezone

from escrow.models import Crossing, Entry, Order, Transfer
from outbox.models import Attempt, AuditEntry, Message, Remote

_TEXT = "'old ' || n"


def _copy(row, start, end, **columns):
    names = [field.column for field in row._meta.concrete_fields if not field.primary_key]
    values = ", ".join(columns.get(name, f'"{name}"') for name in names)
    table = row._meta.db_table
    with connection.cursor() as cursor:
        cursor.execute(
            f"""WITH RECURSIVE numbers(n) AS (SELECT {start} UNION ALL SELECT n + 1 FROM numbers WHERE n + 1 < {end})
            INSERT INTO {table} (id, {", ".join(f'"{name}"' for name in names)})
            SELECT 1000000 + n, {values} FROM numbers, {table} WHERE id = {row.pk}"""
        )


def add(start, end):
    """Finished rows, numbered from `start` and each a second older than the last."""
    sqlite, day = connection.vendor == "sqlite", f"'{timezone.now() - timedelta(days=2):%Y-%m-%d %H:%M:%S}'"
    old = f"datetime({day}, -n || ' seconds')" if sqlite else f"{day}::timestamptz - n * interval '1 second'"
    uid, same = "hex(randomblob(16))" if sqlite else "gen_random_uuid()", "1000000 + n"

    def first(model, **lookup):
        return model.objects.filter(**lookup).earliest("pk")

    _copy(first(Message, state="delivered"), start, end, key=_TEXT, uid=uid, stream=_TEXT, created_at=old)
    _copy(first(Attempt, outcome="done"), start, end, at=old, subject_id=same, correlation_id=_TEXT)
    _copy(first(AuditEntry), start, end, at=old, subject_id=same, subject_label=_TEXT)
    _copy(first(Transfer, order=None), start, end, external_id=_TEXT, created_at=old)
    _copy(first(Entry), start, end, transfer_id=same)
    _copy(first(Order, state="answered"), start, end, guid=_TEXT, offered_at=old)
    links = {"transfer_id": same, "message_id": same, "account_name": _TEXT}
    _copy(first(Crossing, guid="unheard"), start, end, guid=_TEXT, offered_at=old, **links)


def addresses(client):
    """Each list with each of its filters, alone and beside a remote, and its search."""
    urls = ["/office/outbox/remote/", "/office/escrow/account/"]
    urls.append(f"/office/escrow/account/{Entry.objects.earliest('pk').account_id}/change/")
    for model, busiest in (
        (Message, "crm"),
        (Attempt, "crm"),
        (Crossing, "casino"),
        (Order, "casino"),
        (AuditEntry, ""),
        (Transfer, ""),
    ):
        url = f"/office/{model._meta.app_label}/{model._meta.model_name}/"
        listed = client.get(url).context["cl"]
        links = {choice["query_string"] for spec in listed.filter_specs for choice in spec.choices(listed)}
        links = {link for link in links if not link.endswith(("=day", "=month"))} | {"?q=old+7"}
        urls += [url + link for link in sorted(links)]
        for remote in Remote.objects.filter(name=busiest):
            urls += [
                f"{url}{link}&remote__id__exact={remote.pk}" for link in sorted(links - {"?"}) if "remote" not in link
            ]
    return urls
