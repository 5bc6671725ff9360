from typing import Any

from django.apps import AppConfig
from django.conf import settings
from django.core import checks


class SiteConfig(AppConfig):
    name = "outbox.site"
    label = "waybill"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        checks.register(_check_environment, "outbox")
        if settings.WAYBILL_DEMO:
            from outbox.site import demo

            demo.install()


def _check_environment(**kwargs: Any) -> list[checks.CheckMessage]:
    errors: list[checks.CheckMessage] = [checks.Error(text, id="waybill.E001") for text in settings.WAYBILL_ERRORS]
    return errors + [checks.Warning(text, id="waybill.W001") for text in settings.WAYBILL_WARNINGS]
