from typing import Any

from django.db import migrations, models
from django.utils import timezone


def doubt_started_operations(apps: Any, schema_editor: Any) -> None:
    """Nothing says whether their last request was answered, so assume that it was not."""
    operations = apps.get_model("outbox_files", "PendingOp").objects.using(schema_editor.connection.alias)
    operations.filter(started_at__isnull=False).update(unanswered_at=timezone.now())


class Migration(migrations.Migration):
    dependencies = [("outbox_files", "0001_initial")]

    operations = [
        migrations.AddField("pendingop", "unanswered_at", models.DateTimeField(null=True)),
        migrations.RunPython(doubt_started_operations, migrations.RunPython.noop),
    ]
