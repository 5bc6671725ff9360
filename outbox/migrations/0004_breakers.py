"""Each kind of work gets a breaker of its own."""

from typing import Any

from django.db import migrations, models


def keep_open_breakers(apps: Any, schema_editor: Any) -> None:
    """Only messages and files had a breaker. That of a drive is closed for want of messages, and its own then opens."""
    for remote in (
        apps.get_model("outbox", "Remote").objects.using(schema_editor.connection.alias).exclude(probe_at=None)
    ):
        state = {
            "failures": remote.outage_failures,
            "error": remote.last_error,
            "probe_at": remote.probe_at.timestamp(),
        }
        remote.breakers = {"messages": state}
        remote.save(update_fields=["breakers"])


class Migration(migrations.Migration):
    dependencies = [("outbox", "0003_secret_urls")]

    operations = [
        migrations.AddField("remote", "breakers", models.JSONField(default=dict, editable=False)),
        migrations.RunPython(keep_open_breakers, migrations.RunPython.noop),
        migrations.RemoveField("remote", "outage_failures"),
    ]
