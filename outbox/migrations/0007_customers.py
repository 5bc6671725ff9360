import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("outbox", "0006_clusters"),
    ]

    operations = [
        migrations.AlterField(
            model_name="remote",
            name="source",
            field=models.CharField(
                choices=[
                    ("settings", "Settings"),
                    ("api", "Command or code"),
                    ("admin", "Admin"),
                    ("customer", "Customer's endpoint"),
                    ("deleted", "Deleted"),
                ],
                default="api",
                editable=False,
                max_length=16,
                verbose_name="set in",
            ),
        ),
        migrations.AlterField(
            model_name="tally",
            name="remote",
            field=models.ForeignKey(
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="+",
                to="outbox.remote",
            ),
        ),
    ]
