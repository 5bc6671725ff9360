from typing import Any

from django.db import migrations, models


def end_backoffs(apps: Any, schema_editor: Any) -> None:
    """A document already has a copy of the time at which its envelopes' backoff ends."""
    envelopes = apps.get_model("outbox_documents", "Envelope").objects.using(schema_editor.connection.alias)
    envelopes.filter(line="timed").update(line="ready")


class Migration(migrations.Migration):
    dependencies = [
        ("outbox_documents", "0003_due_by_peer"),
    ]

    operations = [
        migrations.RunPython(end_backoffs, migrations.RunPython.noop),
        migrations.RemoveConstraint(
            model_name="envelope",
            name="outbox_envelope_owed",
        ),
        migrations.RemoveField(
            model_name="envelope",
            name="failures",
        ),
        migrations.AlterField(
            model_name="envelope",
            name="line",
            field=models.CharField(blank=True, choices=[("ready", "Ready"), ("awaiting", "Awaiting")], max_length=16),
        ),
        migrations.AddConstraint(
            model_name="envelope",
            constraint=models.CheckConstraint(
                condition=models.Q(
                    models.Q(
                        ("due_at__isnull", False),
                        ("direction", "out"),
                        ("line__in", ["ready", "awaiting"]),
                        ("state", "pending"),
                    ),
                    models.Q(
                        ("due_at__isnull", False),
                        ("answered_at__isnull", False),
                        ("direction", "in"),
                        ("line", "ready"),
                    ),
                    models.Q(("due_at__isnull", True), ("line", ""), models.Q(("state", "pending"), _negated=True)),
                    _connector="OR",
                ),
                name="outbox_envelope_owed",
            ),
        ),
    ]
