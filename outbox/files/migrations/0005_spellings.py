import hashlib
from typing import Any
from unicodedata import normalize

from django.db import migrations, models
from django.utils import timezone


def _key(name: str) -> str:
    """The same as `outbox.files.names.key`."""
    folded = normalize("NFKD", normalize("NFKD", name).upper().casefold())
    return hashlib.sha256(folded.encode()).hexdigest()[:16]


def fill_keys(apps: Any, schema_editor: Any) -> None:
    nodes = apps.get_model("outbox_files", "Node").objects.using(schema_editor.connection.alias)
    last = 0
    while batch := list(nodes.filter(pk__gt=last).order_by("pk").only("remote_name")[:500]):
        for node in batch:
            node.remote_key = _key(node.remote_name)
        nodes.bulk_update(batch, ["remote_key"])
        last = batch[-1].pk


class Migration(migrations.Migration):
    dependencies = [("outbox_files", "0004_record_conflict_sides")]

    operations = [
        migrations.AddField("node", "alias", models.CharField(max_length=255, blank=True)),
        migrations.AddField("node", "created_at", models.DateTimeField(default=timezone.now)),
        migrations.AddField("node", "remote_key", models.CharField(max_length=16, blank=True)),
        migrations.AddIndex(
            "node", models.Index(name="outbox_node_alias", fields=["parent", "alias"], condition=models.Q(alias__gt=""))
        ),
        migrations.AddIndex(
            "node", models.Index(name="outbox_node_remote_key", fields=["remote_parent", "remote_key"])
        ),
        migrations.RunPython(fill_keys, migrations.RunPython.noop),
    ]
