import functools
from collections.abc import Callable
from typing import Any

from django.apps import AppConfig
from django.conf import settings
from django.core import checks
from django.core.checks.registry import registry

from outbox.core import spelling
from outbox.site.environment import in_variables


class SiteConfig(AppConfig):
    """It is installed last, so the other apps have registered their checks by now."""

    name = "outbox.site"
    label = "waybill"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        spelling.renamers.append(in_variables)
        for check in list(registry.registered_checks):
            if not check.__module__.startswith("django"):
                registry.registered_checks.remove(check)
                checks.register(_naming_variables(check), *check.tags)
        checks.register(_check_environment, "outbox")
        if settings.WAYBILL_DEMO:
            from outbox.site import demo

            demo.install()


def _naming_variables(check: Callable[..., Any]) -> Callable[..., Any]:
    """The apps' checks name settings, and whoever runs this site has set variables."""

    @functools.wraps(check)
    def renamed(**kwargs: Any) -> list[checks.CheckMessage]:
        found = list(check(**kwargs))
        for each in found:
            each.msg, each.hint = in_variables(each.msg), each.hint and in_variables(each.hint)
        return found

    return renamed


def _check_environment(**kwargs: Any) -> list[checks.CheckMessage]:
    errors: list[checks.CheckMessage] = [checks.Error(text, id="waybill.E001") for text in settings.WAYBILL_ERRORS]
    return errors + [checks.Warning(text, id="waybill.W001") for text in settings.WAYBILL_WARNINGS]
