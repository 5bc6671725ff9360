from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="DriftCheck",
            fields=[
                ("due_at", models.DateTimeField(editable=False, null=True, verbose_name="due")),
                ("lease", models.CharField(editable=False, max_length=16, null=True)),
                ("attempts", models.PositiveIntegerField(default=0, editable=False, verbose_name="attempts")),
                ("tried_at", models.DateTimeField(editable=False, null=True, verbose_name="last tried")),
                ("last_error", models.TextField(blank=True, editable=False, verbose_name="last error")),
                ("id", models.PositiveSmallIntegerField(default=1, primary_key=True, serialize=False)),
                ("checked_at", models.DateTimeField(null=True, verbose_name="last compared")),
            ],
            options={
                "verbose_name": "drift check",
                "verbose_name_plural": "drift checks",
                "default_permissions": ["view"],
                "constraints": [
                    models.CheckConstraint(condition=models.Q(("id", 1)), name="capabilities_driftcheck_one")
                ],
            },
        ),
        migrations.CreateModel(
            name="ModuleDecision",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("due_at", models.DateTimeField(editable=False, null=True, verbose_name="due")),
                ("lease", models.CharField(editable=False, max_length=16, null=True)),
                ("attempts", models.PositiveIntegerField(default=0, editable=False, verbose_name="attempts")),
                ("tried_at", models.DateTimeField(editable=False, null=True, verbose_name="last tried")),
                ("last_error", models.TextField(blank=True, editable=False, verbose_name="last error")),
                ("slug", models.CharField(max_length=64, unique=True, verbose_name="module")),
                ("version", models.CharField(max_length=16, verbose_name="version")),
                ("enabled", models.BooleanField(verbose_name="enabled")),
                ("config", models.JSONField(default=dict, verbose_name="config")),
                ("generation", models.PositiveIntegerField(default=1, verbose_name="generation")),
                ("enabled_at", models.DateTimeField(verbose_name="last enabled")),
                ("enabled_by", models.CharField(max_length=255, verbose_name="last enabled by")),
                ("disabled_at", models.DateTimeField(null=True, verbose_name="last disabled")),
                ("disabled_by", models.CharField(blank=True, max_length=255, verbose_name="last disabled by")),
                ("reason", models.TextField(blank=True, verbose_name="why it was last disabled")),
                (
                    "state",
                    models.CharField(
                        choices=[("pending", "Pending"), ("applied", "Applied"), ("failed", "Failed")],
                        default="pending",
                        max_length=16,
                        verbose_name="projection",
                    ),
                ),
                ("owed_from", models.DateTimeField(null=True, verbose_name="owed since")),
                ("applied_at", models.DateTimeField(null=True, verbose_name="applied")),
                ("held_terms", models.CharField(blank=True, editable=False, max_length=64)),
                ("stray_terms", models.CharField(blank=True, editable=False, max_length=64)),
                ("unanswered_at", models.DateTimeField(editable=False, null=True)),
            ],
            options={
                "verbose_name": "module",
                "verbose_name_plural": "modules",
                "permissions": [
                    ("enable_module", "Can enable module"),
                    ("disable_module", "Can disable module"),
                    ("retry_module", "Can retry a projection and check for drift"),
                ],
                "default_permissions": ["view"],
                "indexes": [
                    models.Index(
                        condition=models.Q(("due_at__isnull", False)),
                        fields=["due_at"],
                        name="capabilities_decision_due",
                    )
                ],
                "constraints": [
                    models.CheckConstraint(
                        condition=models.Q(("generation__gte", 1)), name="capabilities_decision_generation"
                    ),
                    models.CheckConstraint(
                        condition=models.Q(
                            models.Q(
                                ("applied_at__isnull", False),
                                ("due_at__isnull", True),
                                ("lease__isnull", True),
                                ("state", "applied"),
                            ),
                            models.Q(
                                ("applied_at__isnull", True),
                                ("due_at__isnull", False),
                                ("state__in", ["pending", "failed"]),
                            ),
                            _connector="OR",
                        ),
                        name="capabilities_decision_owed_until_applied",
                    ),
                ],
            },
        ),
    ]
