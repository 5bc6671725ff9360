import uuid

import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("outbox", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="Node",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("uid", models.UUIDField(default=uuid.uuid4)),
                ("is_folder", models.BooleanField(default=False, verbose_name="folder")),
                ("name", models.CharField(blank=True, max_length=255, verbose_name="name")),
                ("removed_at", models.DateTimeField(null=True, verbose_name="removed")),
                ("held", models.BooleanField(default=False, verbose_name="held")),
                ("size", models.BigIntegerField(default=0, verbose_name="size")),
                ("modified_at", models.DateTimeField(null=True, verbose_name="modified")),
                ("listed", models.BooleanField(default=False)),
                ("remote_name", models.CharField(blank=True, max_length=255)),
                ("base_version", models.TextField(blank=True)),
                ("base_size", models.BigIntegerField(default=0)),
                ("base_sha256", models.CharField(blank=True, max_length=64)),
                ("seen_version", models.TextField(blank=True)),
                (
                    "parent",
                    models.ForeignKey(
                        null=True, on_delete=django.db.models.deletion.PROTECT, related_name="+", to="outbox_files.node"
                    ),
                ),
                (
                    "remote",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="outbox.remote",
                        verbose_name="remote",
                    ),
                ),
                (
                    "remote_parent",
                    models.ForeignKey(
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="outbox_files.node",
                    ),
                ),
            ],
            options={
                "verbose_name": "file",
                "verbose_name_plural": "drives",
                "default_permissions": ["view"],
            },
        ),
        migrations.CreateModel(
            name="Conflict",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "cause",
                    models.CharField(
                        choices=[
                            ("changed", "Someone changed it on the remote before our revision arrived."),
                            ("lost", "Someone removed it from the remote before our revision arrived."),
                            ("taken", "The name was taken on the remote."),
                            ("spared", "We were to trash it, but someone had changed or added it. It was left."),
                        ],
                        max_length=16,
                        verbose_name="cause",
                    ),
                ),
                ("path", models.TextField(verbose_name="path")),
                (
                    "created_at",
                    models.DateTimeField(db_index=True, default=django.utils.timezone.now, verbose_name="created"),
                ),
                ("settled_at", models.DateTimeField(null=True, verbose_name="settled")),
                (
                    "kept",
                    models.CharField(
                        blank=True,
                        choices=[("both", "Both"), ("ours", "Ours"), ("theirs", "Theirs")],
                        max_length=16,
                        verbose_name="kept",
                    ),
                ),
                (
                    "remote",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="outbox.remote",
                        verbose_name="remote",
                    ),
                ),
                (
                    "ours",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="outbox_files.node",
                        verbose_name="ours",
                    ),
                ),
                (
                    "theirs",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="outbox_files.node",
                        verbose_name="theirs",
                    ),
                ),
            ],
            options={
                "verbose_name": "conflict",
                "verbose_name_plural": "conflicts",
                "permissions": [("settle_conflict", "Can settle conflict")],
                "default_permissions": ["view"],
            },
        ),
        migrations.CreateModel(
            name="PendingOp",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("due_at", models.DateTimeField(editable=False, null=True, verbose_name="due")),
                ("lease", models.CharField(editable=False, max_length=16, null=True)),
                ("attempts", models.PositiveIntegerField(default=0, editable=False, verbose_name="attempts")),
                ("tried_at", models.DateTimeField(editable=False, null=True, verbose_name="last tried")),
                ("last_error", models.TextField(blank=True, editable=False, verbose_name="last error")),
                (
                    "kind",
                    models.CharField(
                        choices=[
                            ("create", "Create"),
                            ("mkdir", "Make folder"),
                            ("revision", "Revision"),
                            ("rename", "Rename"),
                            ("trash", "Trash"),
                        ],
                        max_length=16,
                        verbose_name="kind",
                    ),
                ),
                (
                    "state",
                    models.CharField(
                        choices=[("pending", "Pending"), ("done", "Done"), ("dropped", "Dropped")],
                        default="pending",
                        max_length=16,
                        verbose_name="state",
                    ),
                ),
                ("path", models.TextField(verbose_name="path")),
                (
                    "created_at",
                    models.DateTimeField(db_index=True, default=django.utils.timezone.now, verbose_name="created"),
                ),
                ("finished_at", models.DateTimeField(null=True, verbose_name="finished")),
                ("blob", models.CharField(blank=True, max_length=64)),
                ("size", models.BigIntegerField(default=0, verbose_name="size")),
                ("sha256", models.CharField(blank=True, max_length=64, verbose_name="SHA-256")),
                ("ready_at", models.DateTimeField()),
                (
                    "waits_for",
                    models.CharField(
                        blank=True,
                        choices=[
                            ("release", "Held until it has a finished name."),
                            ("folder", "Waiting for its folder to be made."),
                            ("name", "Waiting for its name to be free."),
                            ("move_out", "Waiting for something to be moved out of it."),
                            ("flight", "Waiting for an operation that has started on the same path."),
                            ("order", "Behind an earlier operation on it or on one of its folders."),
                        ],
                        max_length=16,
                    ),
                ),
                ("alarm_at", models.DateTimeField(null=True)),
                ("started_at", models.DateTimeField(null=True)),
                ("source", models.TextField(blank=True, verbose_name="from")),
                ("target", models.TextField(blank=True, verbose_name="to")),
                (
                    "blocked_by",
                    models.ForeignKey(
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="outbox_files.pendingop",
                    ),
                ),
                (
                    "node",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="ops",
                        to="outbox_files.node",
                        verbose_name="file",
                    ),
                ),
                (
                    "remote",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="outbox.remote",
                        verbose_name="remote",
                    ),
                ),
                (
                    "target_folder",
                    models.ForeignKey(
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="outbox_files.node",
                    ),
                ),
            ],
            options={
                "verbose_name": "operation",
                "verbose_name_plural": "operations",
                "permissions": [
                    ("retry_pendingop", "Can retry operation"),
                    ("release_pendingop", "Can release held operation"),
                ],
                "default_permissions": ["view"],
            },
        ),
        migrations.AddIndex(
            model_name="node",
            index=models.Index(
                condition=models.Q(("removed_at__isnull", False)), fields=["removed_at"], name="outbox_node_removed"
            ),
        ),
        migrations.AddConstraint(
            model_name="node",
            constraint=models.UniqueConstraint(
                condition=models.Q(("parent__isnull", True)), fields=("remote",), name="outbox_node_one_root"
            ),
        ),
        migrations.AddConstraint(
            model_name="node",
            constraint=models.UniqueConstraint(
                condition=models.Q(("removed_at__isnull", True)), fields=("parent", "name"), name="outbox_node_one_name"
            ),
        ),
        migrations.AddConstraint(
            model_name="node",
            constraint=models.UniqueConstraint(
                fields=("remote_parent", "remote_name"), name="outbox_node_one_remote_name"
            ),
        ),
        migrations.AddIndex(
            model_name="conflict",
            index=models.Index(
                condition=models.Q(("settled_at__isnull", True)), fields=["remote"], name="outbox_conflict_open"
            ),
        ),
        migrations.AddIndex(
            model_name="conflict",
            index=models.Index(fields=["path"], name="outbox_conflict_path"),
        ),
        migrations.AddConstraint(
            model_name="conflict",
            constraint=models.CheckConstraint(
                condition=models.Q(
                    models.Q(("kept", ""), ("settled_at__isnull", True)),
                    models.Q(("settled_at__isnull", False), models.Q(("kept", ""), _negated=True)),
                    _connector="OR",
                ),
                name="outbox_conflict_settled_whole",
            ),
        ),
        migrations.AddIndex(
            model_name="pendingop",
            index=models.Index(
                condition=models.Q(("due_at__isnull", False)), fields=["remote", "due_at", "id"], name="outbox_op_due"
            ),
        ),
        migrations.AddIndex(
            model_name="pendingop",
            index=models.Index(
                condition=models.Q(("finished_at__isnull", True)), fields=["remote", "waits_for"], name="outbox_op_owed"
            ),
        ),
        migrations.AddIndex(
            model_name="pendingop",
            index=models.Index(
                condition=models.Q(("started_at__isnull", False)), fields=["remote"], name="outbox_op_started"
            ),
        ),
        migrations.AddIndex(
            model_name="pendingop",
            index=models.Index(
                condition=models.Q(("blocked_by__isnull", False)), fields=["blocked_by"], name="outbox_op_blocked"
            ),
        ),
        migrations.AddIndex(
            model_name="pendingop",
            index=models.Index(
                condition=models.Q(("target_folder__isnull", False)), fields=["target_folder"], name="outbox_op_target"
            ),
        ),
        migrations.AddIndex(
            model_name="pendingop",
            index=models.Index(
                condition=models.Q(("alarm_at__isnull", False)), fields=["alarm_at"], name="outbox_op_alarm"
            ),
        ),
        migrations.AddIndex(
            model_name="pendingop",
            index=models.Index(
                condition=models.Q(("finished_at__isnull", True)), fields=["blob"], name="outbox_op_blob"
            ),
        ),
        migrations.AddIndex(
            model_name="pendingop",
            index=models.Index(
                condition=models.Q(("finished_at__isnull", False)), fields=["finished_at"], name="outbox_op_finished"
            ),
        ),
        migrations.AddIndex(
            model_name="pendingop",
            index=models.Index(fields=["state", "id"], name="outbox_op_state"),
        ),
        migrations.AddIndex(
            model_name="pendingop",
            index=models.Index(fields=["path"], name="outbox_op_path"),
        ),
        migrations.AddConstraint(
            model_name="pendingop",
            constraint=models.UniqueConstraint(
                condition=models.Q(("started_at__isnull", False)), fields=("node",), name="outbox_op_one_started"
            ),
        ),
        migrations.AddConstraint(
            model_name="pendingop",
            constraint=models.UniqueConstraint(
                condition=models.Q(("finished_at__isnull", True), ("started_at__isnull", True)),
                fields=("node", "kind"),
                name="outbox_op_one_queued",
            ),
        ),
        migrations.AddConstraint(
            model_name="pendingop",
            constraint=models.CheckConstraint(
                condition=models.Q(
                    models.Q(
                        ("finished_at__isnull", True),
                        ("state", "pending"),
                        models.Q(
                            models.Q(("blocked_by__isnull", True), ("due_at__isnull", False), ("waits_for", "")),
                            models.Q(
                                ("due_at__isnull", True),
                                ("started_at__isnull", True),
                                models.Q(("waits_for", "release"), ("blocked_by__isnull", False), _connector="OR"),
                            ),
                            _connector="OR",
                        ),
                    ),
                    models.Q(
                        ("alarm_at__isnull", True),
                        ("blocked_by__isnull", True),
                        ("due_at__isnull", True),
                        ("finished_at__isnull", False),
                        ("started_at__isnull", True),
                        ("state__in", ["done", "dropped"]),
                    ),
                    _connector="OR",
                ),
                name="outbox_op_never_forgotten",
            ),
        ),
        migrations.AddConstraint(
            model_name="pendingop",
            constraint=models.CheckConstraint(
                condition=models.Q(
                    models.Q(("kind__in", ["create", "revision"]), models.Q(("blob", ""), _negated=True)),
                    models.Q(("blob", ""), ("kind__in", ["mkdir", "rename", "trash"])),
                    _connector="OR",
                ),
                name="outbox_op_uploads_have_bytes",
            ),
        ),
    ]
