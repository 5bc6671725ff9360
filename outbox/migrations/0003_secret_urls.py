"""A remote's path and query become secrets, and are removed from the logs.

The remotes' own rows are changed after `migrate`, by `sync_remotes`, because that needs SECRET_KEY.
"""

import re
from typing import Any
from urllib.parse import unquote, urlsplit

from django.db import migrations, models
from django.db.migrations.exceptions import IrreversibleError
from django.db.models import Q, Value
from django.db.models.functions import Concat, Left, Replace, StrIndex, Substr


def secret_parts(url: str) -> set[str]:
    path, query = urlsplit(url)[2:4] if url.startswith("http") else ("", "")
    parts = {part for part in (path.rstrip("/"), query) if len(part) > 4}
    parts |= {part for part in re.split("[/&=]", f"{path}/{query}") if len(part) >= 10}
    return parts | set(map(unquote, parts))


def hide_paths(apps: Any, schema_editor: Any) -> None:
    database = schema_editor.connection.alias
    remotes, attempts, entries = (
        apps.get_model("outbox", name).objects.using(database) for name in ("Remote", "Attempt", "AuditEntry")
    )
    secrets = {pk: secret_parts(url) for pk, url in remotes.values_list("pk", "url")}
    for entry in entries.filter(subject_type="outbox.remote", detail__has_key="url"):
        secrets.setdefault(entry.subject_id, set()).update(secret_parts(entry.detail["url"]))
        entry.detail["url"] = re.sub("^(https?://[^/]+)/.+", r"\1/…", entry.detail["url"])
        entry.save(update_fields=["detail"])

    # A remote may have echoed its path in a reply.
    for pk, parts in secrets.items():
        for part in sorted(parts, key=len, reverse=True):
            echoing = attempts.filter(Q(reply__contains=part) | Q(error__contains=part), remote_id=pk)
            echoing.update(**{name: Replace(name, Value(part), Value("[secret]")) for name in ("reply", "error")})

    # Nothing says where the remote's path ended and the message's began, so only the origin is kept.
    after_scheme = len("https://")
    for mark in "?/":
        found = attempts.alias(at_mark=StrIndex(Substr("url", after_scheme + 1), Value(mark)))
        origin = Left("url", StrIndex(Substr("url", after_scheme + 1), Value(mark)) + after_scheme - 1)
        found.filter(url__startswith="http", at_mark__gt=0).update(
            url=Concat(origin, Value("/…"), output_field=models.TextField())
        )


def refuse_to_lose_urls(apps: Any, schema_editor: Any) -> None:
    if apps.get_model("outbox", "Remote").objects.using(schema_editor.connection.alias).exclude(sealed_url="").exists():
        raise IrreversibleError("Going back would lose the encrypted paths of remotes. Restore a backup instead.")


class Migration(migrations.Migration):
    dependencies = [("outbox", "0002_confirmation")]

    operations = [
        migrations.AddField("remote", "sealed_url", models.TextField(blank=True, editable=False)),
        migrations.AddField("remote", "fingerprint", models.CharField(blank=True, editable=False, max_length=64)),
        migrations.RunPython(hide_paths, refuse_to_lose_urls),
    ]
