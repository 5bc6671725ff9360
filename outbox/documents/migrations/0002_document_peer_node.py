from typing import Any

from django.db import migrations, models


def copy_names(apps: Any, schema_editor: Any) -> None:
    """Until now, a peer's node name was always its remote's name."""
    names = apps.get_model("outbox", "Remote").objects.filter(pk=models.OuterRef("peer")).values("name")
    documents = apps.get_model("outbox_documents", "Document").objects.using(schema_editor.connection.alias)
    documents.update(peer_node=models.Subquery(names))


class Migration(migrations.Migration):
    dependencies = [("outbox_documents", "0001_initial")]

    operations = [
        migrations.AddField(
            model_name="document",
            name="peer_node",
            field=models.CharField(default="", editable=False, max_length=64, verbose_name="the peer's name"),
            preserve_default=False,
        ),
        migrations.AddIndex(
            model_name="document",
            index=models.Index(fields=["peer", "peer_node"], name="outbox_document_peer_node"),
        ),
        migrations.RunPython(copy_names, migrations.RunPython.noop),
    ]
