import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("escrow", "0001_initial"),
        ("outbox", "0003_steering"),
    ]

    operations = [
        migrations.AlterModelOptions(
            name="crossing",
            options={
                "default_permissions": ["view"],
                "permissions": [("review_crossing", "Can review crossings, their verdicts and flags, and bad rows")],
                "verbose_name": "crossing",
                "verbose_name_plural": "crossings",
            },
        ),
        migrations.RemoveIndex(
            model_name="order",
            name="escrow_order_state",
        ),
        migrations.AlterField(
            model_name="crossing",
            name="remote",
            field=models.ForeignKey(
                db_index=False,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="%(class)ss",
                to="outbox.remote",
                verbose_name="remote",
            ),
        ),
        migrations.AlterField(
            model_name="order",
            name="remote",
            field=models.ForeignKey(
                db_index=False,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="%(class)ss",
                to="outbox.remote",
                verbose_name="remote",
            ),
        ),
        migrations.AddIndex(
            model_name="account",
            index=models.Index(fields=["-system", "name"], name="escrow_account_listed"),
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
        migrations.AddIndex(
            model_name="transfer",
            index=models.Index(fields=["created_at", "id"], name="escrow_transfer_posted"),
        ),
    ]
