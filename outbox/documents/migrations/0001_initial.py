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
            name="Document",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("due_at", models.DateTimeField(editable=False, null=True, verbose_name="due")),
                ("lease", models.CharField(editable=False, max_length=16, null=True)),
                ("attempts", models.PositiveIntegerField(default=0, editable=False, verbose_name="attempts")),
                ("tried_at", models.DateTimeField(editable=False, null=True, verbose_name="last tried")),
                ("last_error", models.TextField(blank=True, editable=False, verbose_name="last error")),
                ("uid", models.UUIDField(default=uuid.uuid4, editable=False, unique=True, verbose_name="id")),
                ("title", models.CharField(max_length=200, verbose_name="title")),
                ("node", models.CharField(editable=False, max_length=64, verbose_name="our name")),
                ("proposed_here", models.BooleanField(editable=False, verbose_name="proposed here")),
                ("ack_timeout", models.PositiveIntegerField(default=600, verbose_name="seconds to wait for an answer")),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("proposed", "Proposed"),
                            ("active", "Active"),
                            ("stalled", "Stalled"),
                            ("declined", "Declined"),
                            ("closed", "Closed"),
                        ],
                        editable=False,
                        max_length=16,
                        verbose_name="state",
                    ),
                ),
                ("reason", models.TextField(blank=True, editable=False, verbose_name="reason")),
                (
                    "created_at",
                    models.DateTimeField(
                        db_index=True, default=django.utils.timezone.now, editable=False, verbose_name="created"
                    ),
                ),
                (
                    "changed_at",
                    models.DateTimeField(
                        default=django.utils.timezone.now, editable=False, verbose_name="in this state since"
                    ),
                ),
                (
                    "setback",
                    models.CharField(
                        blank=True,
                        choices=[
                            ("away", "The peer is away"),
                            ("unknown", "The peer is unknown"),
                            ("lookup_failed", "The look-up failed"),
                            ("no_peer", "The document has no peer"),
                            ("send_failed", "A send failed"),
                        ],
                        editable=False,
                        max_length=16,
                        verbose_name="setback",
                    ),
                ),
                ("setback_at", models.DateTimeField(editable=False, null=True)),
                ("failures", models.PositiveIntegerField(default=0, editable=False)),
                (
                    "peer",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="documents",
                        to="outbox.remote",
                        verbose_name="peer",
                    ),
                ),
            ],
            options={
                "verbose_name": "document",
                "verbose_name_plural": "documents",
                "permissions": [
                    ("resume_document", "Can resume document"),
                    ("retry_document", "Can retry document"),
                    ("close_document", "Can close document"),
                ],
                "default_permissions": ["view"],
            },
        ),
        migrations.CreateModel(
            name="Envelope",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "direction",
                    models.CharField(
                        choices=[("out", "Ours"), ("in", "The peer's")], max_length=16, verbose_name="whose"
                    ),
                ),
                ("sender", models.CharField(max_length=64, verbose_name="sender")),
                ("position", models.PositiveBigIntegerField(verbose_name="position")),
                ("previous", models.CharField(blank=True, max_length=64, verbose_name="previous hash")),
                ("hash", models.CharField(max_length=64, verbose_name="hash")),
                (
                    "created_at",
                    models.DateTimeField(db_index=True, default=django.utils.timezone.now, verbose_name="created"),
                ),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("pending", "Pending"),
                            ("undecided", "Undecided"),
                            ("admitted", "Admitted"),
                            ("rejected", "Rejected"),
                            ("abandoned", "Abandoned"),
                        ],
                        max_length=16,
                        verbose_name="state",
                    ),
                ),
                ("reason", models.CharField(blank=True, max_length=200, verbose_name="reason")),
                ("answered_at", models.DateTimeField(null=True, verbose_name="answered")),
                (
                    "line",
                    models.CharField(
                        blank=True,
                        choices=[("ready", "Ready"), ("timed", "Timed"), ("awaiting", "Awaiting")],
                        max_length=16,
                    ),
                ),
                ("due_at", models.DateTimeField(null=True, verbose_name="due")),
                ("attempts", models.PositiveIntegerField(default=0, verbose_name="attempts")),
                ("sends", models.PositiveIntegerField(default=0, verbose_name="sends")),
                ("send_limit", models.PositiveIntegerField(default=5)),
                ("failures", models.PositiveIntegerField(default=0)),
                ("tried_at", models.DateTimeField(null=True, verbose_name="last tried")),
                ("last_error", models.TextField(blank=True, verbose_name="last error")),
                ("update", models.BinaryField(verbose_name="update")),
                (
                    "document",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="envelopes",
                        to="outbox_documents.document",
                        verbose_name="document",
                    ),
                ),
            ],
            options={
                "verbose_name": "envelope",
                "verbose_name_plural": "envelopes",
                "default_permissions": ["view"],
            },
        ),
        migrations.CreateModel(
            name="Presence",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("node", models.CharField(max_length=64)),
                ("looked_at", models.DateTimeField(null=True)),
                (
                    "setback",
                    models.CharField(
                        blank=True,
                        choices=[
                            ("away", "The peer is away"),
                            ("unknown", "The peer is unknown"),
                            ("lookup_failed", "The look-up failed"),
                            ("no_peer", "The document has no peer"),
                            ("send_failed", "A send failed"),
                        ],
                        max_length=16,
                    ),
                ),
                ("error", models.TextField(blank=True)),
                ("heard_at", models.DateTimeField(null=True)),
                ("woken_at", models.DateTimeField(null=True)),
                (
                    "peer",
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
            },
        ),
        migrations.CreateModel(
            name="Session",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("uid", models.UUIDField(default=uuid.uuid4, editable=False, verbose_name="id")),
                (
                    "opener",
                    models.CharField(
                        choices=[("app", "The application"), ("transport", "The transport"), ("peer", "The peer")],
                        max_length=16,
                        verbose_name="opened by",
                    ),
                ),
                (
                    "opened_at",
                    models.DateTimeField(db_index=True, default=django.utils.timezone.now, verbose_name="opened"),
                ),
                ("sealed_at", models.DateTimeField(null=True, verbose_name="sealed")),
                (
                    "peer",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="outbox.remote",
                        verbose_name="peer",
                    ),
                ),
            ],
            options={
                "verbose_name": "session",
                "verbose_name_plural": "sessions",
                "default_permissions": (),
            },
        ),
        migrations.AddField(
            model_name="document",
            name="hinted_session",
            field=models.ForeignKey(
                editable=False,
                null=True,
                on_delete=django.db.models.deletion.SET_NULL,
                related_name="+",
                to="outbox_documents.session",
            ),
        ),
        migrations.CreateModel(
            name="Delivery",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "kind",
                    models.CharField(
                        choices=[("proposal", "Proposal"), ("envelope", "Envelope"), ("answer", "Answer")],
                        max_length=16,
                    ),
                ),
                ("opened_session", models.BooleanField(default=False)),
                ("at", models.DateTimeField(db_index=True, default=django.utils.timezone.now)),
                (
                    "document",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="deliveries",
                        to="outbox_documents.document",
                    ),
                ),
                (
                    "envelope",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="deliveries",
                        to="outbox_documents.envelope",
                    ),
                ),
                (
                    "session",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="deliveries",
                        to="outbox_documents.session",
                    ),
                ),
            ],
            options={
                "verbose_name_plural": "deliveries",
                "default_permissions": (),
            },
        ),
        migrations.AddIndex(
            model_name="envelope",
            index=models.Index(
                condition=models.Q(("due_at__isnull", False)),
                fields=["document", "direction", "line", "position"],
                name="outbox_envelope_line",
            ),
        ),
        migrations.AddIndex(
            model_name="envelope",
            index=models.Index(
                condition=models.Q(("line", "awaiting")),
                fields=["document", "due_at"],
                name="outbox_envelope_awaiting",
            ),
        ),
        migrations.AddIndex(
            model_name="envelope",
            index=models.Index(fields=["document", "id"], name="outbox_envelope_log"),
        ),
        migrations.AddIndex(
            model_name="envelope",
            index=models.Index(fields=["state", "id"], name="outbox_envelope_state"),
        ),
        migrations.AddIndex(
            model_name="envelope",
            index=models.Index(fields=["hash"], name="outbox_envelope_hash"),
        ),
        migrations.AddConstraint(
            model_name="envelope",
            constraint=models.UniqueConstraint(
                fields=("document", "direction", "position"), name="outbox_envelope_chain"
            ),
        ),
        migrations.AddConstraint(
            model_name="envelope",
            constraint=models.CheckConstraint(
                condition=models.Q(
                    models.Q(("position", 1), ("previous", "")),
                    models.Q(("position__gt", 1), models.Q(("previous", ""), _negated=True)),
                    _connector="OR",
                ),
                name="outbox_envelope_linked",
            ),
        ),
        migrations.AddConstraint(
            model_name="envelope",
            constraint=models.CheckConstraint(
                condition=models.Q(
                    models.Q(("answered_at__isnull", False), ("state__in", ["admitted", "rejected"])),
                    models.Q(("answered_at__isnull", True), ("state__in", ["pending", "undecided", "abandoned"])),
                    _connector="OR",
                ),
                name="outbox_envelope_answer",
            ),
        ),
        migrations.AddConstraint(
            model_name="envelope",
            constraint=models.CheckConstraint(
                condition=models.Q(
                    models.Q(
                        ("due_at__isnull", False),
                        ("direction", "out"),
                        ("line__in", ["ready", "timed", "awaiting"]),
                        ("state", "pending"),
                    ),
                    models.Q(
                        ("due_at__isnull", False),
                        ("answered_at__isnull", False),
                        ("direction", "in"),
                        ("line__in", ["ready", "timed"]),
                    ),
                    models.Q(("due_at__isnull", True), ("line", ""), models.Q(("state", "pending"), _negated=True)),
                    _connector="OR",
                ),
                name="outbox_envelope_owed",
            ),
        ),
        migrations.AddConstraint(
            model_name="presence",
            constraint=models.UniqueConstraint(fields=("peer", "node"), name="outbox_presence_one"),
        ),
        migrations.AddIndex(
            model_name="session",
            index=models.Index(
                condition=models.Q(("opener", "app")), fields=["peer", "sealed_at"], name="outbox_session_app"
            ),
        ),
        migrations.AddConstraint(
            model_name="session",
            constraint=models.UniqueConstraint(fields=("peer", "uid", "opener"), name="outbox_session_one"),
        ),
        migrations.AddIndex(
            model_name="document",
            index=models.Index(
                condition=models.Q(("due_at__isnull", False)), fields=["due_at"], name="outbox_document_due"
            ),
        ),
        migrations.AddIndex(
            model_name="document",
            index=models.Index(fields=["peer", "node", "setback"], name="outbox_document_peer"),
        ),
        migrations.AddIndex(
            model_name="document",
            index=models.Index(fields=["state", "id"], name="outbox_document_state"),
        ),
        migrations.AddIndex(
            model_name="document",
            index=models.Index(fields=["setback", "id"], name="outbox_document_setback"),
        ),
        migrations.AddIndex(
            model_name="document",
            index=models.Index(fields=["title"], name="outbox_document_title"),
        ),
        migrations.AddConstraint(
            model_name="document",
            constraint=models.CheckConstraint(
                condition=models.Q(
                    models.Q(("state", "proposed"), ("due_at__isnull", False)),
                    ("state__in", ["active", "stalled", "declined", "closed"]),
                    _connector="OR",
                ),
                name="outbox_document_known_state",
            ),
        ),
        migrations.AddIndex(
            model_name="delivery",
            index=models.Index(fields=["document", "id"], name="outbox_delivery_document"),
        ),
    ]
