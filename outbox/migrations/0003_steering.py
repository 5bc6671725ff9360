import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("outbox", "0002_watching"),
    ]

    operations = [
        migrations.CreateModel(
            name="ReadyGroup",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("role", models.CharField(max_length=16, unique=True)),
                ("group_id", models.BigIntegerField()),
                ("group_name", models.CharField(max_length=150)),
                ("granted", models.JSONField(default=list)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.AlterModelOptions(
            name="message",
            options={
                "default_permissions": ["view"],
                "permissions": [
                    ("view_payload", "Can view payloads and replies"),
                    ("retry_message", "Can retry message"),
                    ("discard_message", "Can discard message"),
                    ("replay_message", "Can replay message"),
                ],
                "verbose_name": "message",
                "verbose_name_plural": "messages",
            },
        ),
        migrations.AlterModelOptions(
            name="remote",
            options={
                "default_permissions": ["add", "change", "view"],
                "permissions": [
                    ("pause_remote", "Can pause and resume remote"),
                    ("test_remote", "Can test remote, and send it a test message"),
                    ("rotate_remote", "Can rotate the signing secret of remote"),
                ],
                "verbose_name": "remote",
                "verbose_name_plural": "remotes",
            },
        ),
        migrations.AlterField(
            model_name="attempt",
            name="remote",
            field=models.ForeignKey(
                db_index=False,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="attempts",
                to="outbox.remote",
                verbose_name="remote",
            ),
        ),
        migrations.AlterField(
            model_name="message",
            name="remote",
            field=models.ForeignKey(
                db_index=False,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="messages",
                to="outbox.remote",
                verbose_name="remote",
            ),
        ),
        migrations.AddIndex(
            model_name="attempt",
            index=models.Index(fields=["remote", "at", "id"], name="outbox_attempt_remote"),
        ),
        migrations.AddIndex(
            model_name="attempt",
            index=models.Index(
                condition=models.Q(("outcome", "done"), _negated=True),
                fields=["at", "id"],
                name="outbox_attempt_failed",
            ),
        ),
        migrations.AddIndex(
            model_name="attempt",
            index=models.Index(
                condition=models.Q(("outcome", "done"), _negated=True),
                fields=["remote", "at", "id"],
                name="outbox_attempt_failed_for",
            ),
        ),
        migrations.AddIndex(
            model_name="attempt",
            index=models.Index(
                condition=models.Q(("outcome", "done"), _negated=True),
                fields=["outcome", "at", "id"],
                name="outbox_attempt_failed_as",
            ),
        ),
        migrations.AddIndex(
            model_name="auditentry",
            index=models.Index(fields=["actor"], name="outbox_audit_actor"),
        ),
        migrations.AddIndex(
            model_name="auditentry",
            index=models.Index(fields=["subject_label"], name="outbox_audit_subject"),
        ),
        migrations.AddIndex(
            model_name="message",
            index=models.Index(
                condition=models.Q(("body__isnull", False), ("finished_at__isnull", False)),
                fields=["finished_at"],
                name="outbox_message_untrimmed",
            ),
        ),
        migrations.AddIndex(
            model_name="message",
            index=models.Index(fields=["created_at", "id"], name="outbox_message_created"),
        ),
        migrations.AddIndex(
            model_name="message",
            index=models.Index(fields=["remote", "created_at", "id"], name="outbox_message_remote"),
        ),
        migrations.AddIndex(
            model_name="message",
            index=models.Index(
                condition=models.Q(("state", "discarded")), fields=["created_at", "id"], name="outbox_message_discarded"
            ),
        ),
        migrations.AddIndex(
            model_name="message",
            index=models.Index(
                condition=models.Q(("state", "discarded")),
                fields=["remote", "created_at", "id"],
                name="outbox_message_discarded_for",
            ),
        ),
    ]
