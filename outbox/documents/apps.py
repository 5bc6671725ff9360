from typing import Any

from django.apps import AppConfig
from django.core import checks
from django.utils.translation import gettext_lazy as _


class DocumentsConfig(AppConfig):
    name = "outbox.documents"
    label = "outbox_documents"
    verbose_name = _("Documents")
    default_auto_field = "django.db.models.BigAutoField"
    outbox_groups = {"operator": ["resume_document", "retry_document", "close_document"]}

    def ready(self) -> None:
        from outbox import panels
        from outbox.documents.jobs import JOBS
        from outbox.documents.panel import PANEL
        from outbox.engine.jobs import register

        for job in JOBS:
            register(job)
        panels.register(PANEL)
        checks.register(_check, "outbox")


def _check(**kwargs: Any) -> list[checks.CheckMessage]:
    from outbox.documents import options

    return [checks.Error(problem, id="outbox_documents.E001") for problem in options.read()[1]]
