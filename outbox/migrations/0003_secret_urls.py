"""A remote's path and query become secrets, and are removed from the logs.

Stored remotes are encrypted after `migrate`, by `sync_remotes`, which can tell whether SECRET_KEY is the right one.
"""

from typing import Any

from django.conf import settings
from django.db import migrations, models
from django.db.models import Q, Value
from django.db.models.functions import Concat, Left, Replace, StrIndex, Substr

from outbox.remotes import vault
from outbox.remotes.config import fingerprint
from outbox.transport import urls
from outbox.transport.endpoint import Endpoint


def hide_paths(apps: Any, schema_editor: Any) -> None:
    database = schema_editor.connection.alias
    remotes, attempts, entries = (
        apps.get_model("outbox", name).objects.using(database) for name in ("Remote", "Attempt", "AuditEntry")
    )
    used = {pk: {url} for pk, url in remotes.values_list("pk", "url")}
    for entry in entries.filter(subject_type="outbox.remote", detail__has_key="url"):
        used.setdefault(entry.subject_id, set()).add(entry.detail["url"])
        entry.detail["url"] = urls.public(entry.detail["url"])
        entry.save(update_fields=["detail"])

    # A remote may have echoed its path in a reply.
    for pk, its_urls in used.items():
        spellings = {each for url in its_urls for each in Endpoint(url=url).secret_spellings}
        for spelling in sorted(spellings, key=len, reverse=True):
            echoing = attempts.filter(Q(reply__contains=spelling) | Q(error__contains=spelling), remote_id=pk)
            echoing.update(**{name: Replace(name, Value(spelling), Value("[secret]")) for name in ("reply", "error")})

    # Nothing says where the remote's path ended and the message's began, so only the origin is kept.
    after_scheme = len("https://")
    for mark in "?/":
        found = attempts.alias(at_mark=StrIndex(Substr("url", after_scheme + 1), Value(mark)))
        origin = Left("url", StrIndex(Substr("url", after_scheme + 1), Value(mark)) + after_scheme - 1)
        found.filter(url__startswith="http", at_mark__gt=0).update(
            url=Concat(origin, Value(f"/{urls.HIDDEN}"), output_field=models.TextField())
        )

    for remote in remotes.filter(source="settings"):
        remote.fingerprint = fingerprint([remote.url], settings.SECRET_KEY)
        remote.url = urls.public(remote.url)
        remote.save(update_fields=["fingerprint", "url"])


def restore_urls(apps: Any, schema_editor: Any) -> None:
    for remote in (
        apps.get_model("outbox", "Remote").objects.using(schema_editor.connection.alias).exclude(sealed_url="")
    ):
        remote.url = vault.unseal(remote.sealed_url)["url"]
        remote.save(update_fields=["url"])


class Migration(migrations.Migration):
    dependencies = [("outbox", "0002_confirmation")]

    operations = [
        migrations.AddField("remote", "sealed_url", models.TextField(blank=True, editable=False)),
        migrations.AddField("remote", "fingerprint", models.CharField(blank=True, editable=False, max_length=64)),
        migrations.RunPython(hide_paths, restore_urls),
    ]
