import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("outbox", "0007_customers"),
    ]

    operations = [
        migrations.CreateModel(
            name="Tenant",
            fields=[
                ("name", models.CharField(max_length=255, primary_key=True, serialize=False)),
                ("counted_from", models.DateTimeField(default=django.utils.timezone.now)),
                ("actions", models.PositiveIntegerField(default=0)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Event",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("public_id", models.CharField(max_length=36, verbose_name="id")),
                ("tenant", models.CharField(max_length=255, verbose_name="tenant")),
                ("type", models.CharField(max_length=100, verbose_name="type")),
                ("key", models.CharField(max_length=255, verbose_name="key")),
                ("stream", models.CharField(blank=True, max_length=255, null=True, verbose_name="stream")),
                ("body", models.BinaryField(null=True, verbose_name="payload")),
                ("is_test", models.BooleanField(default=False, verbose_name="test")),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now, verbose_name="created")),
            ],
            options={
                "verbose_name": "event",
                "verbose_name_plural": "events",
                "default_permissions": ["view"],
                "indexes": [
                    models.Index(fields=["created_at", "id"], name="webhooks_event_created"),
                    models.Index(fields=["tenant", "created_at"], name="webhooks_event_tenant"),
                    models.Index(
                        condition=models.Q(("body__isnull", False)),
                        fields=["created_at"],
                        name="webhooks_event_untrimmed",
                    ),
                ],
                "constraints": [
                    models.UniqueConstraint(fields=("public_id",), name="webhooks_event_id"),
                    models.UniqueConstraint(fields=("key", "tenant"), name="webhooks_event_key"),
                ],
            },
        ),
        migrations.CreateModel(
            name="Endpoint",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("tenant", models.CharField(max_length=255, verbose_name="tenant")),
                ("description", models.CharField(blank=True, max_length=200, verbose_name="description")),
                ("events", models.JSONField(verbose_name="events")),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now, verbose_name="created")),
                ("judged_from", models.DateTimeField(default=django.utils.timezone.now)),
                ("failing_since", models.DateTimeField(null=True, verbose_name="failing since")),
                ("alarming_since", models.DateTimeField(null=True)),
                ("disabled_at", models.DateTimeField(null=True, verbose_name="disabled")),
                (
                    "disabled_reason",
                    models.CharField(
                        blank=True,
                        choices=[
                            ("gone", "It answered 410 Gone."),
                            ("failing", "No delivery succeeded for five days."),
                            ("paused", "It was paused for longer than events are kept."),
                        ],
                        max_length=16,
                        verbose_name="disabled because",
                    ),
                ),
                ("old_secrets_until", models.DateTimeField(null=True, verbose_name="old secrets sign until")),
                (
                    "remote",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="webhook_endpoint",
                        to="outbox.remote",
                        verbose_name="remote",
                    ),
                ),
            ],
            options={
                "verbose_name": "endpoint",
                "verbose_name_plural": "endpoints",
                "permissions": [
                    ("operate_endpoint", "Can pause, enable, test and recover endpoint"),
                    ("manage_endpoint", "Can delete endpoint, and open its tenant's portal"),
                ],
                "default_permissions": ["view"],
                "indexes": [
                    models.Index(fields=["tenant"], name="webhooks_endpoint_tenant"),
                    models.Index(
                        condition=models.Q(("failing_since__isnull", False)),
                        fields=["failing_since"],
                        name="webhooks_endpoint_failing",
                    ),
                    models.Index(
                        condition=models.Q(("alarming_since__isnull", False)),
                        fields=["alarming_since"],
                        name="webhooks_endpoint_alarming",
                    ),
                    models.Index(
                        condition=models.Q(("old_secrets_until__isnull", False)),
                        fields=["old_secrets_until"],
                        name="webhooks_endpoint_rotating",
                    ),
                ],
            },
        ),
    ]
