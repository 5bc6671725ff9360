"""System checks. Each names the setting and the fix."""

import os
from typing import Any

from django.core.checks import CheckMessage, Error

from outbox import options as outbox_options
from outbox.core.schema import setting_name
from outbox.errors import UnusableRemote
from outbox.files import options
from outbox.files.backends import backend_for
from outbox.transport.endpoint import Endpoint


def check_options(**kwargs: Any) -> list[CheckMessage]:
    given, problems = options.read()
    folder = given.staging_dir
    nearest = folder and next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if nearest and not nearest.is_dir():
        problems.append(f"{setting_name('OUTBOX', 'STAGING_DIR')} cannot be a folder, because {nearest} is not one.")
    for name, config in outbox_options.read()[0].remotes.items():
        try:
            if not config.handler:
                backend_for(Endpoint(url=config.url))
        except UnusableRemote as error:
            problems.append(f"{setting_name('OUTBOX', 'REMOTES', name, 'URL')}: {error}")
    return [Error(problem, id="outbox_files.E001") for problem in problems]


CHECKS = (check_options,)
