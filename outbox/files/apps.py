import os
from typing import Any

from django.apps import AppConfig
from django.core import checks
from django.utils.translation import gettext_lazy as _


class FilesConfig(AppConfig):
    name = "outbox.files"
    label = "outbox_files"
    verbose_name = _("Files")
    default_auto_field = "django.db.models.BigAutoField"
    outbox_groups = {"operator": ["retry_pendingop", "release_pendingop", "settle_conflict"]}

    def ready(self) -> None:
        from outbox import panels
        from outbox.engine.jobs import register
        from outbox.files.jobs import JOBS
        from outbox.files.panel import PANEL

        for job in JOBS:
            register(job)
        panels.register(PANEL)
        checks.register(_check, "outbox")


def _check(**kwargs: Any) -> list[checks.CheckMessage]:
    from outbox import options as outbox_options
    from outbox.errors import UnusableRemote
    from outbox.files import options
    from outbox.files.backends import backend_for
    from outbox.transport.endpoint import Endpoint

    folder, problems = options.read()
    nearest = folder and next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if nearest and not nearest.is_dir():
        problems.append(f"OUTBOX['STAGING_DIR'] cannot be a folder, because {nearest} is not one.")
    for name, config in outbox_options.read()[0].remotes.items():
        try:
            backend_for(Endpoint(url=config.url))
        except UnusableRemote as error:
            problems.append(f"OUTBOX['REMOTES'][{name!r}]['URL']: {error}")
    return [checks.Error(problem, id="outbox_files.E001") for problem in problems]
