from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("capabilities", "0001_initial")]

    operations = [
        migrations.AddField(
            model_name="driftcheck",
            name="found",
            field=models.JSONField(editable=False, null=True, verbose_name="found"),
        ),
    ]
