"""System checks. Each names the setting and the fix."""

import os
from collections.abc import Sequence
from typing import Any

from django.core.checks import CheckMessage, Error
from django.db import DEFAULT_DB_ALIAS, connection

from outbox import options as outbox_options
from outbox.core.schema import setting_name
from outbox.errors import UnusableRemote
from outbox.files import chunks, options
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


def check_staged_files(databases: Sequence[str] | None = None, **kwargs: Any) -> list[CheckMessage]:
    """Stop a `migrate` that would leave staged files in a folder that nothing names. Earlier versions recorded none."""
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


CHECKS = (check_options, check_staged_files)
