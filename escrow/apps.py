from collections.abc import Sequence
from typing import Any

from django.apps import AppConfig
from django.core import checks
from django.utils.translation import gettext_lazy as _


class EscrowConfig(AppConfig):
    name = "escrow"
    verbose_name = _("Escrow")
    default_auto_field = "django.db.models.BigAutoField"
    outbox_groups = {
        "operator": ["retry_order"],
        "treasurer": ["review_crossing", "correct_account", "retry_order", "outbox.view_payload"],
    }

    def ready(self) -> None:
        from escrow.jobs import JOBS
        from escrow.panel import CROSSINGS, ORDERS
        from outbox import panels
        from outbox.engine.jobs import register

        for job in JOBS:
            register(job)
        panels.register(CROSSINGS, ORDERS)
        checks.register(_check, "outbox")


def _check(databases: Sequence[str] | None = None, **kwargs: Any) -> list[checks.CheckMessage]:
    from escrow import options, orders
    from outbox import options as outbox_options
    from outbox.apps import is_migrated
    from outbox.models import Remote

    sound, problems = options.read()
    found: list[checks.CheckMessage] = [checks.Error(problem, id="escrow.E001") for problem in problems]
    # A remote may also be a row, which only a check that is given the database can see.
    names = {*sound.remotes, *(name for name, _path in orders.handlers)} - outbox_options.read()[0].remotes.keys()
    if names and databases and is_migrated():
        names -= set(Remote.objects.values_list("name", flat=True))
        text = "Escrow is set to poll {!r}, but there is no such remote."
        hint = "Declare it in OUTBOX['REMOTES'], or add it with `outbox remote add`."
        found += [checks.Warning(text.format(name), hint=hint, id="escrow.W001") for name in sorted(names)]
    return found
