import uuid

import django.core.serializers.json
import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Heartbeat",
            fields=[
                ("due_at", models.DateTimeField(editable=False, null=True, verbose_name="due")),
                ("lease", models.CharField(editable=False, max_length=16, null=True)),
                ("job", models.CharField(max_length=100, primary_key=True, serialize=False, verbose_name="job")),
                ("requested", models.BooleanField(default=False)),
                ("started_at", models.DateTimeField(null=True, verbose_name="last started")),
                ("beat_at", models.DateTimeField(null=True, verbose_name="last heartbeat")),
                ("closing_until", models.DateTimeField(null=True)),
                ("counts", models.JSONField(default=dict, verbose_name="last counts")),
                ("last_error", models.TextField(blank=True, verbose_name="last error")),
            ],
            options={
                "verbose_name": "job",
                "verbose_name_plural": "jobs",
                "default_permissions": ["view"],
            },
        ),
        migrations.CreateModel(
            name="ReadyGroup",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("role", models.CharField(max_length=16, unique=True)),
                ("group_id", models.BigIntegerField()),
                ("group_name", models.CharField(max_length=150)),
                ("granted", models.JSONField(default=list)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Alert",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("due_at", models.DateTimeField(editable=False, null=True, verbose_name="due")),
                ("lease", models.CharField(editable=False, max_length=16, null=True)),
                ("uid", models.UUIDField(default=uuid.uuid4, editable=False)),
                ("key", models.CharField(max_length=255, verbose_name="key")),
                ("title", models.CharField(max_length=255, verbose_name="alert")),
                ("detail", models.TextField(blank=True, verbose_name="detail")),
                ("path", models.TextField(blank=True)),
                ("witness", models.CharField(blank=True, max_length=255)),
                ("seen_at", models.DateTimeField(verbose_name="first seen")),
                ("started_at", models.DateTimeField(null=True, verbose_name="started")),
                ("quiet_since", models.DateTimeField(null=True)),
                ("cleared_at", models.DateTimeField(null=True, verbose_name="cleared")),
                ("mail_owed", models.BooleanField(default=False)),
                ("mail_error", models.TextField(blank=True, verbose_name="mail error")),
            ],
            options={
                "verbose_name": "alert",
                "verbose_name_plural": "alerts",
                "default_permissions": ["view"],
                "constraints": [
                    models.UniqueConstraint(
                        condition=models.Q(("cleared_at__isnull", True)), fields=("key",), name="outbox_alert_one"
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="Attention",
            fields=[],
            options={
                "verbose_name": "needs attention",
                "verbose_name_plural": "needs attention",
                "proxy": True,
                "default_permissions": (),
                "indexes": [],
                "constraints": [],
            },
            bases=("outbox.alert",),
        ),
        migrations.CreateModel(
            name="Overview",
            fields=[],
            options={
                "verbose_name": "overview",
                "verbose_name_plural": "overview",
                "proxy": True,
                "default_permissions": (),
                "indexes": [],
                "constraints": [],
            },
            bases=("outbox.alert",),
        ),
        migrations.CreateModel(
            name="AuditEntry",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("at", models.DateTimeField(db_index=True, default=django.utils.timezone.now, verbose_name="time")),
                ("subject_type", models.CharField(max_length=100, verbose_name="kind")),
                ("subject_id", models.BigIntegerField(db_index=True)),
                ("actor", models.CharField(max_length=255, verbose_name="who")),
                ("actor_id", models.CharField(blank=True, max_length=255)),
                ("action", models.CharField(max_length=64, verbose_name="what")),
                ("subject_label", models.CharField(max_length=255, verbose_name="subject")),
                ("reason", models.TextField(blank=True, verbose_name="why")),
                (
                    "detail",
                    models.JSONField(
                        default=dict, encoder=django.core.serializers.json.DjangoJSONEncoder, verbose_name="detail"
                    ),
                ),
            ],
            options={
                "verbose_name": "audit entry",
                "verbose_name_plural": "audit log",
                "default_permissions": ["view"],
                "indexes": [
                    models.Index(fields=["actor"], name="outbox_audit_actor"),
                    models.Index(fields=["subject_label"], name="outbox_audit_subject"),
                ],
            },
        ),
        migrations.CreateModel(
            name="Remote",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.CharField(max_length=64, unique=True, verbose_name="name")),
                (
                    "mode",
                    models.CharField(
                        choices=[("active", "Active"), ("paused", "Paused"), ("off", "Off")],
                        default="active",
                        editable=False,
                        max_length=16,
                        verbose_name="mode",
                    ),
                ),
                (
                    "source",
                    models.CharField(
                        choices=[("settings", "Settings"), ("api", "Command or code"), ("admin", "Admin")],
                        default="api",
                        editable=False,
                        max_length=16,
                        verbose_name="set in",
                    ),
                ),
                (
                    "created_at",
                    models.DateTimeField(default=django.utils.timezone.now, editable=False, verbose_name="created"),
                ),
                ("url", models.CharField(max_length=2000, verbose_name="URL")),
                ("username", models.CharField(blank=True, max_length=255, verbose_name="username")),
                ("sealed_secrets", models.TextField(blank=True, editable=False)),
                (
                    "timeout",
                    models.FloatField(default=15.0, help_text="Seconds for a whole request.", verbose_name="timeout"),
                ),
                (
                    "concurrency",
                    models.PositiveSmallIntegerField(
                        default=16, help_text="Messages in flight at once.", verbose_name="concurrency"
                    ),
                ),
                (
                    "rate_limit",
                    models.FloatField(
                        blank=True,
                        help_text="Messages a second. Empty for no limit.",
                        null=True,
                        verbose_name="rate limit",
                    ),
                ),
                (
                    "retry_base",
                    models.FloatField(
                        default=30.0, help_text="Seconds. It doubles with each failure.", verbose_name="first wait"
                    ),
                ),
                ("retry_cap", models.FloatField(default=3600.0, help_text="Seconds.", verbose_name="longest wait")),
                (
                    "retry_attempts",
                    models.PositiveIntegerField(
                        default=8, help_text="After this many, a message is parked.", verbose_name="attempts"
                    ),
                ),
                ("last_success_at", models.DateTimeField(editable=False, null=True, verbose_name="last success")),
                ("last_error", models.TextField(blank=True, editable=False, verbose_name="last error")),
                ("outage_failures", models.PositiveIntegerField(default=0, editable=False)),
                ("down_since", models.DateTimeField(editable=False, null=True, verbose_name="down since")),
                ("probe_at", models.DateTimeField(editable=False, null=True, verbose_name="next probe")),
                ("held_until", models.DateTimeField(editable=False, null=True, verbose_name="held until")),
                ("paced_until", models.DateTimeField(editable=False, null=True)),
            ],
            options={
                "verbose_name": "remote",
                "verbose_name_plural": "remotes",
                "permissions": [
                    ("pause_remote", "Can pause and resume remote"),
                    ("test_remote", "Can test remote, and send it a test message"),
                    ("rotate_remote", "Can rotate the signing secret of remote"),
                ],
                "default_permissions": ["add", "change", "view"],
                "constraints": [
                    models.CheckConstraint(
                        condition=models.Q(("mode__in", ["active", "paused", "off"])), name="outbox_remote_mode"
                    ),
                    models.CheckConstraint(
                        condition=models.Q(
                            models.Q(("source", "settings"), _negated=True), ("sealed_secrets", ""), _connector="OR"
                        ),
                        name="outbox_remote_declared_no_secrets",
                    ),
                    models.CheckConstraint(
                        condition=models.Q(
                            models.Q(("down_since__isnull", True), ("probe_at__isnull", True)),
                            models.Q(("down_since__isnull", False), ("probe_at__isnull", False)),
                            _connector="OR",
                        ),
                        name="outbox_remote_open_breaker_probes",
                    ),
                ],
            },
        ),
        migrations.CreateModel(
            name="Message",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("due_at", models.DateTimeField(editable=False, null=True, verbose_name="due")),
                ("lease", models.CharField(editable=False, max_length=16, null=True)),
                ("attempts", models.PositiveIntegerField(default=0, editable=False, verbose_name="attempts")),
                ("tried_at", models.DateTimeField(editable=False, null=True, verbose_name="last tried")),
                ("last_error", models.TextField(blank=True, editable=False, verbose_name="last error")),
                ("path", models.CharField(blank=True, max_length=2000, verbose_name="path")),
                ("body", models.BinaryField(null=True, verbose_name="payload")),
                ("uid", models.UUIDField(default=uuid.uuid4, editable=False, unique=True)),
                ("key", models.CharField(max_length=255, verbose_name="key")),
                ("namespace", models.CharField(blank=True, max_length=32, verbose_name="namespace")),
                ("stream", models.CharField(blank=True, max_length=255, null=True, verbose_name="stream")),
                ("priority", models.IntegerField(default=0, verbose_name="priority")),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("pending", "Pending"),
                            ("delivered", "Delivered"),
                            ("parked", "Parked"),
                            ("discarded", "Discarded"),
                        ],
                        default="pending",
                        editable=False,
                        max_length=16,
                        verbose_name="state",
                    ),
                ),
                (
                    "line",
                    models.CharField(
                        blank=True,
                        choices=[("timed", "Timed"), ("behind", "Behind"), ("ready", "Ready")],
                        default="timed",
                        editable=False,
                        max_length=16,
                    ),
                ),
                (
                    "created_at",
                    models.DateTimeField(default=django.utils.timezone.now, editable=False, verbose_name="created"),
                ),
                ("owed_from", models.DateTimeField(editable=False, null=True)),
                ("finished_at", models.DateTimeField(editable=False, null=True, verbose_name="finished")),
                (
                    "remote",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="messages",
                        to="outbox.remote",
                        verbose_name="remote",
                    ),
                ),
            ],
            options={
                "verbose_name": "message",
                "verbose_name_plural": "messages",
                "permissions": [
                    ("view_payload", "Can view payloads and replies"),
                    ("retry_message", "Can retry message"),
                    ("discard_message", "Can discard message"),
                    ("replay_message", "Can replay message"),
                ],
                "default_permissions": ["view"],
                "indexes": [
                    models.Index(
                        condition=models.Q(("line", "ready")),
                        fields=["remote", "-priority", "id"],
                        name="outbox_message_ready",
                    ),
                    models.Index(
                        condition=models.Q(("line", "timed")), fields=["remote", "due_at"], name="outbox_message_timed"
                    ),
                    models.Index(
                        condition=models.Q(("lease__isnull", False)),
                        fields=["remote", "due_at"],
                        name="outbox_message_leased",
                    ),
                    models.Index(
                        condition=models.Q(("state__in", ["pending", "parked"]), ("stream__isnull", False)),
                        fields=["remote", "stream", "id"],
                        name="outbox_message_stream",
                    ),
                    models.Index(fields=["finished_at"], name="outbox_message_finished"),
                    models.Index(
                        condition=models.Q(("body__isnull", False), ("finished_at__isnull", False)),
                        fields=["finished_at"],
                        name="outbox_message_untrimmed",
                    ),
                    models.Index(fields=["created_at", "id"], name="outbox_message_created"),
                    models.Index(fields=["remote", "created_at", "id"], name="outbox_message_remote"),
                    models.Index(
                        condition=models.Q(("state", "discarded")),
                        fields=["created_at", "id"],
                        name="outbox_message_discarded",
                    ),
                    models.Index(
                        condition=models.Q(("state", "discarded")),
                        fields=["remote", "created_at", "id"],
                        name="outbox_message_discarded_for",
                    ),
                ],
                "constraints": [
                    models.UniqueConstraint(fields=("key", "remote", "namespace"), name="outbox_message_key"),
                    models.CheckConstraint(
                        condition=models.Q(
                            models.Q(
                                ("due_at__isnull", False),
                                ("line__in", ["timed", "behind", "ready"]),
                                ("state", "pending"),
                                ("finished_at__isnull", True),
                            ),
                            models.Q(
                                ("due_at__isnull", True),
                                ("lease__isnull", True),
                                ("line", ""),
                                models.Q(
                                    models.Q(("state", "parked"), ("finished_at__isnull", True)),
                                    models.Q(
                                        ("state__in", ["delivered", "discarded"]),
                                        models.Q(("finished_at__isnull", True), _negated=True),
                                    ),
                                    _connector="OR",
                                ),
                            ),
                            _connector="OR",
                        ),
                        name="outbox_message_state",
                    ),
                    models.CheckConstraint(
                        condition=models.Q(
                            models.Q(("finished_at__isnull", True), _negated=True),
                            ("body__isnull", False),
                            _connector="OR",
                        ),
                        name="outbox_message_owed_has_body",
                    ),
                ],
            },
        ),
        migrations.CreateModel(
            name="Attempt",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("at", models.DateTimeField(db_index=True, default=django.utils.timezone.now, verbose_name="time")),
                ("subject_type", models.CharField(max_length=100, verbose_name="kind")),
                ("subject_id", models.BigIntegerField(db_index=True)),
                (
                    "outcome",
                    models.CharField(
                        choices=[
                            ("done", "Done"),
                            ("retry", "Failed"),
                            ("wait", "Failed, not counted"),
                            ("refused", "Failed, gave up"),
                        ],
                        max_length=16,
                        verbose_name="outcome",
                    ),
                ),
                ("url", models.TextField(blank=True, verbose_name="URL")),
                ("duration_ms", models.PositiveIntegerField(null=True, verbose_name="duration (ms)")),
                ("status", models.PositiveSmallIntegerField(null=True, verbose_name="status")),
                ("error", models.TextField(blank=True, verbose_name="error")),
                ("reply", models.TextField(blank=True, verbose_name="reply")),
                ("correlation_id", models.CharField(blank=True, max_length=32, verbose_name="correlation id")),
                (
                    "remote",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="attempts",
                        to="outbox.remote",
                        verbose_name="remote",
                    ),
                ),
            ],
            options={
                "verbose_name": "attempt",
                "verbose_name_plural": "attempts",
                "default_permissions": ["view"],
                "indexes": [
                    models.Index(fields=["correlation_id"], name="outbox_attempt_correlation"),
                    models.Index(fields=["remote", "at", "id"], name="outbox_attempt_remote"),
                    models.Index(
                        condition=models.Q(("outcome", "done"), _negated=True),
                        fields=["at", "id"],
                        name="outbox_attempt_failed",
                    ),
                    models.Index(
                        condition=models.Q(("outcome", "done"), _negated=True),
                        fields=["remote", "at", "id"],
                        name="outbox_attempt_failed_for",
                    ),
                    models.Index(
                        condition=models.Q(("outcome", "done"), _negated=True),
                        fields=["outcome", "at", "id"],
                        name="outbox_attempt_failed_as",
                    ),
                ],
            },
        ),
        migrations.CreateModel(
            name="Snapshot",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("due_at", models.DateTimeField(editable=False, null=True, verbose_name="due")),
                ("lease", models.CharField(editable=False, max_length=16, null=True)),
                ("path", models.CharField(blank=True, max_length=2000, verbose_name="path")),
                ("pushed_at", models.DateTimeField(null=True, verbose_name="last pushed")),
                ("landed", models.BooleanField(null=True, verbose_name="landed")),
                ("size", models.PositiveIntegerField(null=True, verbose_name="size in bytes")),
                ("last_error", models.TextField(blank=True, verbose_name="last error")),
                (
                    "remote",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="snapshots",
                        to="outbox.remote",
                        verbose_name="remote",
                    ),
                ),
            ],
            options={
                "verbose_name": "snapshot",
                "verbose_name_plural": "snapshots",
                "default_permissions": ["view"],
                "constraints": [models.UniqueConstraint(fields=("remote", "path"), name="outbox_snapshot_one")],
            },
        ),
        migrations.CreateModel(
            name="StreamLock",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("stream", models.CharField(max_length=255)),
                ("locked_at", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "remote",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="outbox.remote",
                    ),
                ),
            ],
            options={
                "default_permissions": (),
                "constraints": [models.UniqueConstraint(fields=("remote", "stream"), name="outbox_streamlock_one")],
            },
        ),
        migrations.CreateModel(
            name="Tally",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("minute", models.IntegerField()),
                ("subject_type", models.CharField(max_length=100)),
                ("done_at", models.DateTimeField(null=True)),
                ("done", models.BigIntegerField()),
                ("retry", models.BigIntegerField()),
                ("wait", models.BigIntegerField()),
                ("refused", models.BigIntegerField()),
                ("total_ms", models.BigIntegerField()),
                ("within_10", models.BigIntegerField()),
                ("within_50", models.BigIntegerField()),
                ("within_100", models.BigIntegerField()),
                ("within_250", models.BigIntegerField()),
                ("within_500", models.BigIntegerField()),
                ("within_1000", models.BigIntegerField()),
                ("within_2500", models.BigIntegerField()),
                ("within_10000", models.BigIntegerField()),
                ("slower", models.BigIntegerField()),
                (
                    "remote",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="outbox.remote",
                    ),
                ),
            ],
            options={
                "default_permissions": (),
                "indexes": [models.Index(fields=["minute", "remote"], name="outbox_tally_minute")],
            },
        ),
    ]
