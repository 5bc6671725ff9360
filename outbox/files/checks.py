"""System checks. Each names the setting and the fix."""

import os
from collections.abc import Sequence
from typing import Any

from django.conf import settings
from django.core.checks import CheckMessage, Error, Tags, Warning, register
from django.db import DEFAULT_DB_ALIAS, connection

from outbox import options as outbox_options
from outbox.core.schema import setting_name
from outbox.errors import UnusableRemote
from outbox.files import chunks, links, options
from outbox.files.backends import backend_for
from outbox.files.models import PendingOp, StagingFolder
from outbox.transport.endpoint import Endpoint


def check_options(**kwargs: Any) -> list[CheckMessage]:
    given, problems = options.read()
    for key, folder in (("STAGING_DIR", given.staging_dir), ("FILE_CACHE_DIR", given.file_cache_dir)):
        nearest = folder and next(path for path in (folder, *folder.parents) if os.path.lexists(path))
        if nearest and not nearest.is_dir():
            problems.append(f"{setting_name('OUTBOX', key)} cannot be a folder, because {nearest} is not one.")
    for name, config in outbox_options.read()[0].remotes.items():
        try:
            if not config.handler:
                backend_for(Endpoint(url=config.url))
        except UnusableRemote as error:
            problems.append(f"{setting_name('OUTBOX', 'REMOTES', name, 'URL')}: {error}")
    return [Error(problem, id="outbox_files.E001") for problem in problems]


@register(Tags.database)
def check_staged_files(databases: Sequence[str] | None = None, **kwargs: Any) -> list[CheckMessage]:
    """Stop a `migrate` that would lose track of staged files. Version 0.1 did not record its staging folder."""
    if DEFAULT_DB_ALIAS not in (databases or ()) or options.read()[0].staging_dir:
        return []
    tables = connection.introspection.table_names()
    if PendingOp._meta.db_table not in tables:
        return []
    if StagingFolder._meta.db_table in tables and StagingFolder.objects.exists():
        return []
    if not (count := PendingOp.objects.owed().exclude(blob="").exclude(blob__startswith=chunks.PREFIX).count()):
        return []
    key = setting_name("OUTBOX", "STAGING_DIR")
    text = f"Files are waiting for their upload in a staging folder ({count:,} of them), but {key} is not set."
    hint = "Set it as it was, and run `migrate`, which records the folder. After that you may remove the setting."
    return [Error(text, hint=hint, id="outbox_files.E002")]


def check_view(**kwargs: Any) -> list[CheckMessage]:
    """A storage of `STORAGES` is not created here, since one for static files would read its manifest."""
    base_urls = [settings.STORAGES[alias].get("OPTIONS", {}).get("base_url") for alias in links.our_aliases()]
    base_urls += [storage.base_url for storage in links.field_storages()]
    if None not in base_urls or not getattr(settings, "ROOT_URLCONF", None) or links.view_url("drive", "file"):
        return []
    text = "No view serves the files of a WriteBehindStorage, so only staff can follow their URLs."
    return [Warning(text, hint=links.ADD_THE_VIEW, id="outbox_files.W001")]


CHECKS = (check_options, check_view)
