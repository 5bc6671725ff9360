from typing import Any

import django.db.models.deletion
from django.db import migrations, models
from django.db.models.functions import Substr


def number_envelopes(apps: Any, schema_editor: Any) -> None:
    """The ids come from the hashes, so they are the same if an older backup is restored and migrated again."""
    envelopes = apps.get_model("outbox_documents", "Envelope").objects.using(schema_editor.connection.alias)
    envelopes.filter(direction="out").update(sequence=models.F("id"), uid=Substr("hash", 1, 32))
    envelopes.filter(direction="in").update(sequence=models.F("id"))


class Migration(migrations.Migration):
    dependencies = [
        ("outbox", "0004_breakers"),
        ("outbox_documents", "0004_backoff_by_document"),
    ]

    operations = [
        migrations.CreateModel(
            name="Repair",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("due_at", models.DateTimeField(editable=False, null=True, verbose_name="due")),
                ("lease", models.CharField(editable=False, max_length=16, null=True)),
                ("attempts", models.PositiveIntegerField(default=0, editable=False, verbose_name="attempts")),
                ("tried_at", models.DateTimeField(editable=False, null=True, verbose_name="last tried")),
                ("last_error", models.TextField(blank=True, editable=False, verbose_name="last error")),
                (
                    "direction",
                    models.CharField(choices=[("out", "Ours"), ("in", "The peer's")], default="out", max_length=16),
                ),
                ("requested_at", models.DateTimeField()),
                ("after", models.PositiveBigIntegerField(null=True)),
            ],
            options={
                "verbose_name": "repair",
                "verbose_name_plural": "repairs",
                "default_permissions": (),
            },
        ),
        migrations.AlterModelOptions(
            name="envelope",
            options={
                "default_permissions": ["view"],
                "permissions": [("decide_envelope", "Can admit or reject envelope")],
                "verbose_name": "envelope",
                "verbose_name_plural": "envelopes",
            },
        ),
        migrations.AddField(
            model_name="document",
            name="proof",
            field=models.TextField(blank=True, editable=False),
        ),
        migrations.AddField(
            model_name="envelope",
            name="proof",
            field=models.TextField(blank=True),
        ),
        migrations.AddField(
            model_name="envelope",
            name="sequence",
            field=models.PositiveBigIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="envelope",
            name="uid",
            field=models.CharField(blank=True, max_length=32),
        ),
        migrations.AddIndex(
            model_name="envelope",
            index=models.Index(fields=["document", "sequence"], name="outbox_envelope_sequence"),
        ),
        migrations.AddField(
            model_name="repair",
            name="document",
            field=models.OneToOneField(
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="repair",
                to="outbox_documents.document",
            ),
        ),
        migrations.AddField(
            model_name="repair",
            name="remote",
            field=models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, related_name="+", to="outbox.remote"),
        ),
        migrations.AddIndex(
            model_name="repair",
            index=models.Index(
                condition=models.Q(("due_at__isnull", False)), fields=["remote", "due_at"], name="outbox_repair_due"
            ),
        ),
        migrations.AddConstraint(
            model_name="repair",
            constraint=models.UniqueConstraint(
                condition=models.Q(("document", None)), fields=("remote",), name="outbox_repair_comparison"
            ),
        ),
        migrations.RunPython(number_envelopes, migrations.RunPython.noop),
    ]
