import django.db.models.deletion
import django.db.models.functions.text
import django.utils.timezone
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("escrow", "0004_decided_origin"),
        ("outbox", "0004_breakers"),
    ]

    operations = [
        migrations.CreateModel(
            name="Hold",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("external_id", models.CharField(max_length=255, verbose_name="external id")),
                ("payee_name", models.CharField(blank=True, max_length=255, verbose_name="payee")),
                ("cents", models.BigIntegerField()),
                ("floor_cents", models.BigIntegerField()),
                ("reason", models.TextField(blank=True, verbose_name="reason")),
                (
                    "state",
                    models.CharField(
                        choices=[("pending", "Pending"), ("captured", "Captured"), ("released", "Released")],
                        default="pending",
                        max_length=16,
                        verbose_name="state",
                    ),
                ),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now, verbose_name="reserved")),
                ("expires_at", models.DateTimeField(verbose_name="expires")),
                ("closed_at", models.DateTimeField(null=True, verbose_name="closed")),
            ],
            options={
                "verbose_name": "hold",
                "verbose_name_plural": "holds",
                "default_permissions": (),
            },
        ),
        migrations.AddField(
            model_name="account",
            name="part_of",
            field=models.ForeignKey(
                db_index=False,
                editable=False,
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="+",
                to="escrow.account",
            ),
        ),
        migrations.AddField(
            model_name="entry",
            name="wallet_cents",
            field=models.BigIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="order",
            name="buyer",
            field=models.CharField(blank=True, db_default="", default="", max_length=255, verbose_name="buyer"),
        ),
        migrations.AlterField(
            model_name="entry",
            name="cents_after",
            field=models.BigIntegerField(null=True),
        ),
        migrations.AddIndex(
            model_name="account",
            index=models.Index(
                condition=models.Q(("part_of__isnull", False)), fields=["part_of"], name="escrow_account_parts"
            ),
        ),
        migrations.AddIndex(
            model_name="crossing",
            index=models.Index(django.db.models.functions.text.Lower("guid"), name="escrow_crossing_any_case"),
        ),
        migrations.AddIndex(
            model_name="order",
            index=models.Index(django.db.models.functions.text.Lower("guid"), name="escrow_order_any_case"),
        ),
        migrations.AddIndex(
            model_name="order",
            index=models.Index(django.db.models.functions.text.Lower("buyer"), name="escrow_order_buyer"),
        ),
        migrations.AddIndex(
            model_name="order",
            index=models.Index(fields=["accepted", "offered_at", "id"], name="escrow_order_by_outcome"),
        ),
        migrations.AddIndex(
            model_name="order",
            index=models.Index(fields=["accepted", "remote", "offered_at", "id"], name="escrow_order_remote_outcome"),
        ),
        migrations.AddIndex(
            model_name="transfer",
            index=models.Index(django.db.models.functions.text.Lower("external_id"), name="escrow_transfer_any_case"),
        ),
        migrations.AddConstraint(
            model_name="account",
            constraint=models.CheckConstraint(
                condition=models.Q(("system", True), models.Q(("part_of", None), ("remote", None)), _connector="OR"),
                name="escrow_account_system_only",
            ),
        ),
        migrations.AddConstraint(
            model_name="account",
            constraint=models.CheckConstraint(
                condition=models.Q(("cents__range", (-200000000000000000, 200000000000000000))),
                name="escrow_account_bounded",
            ),
        ),
        migrations.AddConstraint(
            model_name="entry",
            constraint=models.CheckConstraint(
                condition=models.Q(("cents", 0), _negated=True), name="escrow_entry_moves"
            ),
        ),
        migrations.AddField(
            model_name="hold",
            name="account",
            field=models.ForeignKey(
                db_index=False,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="holds",
                to="escrow.account",
                verbose_name="account",
            ),
        ),
        migrations.AddField(
            model_name="hold",
            name="transfer",
            field=models.OneToOneField(
                null=True, on_delete=django.db.models.deletion.PROTECT, to="escrow.transfer", verbose_name="transfer"
            ),
        ),
        migrations.AddIndex(
            model_name="hold",
            index=models.Index(fields=["account", "state", "expires_at"], name="escrow_hold_pending"),
        ),
        migrations.AddConstraint(
            model_name="hold",
            constraint=models.UniqueConstraint(fields=("external_id",), name="escrow_hold_once"),
        ),
        migrations.AddConstraint(
            model_name="hold",
            constraint=models.CheckConstraint(condition=models.Q(("cents__gt", 0)), name="escrow_hold_reserves"),
        ),
        migrations.AddConstraint(
            model_name="hold",
            constraint=models.CheckConstraint(
                condition=models.Q(
                    models.Q(("closed_at__isnull", True), ("state", "pending"), ("transfer__isnull", True)),
                    models.Q(("closed_at__isnull", False), ("state", "captured"), ("transfer__isnull", False)),
                    models.Q(("closed_at__isnull", False), ("state", "released"), ("transfer__isnull", True)),
                    _connector="OR",
                ),
                name="escrow_hold_closed_whole",
            ),
        ),
    ]
