import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("outbox_files", "0006_staging"),
    ]

    operations = [
        migrations.CreateModel(
            name="PathLock",
            fields=[
                ("key", models.CharField(max_length=32, primary_key=True, serialize=False)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.RemoveConstraint(
            model_name="node",
            name="outbox_node_one_root",
        ),
        migrations.RemoveConstraint(
            model_name="node",
            name="outbox_node_one_name",
        ),
        migrations.RemoveConstraint(
            model_name="node",
            name="outbox_node_one_remote_name",
        ),
        migrations.AddField(
            model_name="node",
            name="is_provisional",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="pendingop",
            name="unblocks",
            field=models.BooleanField(default=False),
        ),
        migrations.AlterField(
            model_name="node",
            name="parent",
            field=models.ForeignKey(
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="+",
                to="outbox_files.node",
            ),
        ),
        migrations.AddIndex(
            model_name="node",
            index=models.Index(fields=["parent", "name"], name="outbox_node_name"),
        ),
        migrations.AddIndex(
            model_name="node",
            index=models.Index(
                condition=models.Q(("parent__isnull", True)), fields=["remote"], name="outbox_node_root"
            ),
        ),
        migrations.AddIndex(
            model_name="node",
            index=models.Index(
                condition=models.Q(("is_provisional", True)), fields=["remote"], name="outbox_node_provisional"
            ),
        ),
        migrations.AddIndex(
            model_name="pendingop",
            index=models.Index(condition=models.Q(("unblocks", True)), fields=["remote"], name="outbox_op_unblocks"),
        ),
        migrations.AddConstraint(
            model_name="node",
            constraint=models.UniqueConstraint(
                condition=models.Q(("parent__isnull", True), ("is_provisional", False)),
                fields=("remote",),
                name="outbox_node_one_root",
            ),
        ),
        migrations.AddConstraint(
            model_name="node",
            constraint=models.UniqueConstraint(
                condition=models.Q(("removed_at__isnull", True), ("is_provisional", False)),
                fields=("parent", "name"),
                name="outbox_node_one_name",
            ),
        ),
        migrations.AddConstraint(
            model_name="node",
            constraint=models.UniqueConstraint(
                condition=models.Q(("is_provisional", False)),
                fields=("remote_parent", "remote_name"),
                name="outbox_node_one_remote_name",
            ),
        ),
        migrations.AddConstraint(
            model_name="node",
            constraint=models.CheckConstraint(
                condition=models.Q(("is_provisional", False), ("is_folder", True), _connector="OR"),
                name="outbox_node_provisional_folder",
            ),
        ),
    ]
