from django.db import migrations, models
from django.db.models import Q


class Migration(migrations.Migration):
    dependencies = [("outbox_files", "0002_unanswered_requests")]

    operations = [
        migrations.AddField("conflict", "change", models.TextField(blank=True)),
        migrations.AddField("conflict", "ours_shown", models.JSONField(null=True)),
        migrations.AddField("conflict", "theirs_shown", models.JSONField(null=True)),
        migrations.AddField(
            "conflict", "folder", models.ForeignKey("outbox_files.node", models.PROTECT, null=True, related_name="+")
        ),
        migrations.AddField(
            "pendingop",
            "settles",
            models.ForeignKey("outbox_files.conflict", models.PROTECT, null=True, related_name="+", db_index=False),
        ),
        migrations.AddIndex(
            "pendingop", models.Index(name="outbox_op_settles", fields=["settles"], condition=Q(settles__isnull=False))
        ),
    ]
