from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("outbox", "0003_steering"),
    ]

    operations = [
        migrations.AddField(
            model_name="message",
            name="owed_from",
            field=models.DateTimeField(editable=False, null=True),
        ),
    ]
