"""Fill in the new columns. This is a migration of its own, because PostgreSQL alters no table with pending triggers."""

from typing import Any

from django.db import migrations
from django.utils import timezone


def bind_accounts(apps: Any, schema_editor: Any) -> None:
    """Find each system account's remote through one of its transfers, because the remote may have been renamed."""
    accounts = apps.get_model("escrow", "Account").objects.using(schema_editor.connection.alias)
    for purpose, through in (("chips", "crossing"), ("orders", "order")):
        for account in accounts.filter(system=True, name__startswith=f"{purpose}:").order_by("-pk"):
            remotes = account.entries.order_by("-pk").values_list(f"transfer__{through}__remote", flat=True)
            remote_id = remotes.first()
            if remote_id and not accounts.filter(remote_id=remote_id, purpose=purpose).exists():
                accounts.filter(pk=account.pk).update(remote_id=remote_id, purpose=purpose)


def mark_crossings(apps: Any, schema_editor: Any) -> None:
    crossings = apps.get_model("escrow", "Crossing").objects.using(schema_editor.connection.alias)
    crossings.filter(state="approved").update(approved=True)
    # These were claimed on other terms and kept their old ones. Another claim brings them back to review with the new.
    changed = crossings.filter(state="review", repeats__gt=0)
    changed.update(state="offered", held_for="terms", due_at=timezone.now(), rest_until=None)
    crossings.filter(state="review").update(held_for="amount")
    crossings.filter(state="offered", due_at__isnull=False).update(queued=True)


class Migration(migrations.Migration):
    dependencies = [("escrow", "0002_review_and_queues")]

    operations = [
        migrations.RunPython(bind_accounts, migrations.RunPython.noop),
        migrations.RunPython(mark_crossings, migrations.RunPython.noop),
    ]
