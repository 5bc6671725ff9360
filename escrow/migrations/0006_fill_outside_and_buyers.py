"""This is a migration of its own, because PostgreSQL alters no table with pending triggers."""

import json
from typing import Any

from django.db import migrations


def open_outside(apps: Any, schema_editor: Any) -> None:
    """Otherwise the first transfer would open it, and all others would wait for that transaction."""
    accounts = apps.get_model("escrow", "Account").objects.using(schema_editor.connection.alias)
    accounts.get_or_create(name="outside", system=True)


def join_parts(apps: Any, schema_editor: Any) -> None:
    """Going back, a system account is one row again, and each of its entries has the balance after it."""
    alias = schema_editor.connection.alias
    accounts, entries = (apps.get_model("escrow", name).objects.using(alias) for name in ("Account", "Entry"))
    accounts.filter(part_of__isnull=False).delete()
    for account in accounts.filter(system=True):
        rows, account.cents = list(entries.filter(account=account).order_by("pk")), 0
        for entry in rows:
            entry.cents_after = account.cents = account.cents + entry.cents
        entries.bulk_update(rows, ["cents_after"], batch_size=500)
        account.save()


def name_buyers(apps: Any, schema_editor: Any) -> None:
    orders = apps.get_model("escrow", "Order").objects.using(schema_editor.connection.alias)
    last = 0
    while batch := list(orders.filter(pk__gt=last).order_by("pk").only("offer")[:500]):
        for order in batch:
            members = json.loads(order.offer or "{}", parse_int=float)
            names = (members.get(member) for member in ("buyer_username", "buyer", "matrix_user"))
            usable = (name for name in names if isinstance(name, str) and 0 < len(name) < 256 and name.isprintable())
            order.buyer = next(usable, "")
        orders.bulk_update([order for order in batch if order.buyer], ["buyer"])
        last = batch[-1].pk


class Migration(migrations.Migration):
    dependencies = [("escrow", "0005_wallets_and_holds")]

    operations = [
        migrations.RunPython(open_outside, join_parts),
        migrations.RunPython(name_buyers, migrations.RunPython.noop),
    ]
