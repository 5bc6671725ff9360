from collections.abc import Sequence
from typing import Any

from django.apps import AppConfig
from django.core import checks
from django.utils.translation import gettext_lazy as _


class CapabilitiesConfig(AppConfig):
    name = "capabilities"
    verbose_name = _("Capabilities")
    default_auto_field = "django.db.models.BigAutoField"
    outbox_groups = {
        "operator": ["retry_projection"],
        "governor": ["enable_module", "disable_module", "retry_projection"],
    }

    def ready(self) -> None:
        from capabilities.catalogue import GIT_TRUST, register_module
        from capabilities.jobs import JOBS
        from capabilities.panel import MODULES
        from outbox import panels
        from outbox.engine.jobs import register

        register_module(GIT_TRUST, needs_authority=True)
        for job in JOBS:
            register(job)
        panels.register(MODULES)
        checks.register(_check, "outbox")


def _check(databases: Sequence[str] | None = None, **kwargs: Any) -> list[checks.CheckMessage]:
    from capabilities import options
    from outbox import options as outbox_options
    from outbox.apps import is_migrated
    from outbox.models import Remote

    sound, problems = options.read()
    found: list[checks.CheckMessage] = [checks.Error(problem, id="capabilities.E001") for problem in problems]
    name = sound.registry
    # A remote may also be a row, which only a check that is given the database can see.
    undeclared = name and name not in outbox_options.read()[0].remotes
    if undeclared and databases and is_migrated() and not Remote.objects.filter(name=name).exists():
        text = f"CAPABILITIES['REGISTRY'] is {name!r}, but there is no such remote, so decisions stay pending."
        hint = "Declare it in OUTBOX['REMOTES'], or add it with `outbox remote add`."
        found.append(checks.Warning(text, hint=hint, id="capabilities.W001"))
    return found
