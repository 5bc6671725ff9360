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
            name="Account",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.CharField(max_length=255, verbose_name="name")),
                ("system", models.BooleanField(default=False, editable=False, verbose_name="system account")),
                ("cents", models.BigIntegerField(default=0, editable=False)),
                (
                    "created_at",
                    models.DateTimeField(default=django.utils.timezone.now, editable=False, verbose_name="opened"),
                ),
            ],
            options={
                "verbose_name": "account",
                "verbose_name_plural": "accounts",
                "permissions": [("correct_account", "Can post a correction")],
                "default_permissions": ["view"],
                "indexes": [models.Index(fields=["-system", "name"], name="escrow_account_listed")],
                "constraints": [models.UniqueConstraint(fields=("name", "system"), name="escrow_account_name")],
            },
        ),
        migrations.CreateModel(
            name="Feed",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("due_at", models.DateTimeField(editable=False, null=True, verbose_name="due")),
                ("lease", models.CharField(editable=False, max_length=16, null=True)),
                ("path", models.CharField(blank=True, max_length=2000, verbose_name="path")),
                ("polled_at", models.DateTimeField(null=True, verbose_name="last polled")),
                ("last_error", models.TextField(blank=True, verbose_name="last error")),
                (
                    "remote",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="outbox.remote",
                        verbose_name="remote",
                    ),
                ),
            ],
            options={
                "verbose_name": "poll",
                "verbose_name_plural": "polls",
                "default_permissions": ["view"],
            },
        ),
        migrations.CreateModel(
            name="BadRow",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("digest", models.CharField(max_length=64)),
                ("text", models.TextField(verbose_name="row")),
                ("problem", models.TextField(verbose_name="problem")),
                ("seen_at", models.DateTimeField(default=django.utils.timezone.now, verbose_name="first seen")),
                ("dismissed", models.BooleanField(default=False, verbose_name="dismissed")),
                (
                    "feed",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="bad_rows",
                        to="escrow.feed",
                        verbose_name="poll",
                    ),
                ),
            ],
            options={
                "verbose_name": "bad row",
                "verbose_name_plural": "bad rows",
                "default_permissions": ["view"],
            },
        ),
        migrations.CreateModel(
            name="Order",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("due_at", models.DateTimeField(editable=False, null=True, verbose_name="due")),
                ("lease", models.CharField(editable=False, max_length=16, null=True)),
                ("attempts", models.PositiveIntegerField(default=0, editable=False, verbose_name="attempts")),
                ("tried_at", models.DateTimeField(editable=False, null=True, verbose_name="last tried")),
                ("last_error", models.TextField(blank=True, editable=False, verbose_name="last error")),
                ("guid", models.CharField(max_length=255, verbose_name="guid")),
                ("offer", models.TextField(verbose_name="offer")),
                ("offered_at", models.DateTimeField(default=django.utils.timezone.now, verbose_name="first offered")),
                ("rest_until", models.DateTimeField(null=True)),
                ("decided_at", models.DateTimeField(null=True, verbose_name="decided")),
                ("verdict", models.BinaryField(null=True, verbose_name="verdict")),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("offered", "Offered"),
                            ("decided", "Decided"),
                            ("answered", "Answered"),
                            ("closed", "Closed by the remote"),
                        ],
                        default="offered",
                        max_length=16,
                        verbose_name="state",
                    ),
                ),
                ("accepted", models.BooleanField(null=True, verbose_name="accepted")),
                ("status", models.CharField(blank=True, max_length=255, verbose_name="status")),
                (
                    "feed",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="orders",
                        to="escrow.feed",
                        verbose_name="poll",
                    ),
                ),
                (
                    "remote",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="%(class)ss",
                        to="outbox.remote",
                        verbose_name="remote",
                    ),
                ),
            ],
            options={
                "verbose_name": "order",
                "verbose_name_plural": "orders",
                "permissions": [("retry_order", "Can retry order")],
                "default_permissions": ["view"],
            },
        ),
        migrations.CreateModel(
            name="Transfer",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("scope", models.CharField(blank=True, max_length=80, verbose_name="scope")),
                ("external_id", models.CharField(max_length=275, verbose_name="external id")),
                ("cents", models.BigIntegerField()),
                ("reason", models.TextField(blank=True, verbose_name="reason")),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now, verbose_name="posted")),
                (
                    "order",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="transfers",
                        to="escrow.order",
                        verbose_name="order",
                    ),
                ),
                (
                    "payee",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="escrow.account",
                        verbose_name="to",
                    ),
                ),
                (
                    "payer",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="escrow.account",
                        verbose_name="from",
                    ),
                ),
            ],
            options={
                "verbose_name": "transfer",
                "verbose_name_plural": "transfers",
                "default_permissions": ["view"],
            },
        ),
        migrations.CreateModel(
            name="Entry",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("cents", models.BigIntegerField()),
                ("cents_after", models.BigIntegerField()),
                (
                    "account",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="entries",
                        to="escrow.account",
                    ),
                ),
                (
                    "transfer",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="entries",
                        to="escrow.transfer",
                    ),
                ),
            ],
            options={
                "verbose_name": "entry",
                "verbose_name_plural": "entries",
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Crossing",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("due_at", models.DateTimeField(editable=False, null=True, verbose_name="due")),
                ("lease", models.CharField(editable=False, max_length=16, null=True)),
                ("attempts", models.PositiveIntegerField(default=0, editable=False, verbose_name="attempts")),
                ("tried_at", models.DateTimeField(editable=False, null=True, verbose_name="last tried")),
                ("last_error", models.TextField(blank=True, editable=False, verbose_name="last error")),
                ("guid", models.CharField(max_length=255, verbose_name="guid")),
                ("offer", models.TextField(verbose_name="offer")),
                ("offered_at", models.DateTimeField(default=django.utils.timezone.now, verbose_name="first offered")),
                ("rest_until", models.DateTimeField(null=True)),
                ("decided_at", models.DateTimeField(null=True, verbose_name="decided")),
                ("verdict", models.BinaryField(null=True, verbose_name="verdict")),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("offered", "Offered"),
                            ("review", "To review"),
                            ("approved", "Approved"),
                            ("settled", "Settled"),
                            ("refused", "Refused"),
                            ("closed", "Closed by the remote"),
                        ],
                        default="offered",
                        max_length=16,
                        verbose_name="state",
                    ),
                ),
                ("account_name", models.CharField(blank=True, max_length=255, verbose_name="account")),
                ("kind", models.CharField(blank=True, max_length=255, verbose_name="kind")),
                ("cents", models.BigIntegerField(null=True)),
                ("claim", models.TextField(blank=True, verbose_name="claim")),
                ("claimed_at", models.DateTimeField(null=True, verbose_name="claimed")),
                ("reason", models.CharField(blank=True, max_length=32, verbose_name="reason")),
                ("repeats", models.PositiveIntegerField(default=0, verbose_name="times offered again")),
                ("flag", models.TextField(blank=True, verbose_name="flag")),
                (
                    "message",
                    models.OneToOneField(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="outbox.message",
                        verbose_name="message",
                    ),
                ),
                (
                    "remote",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="%(class)ss",
                        to="outbox.remote",
                        verbose_name="remote",
                    ),
                ),
                (
                    "transfer",
                    models.OneToOneField(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        to="escrow.transfer",
                        verbose_name="transfer",
                    ),
                ),
            ],
            options={
                "verbose_name": "crossing",
                "verbose_name_plural": "crossings",
                "permissions": [("review_crossing", "Can review crossings, their verdicts and flags, and bad rows")],
                "default_permissions": ["view"],
            },
        ),
        migrations.AddConstraint(
            model_name="feed",
            constraint=models.UniqueConstraint(fields=("remote", "path"), name="escrow_feed_one"),
        ),
        migrations.AddConstraint(
            model_name="badrow",
            constraint=models.UniqueConstraint(fields=("feed", "digest"), name="escrow_badrow_once"),
        ),
        migrations.AddIndex(
            model_name="order",
            index=models.Index(
                condition=models.Q(("due_at__isnull", False)), fields=["remote", "due_at"], name="escrow_order_due"
            ),
        ),
        migrations.AddIndex(
            model_name="order",
            index=models.Index(fields=["offered_at", "id"], name="escrow_order_offered"),
        ),
        migrations.AddIndex(
            model_name="order",
            index=models.Index(fields=["remote", "offered_at", "id"], name="escrow_order_remote"),
        ),
        migrations.AddIndex(
            model_name="order",
            index=models.Index(fields=["state", "offered_at", "id"], name="escrow_order_by_state"),
        ),
        migrations.AddIndex(
            model_name="order",
            index=models.Index(fields=["state", "remote", "offered_at", "id"], name="escrow_order_by_both"),
        ),
        migrations.AddConstraint(
            model_name="order",
            constraint=models.UniqueConstraint(fields=("guid", "remote"), name="escrow_order_once"),
        ),
        migrations.AddConstraint(
            model_name="order",
            constraint=models.CheckConstraint(
                condition=models.Q(
                    models.Q(
                        ("accepted__isnull", True),
                        ("decided_at__isnull", True),
                        ("state__in", ["offered", "closed"]),
                        ("verdict__isnull", True),
                    ),
                    models.Q(
                        ("accepted__isnull", False),
                        ("decided_at__isnull", False),
                        ("state__in", ["decided", "answered"]),
                        ("verdict__isnull", False),
                    ),
                    _connector="OR",
                ),
                name="escrow_order_decided_whole",
            ),
        ),
        migrations.AddIndex(
            model_name="transfer",
            index=models.Index(fields=["created_at", "id"], name="escrow_transfer_posted"),
        ),
        migrations.AddConstraint(
            model_name="transfer",
            constraint=models.UniqueConstraint(fields=("external_id", "scope"), name="escrow_transfer_once"),
        ),
        migrations.AddConstraint(
            model_name="transfer",
            constraint=models.CheckConstraint(
                condition=models.Q(("cents__gt", 0), models.Q(("payer", models.F("payee")), _negated=True)),
                name="escrow_transfer_moves",
            ),
        ),
        migrations.AddIndex(
            model_name="entry",
            index=models.Index(fields=["account", "id"], name="escrow_entry_statement"),
        ),
        migrations.AddConstraint(
            model_name="entry",
            constraint=models.UniqueConstraint(fields=("transfer", "account"), name="escrow_entry_one_a_side"),
        ),
        migrations.AddIndex(
            model_name="crossing",
            index=models.Index(
                condition=models.Q(("due_at__isnull", False)), fields=["remote", "due_at"], name="escrow_crossing_due"
            ),
        ),
        migrations.AddIndex(
            model_name="crossing",
            index=models.Index(fields=["state", "remote", "account_name", "id"], name="escrow_crossing_state"),
        ),
        migrations.AddIndex(
            model_name="crossing",
            index=models.Index(
                condition=models.Q(("flag", ""), _negated=True), fields=["id"], name="escrow_crossing_flagged"
            ),
        ),
        migrations.AddIndex(
            model_name="crossing",
            index=models.Index(fields=["account_name"], name="escrow_crossing_account"),
        ),
        migrations.AddIndex(
            model_name="crossing",
            index=models.Index(fields=["offered_at", "id"], name="escrow_crossing_offered"),
        ),
        migrations.AddIndex(
            model_name="crossing",
            index=models.Index(fields=["remote", "offered_at", "id"], name="escrow_crossing_remote"),
        ),
        migrations.AddIndex(
            model_name="crossing",
            index=models.Index(fields=["state", "offered_at", "id"], name="escrow_crossing_by_state"),
        ),
        migrations.AddIndex(
            model_name="crossing",
            index=models.Index(fields=["state", "remote", "offered_at", "id"], name="escrow_crossing_by_both"),
        ),
        migrations.AddConstraint(
            model_name="crossing",
            constraint=models.UniqueConstraint(fields=("guid", "remote"), name="escrow_crossing_once"),
        ),
        migrations.AddConstraint(
            model_name="crossing",
            constraint=models.CheckConstraint(
                condition=models.Q(
                    models.Q(
                        ("decided_at__isnull", True),
                        ("message__isnull", True),
                        ("state__in", ["offered", "review", "approved", "closed"]),
                        ("transfer__isnull", True),
                        ("verdict__isnull", True),
                    ),
                    models.Q(
                        ("decided_at__isnull", False),
                        ("message__isnull", False),
                        ("verdict__isnull", False),
                        models.Q(
                            models.Q(("state", "settled"), ("transfer__isnull", False)),
                            models.Q(("state", "refused"), ("transfer__isnull", True)),
                            _connector="OR",
                        ),
                    ),
                    _connector="OR",
                ),
                name="escrow_crossing_decided_whole",
            ),
        ),
    ]
