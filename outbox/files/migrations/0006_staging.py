from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("outbox_files", "0005_spellings"),
    ]

    operations = [
        migrations.CreateModel(
            name="StagedChunk",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("blob", models.CharField(max_length=64)),
                ("number", models.IntegerField()),
                ("data", models.BinaryField()),
            ],
            options={
                "default_permissions": (),
                "constraints": [models.UniqueConstraint(fields=("blob", "number"), name="outbox_chunk_once")],
            },
        ),
        migrations.CreateModel(
            name="StagingFolder",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("path", models.TextField()),
            ],
            options={
                "default_permissions": (),
                "indexes": [models.Index(fields=["path"], name="outbox_staging_folder")],
            },
        ),
    ]
