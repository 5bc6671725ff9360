from typing import Any
from urllib.parse import urlsplit

from django.db import migrations, models


def fill(apps: Any, schema_editor: Any) -> None:
    """The best that is known of an earlier decision is where its remote is now."""
    alias = schema_editor.connection.alias
    for remote in apps.get_model("outbox", "Remote").objects.using(alias):
        url = urlsplit(remote.url)
        origin = f"{url.scheme}://{url.hostname}:{url.port or (443 if url.scheme == 'https' else 80)}"
        for model in ("Crossing", "Order"):
            rows = apps.get_model("escrow", model).objects.using(alias)
            rows.filter(remote_id=remote.pk, decided_at__isnull=False).update(decided_origin=origin)


class Migration(migrations.Migration):
    dependencies = [("escrow", "0003_fill_review_and_queues")]

    operations = [
        *(
            migrations.AddField(model, "decided_origin", models.TextField(blank=True, db_default="", default=""))
            for model in ("crossing", "order")
        ),
        migrations.RunPython(fill, migrations.RunPython.noop),
    ]
