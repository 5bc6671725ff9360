import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("escrow", "0001_initial"),
        ("outbox", "0001_initial"),
    ]

    operations = [
        migrations.RemoveConstraint(
            model_name="crossing",
            name="escrow_crossing_decided_whole",
        ),
        migrations.RemoveConstraint(
            model_name="order",
            name="escrow_order_decided_whole",
        ),
        migrations.AddField(
            model_name="account",
            name="purpose",
            field=models.CharField(
                blank=True, choices=[("chips", "Chips"), ("orders", "Orders")], editable=False, max_length=16
            ),
        ),
        migrations.AddField(
            model_name="account",
            name="remote",
            field=models.ForeignKey(
                db_index=False,
                editable=False,
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="+",
                to="outbox.remote",
                verbose_name="remote",
            ),
        ),
        migrations.AddField(
            model_name="crossing",
            name="approved",
            field=models.BooleanField(default=False, verbose_name="approved"),
        ),
        migrations.AddField(
            model_name="crossing",
            name="held_for",
            field=models.CharField(
                blank=True,
                choices=[
                    ("amount", "It is above REVIEW_ABOVE."),
                    ("exposure", "It would take the remote's cash-outs more than MAX_EXPOSURE above its buy-ins."),
                    ("terms", "Its terms changed after it was approved."),
                    ("duplicate", "Its guid was decided under another remote."),
                ],
                max_length=16,
            ),
        ),
        migrations.AddField(
            model_name="crossing",
            name="listed_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="crossing",
            name="original",
            field=models.ForeignKey(
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="+",
                to="escrow.crossing",
            ),
        ),
        migrations.AddField(
            model_name="crossing",
            name="queued",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="order",
            name="approved",
            field=models.BooleanField(default=False, verbose_name="approved"),
        ),
        migrations.AddField(
            model_name="order",
            name="listed_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="order",
            name="original",
            field=models.ForeignKey(
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="+",
                to="escrow.order",
            ),
        ),
        migrations.AlterField(
            model_name="crossing",
            name="state",
            field=models.CharField(
                choices=[
                    ("offered", "Offered"),
                    ("review", "To review"),
                    ("approved", "Approved"),
                    ("settled", "Settled"),
                    ("refused", "Refused"),
                    ("duplicate", "Duplicate"),
                    ("closed", "Closed by the remote"),
                ],
                default="offered",
                max_length=16,
                verbose_name="state",
            ),
        ),
        migrations.AlterField(
            model_name="order",
            name="state",
            field=models.CharField(
                choices=[
                    ("offered", "Offered"),
                    ("review", "To review"),
                    ("decided", "Decided"),
                    ("answered", "Answered"),
                    ("closed", "Closed by the remote"),
                ],
                default="offered",
                max_length=16,
                verbose_name="state",
            ),
        ),
        migrations.AddIndex(
            model_name="crossing",
            index=models.Index(
                condition=models.Q(("original__isnull", False)), fields=["original"], name="escrow_crossing_original"
            ),
        ),
        migrations.AddIndex(
            model_name="order",
            index=models.Index(
                condition=models.Q(("original__isnull", False)), fields=["original"], name="escrow_order_original"
            ),
        ),
        migrations.AddIndex(
            model_name="crossing",
            index=models.Index(
                fields=["queued", "remote", "account_name", "id"],
                name="escrow_crossing_queued",
            ),
        ),
        migrations.AddConstraint(
            model_name="account",
            constraint=models.UniqueConstraint(
                condition=models.Q(("remote__isnull", False)),
                fields=("remote", "purpose"),
                name="escrow_account_of_remote",
            ),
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
                            models.Q(("original__isnull", False), ("state", "duplicate"), ("transfer__isnull", True)),
                            _connector="OR",
                        ),
                    ),
                    _connector="OR",
                ),
                name="escrow_crossing_decided_whole",
            ),
        ),
        migrations.AddConstraint(
            model_name="order",
            constraint=models.CheckConstraint(
                condition=models.Q(
                    models.Q(
                        ("accepted__isnull", True),
                        ("decided_at__isnull", True),
                        ("state__in", ["offered", "review", "closed"]),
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
    ]
