"""How each app loads. Import this module and not its class, which Django would take for the app's own."""

import inspect

from django.apps import AppConfig, apps
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.utils.module_loading import import_string


class App(AppConfig):
    """Registers what the app lists in `jobs.JOBS`, `panel.PANELS` and `checks.CHECKS`."""

    default_auto_field = "django.db.models.BigAutoField"

    def import_models(self) -> None:
        if missing := [name for name in ("django_q", "outbox") if not apps.is_installed(name)]:
            raise ImproperlyConfigured(f"{self.name} needs {' and '.join(map(repr, missing))} in INSTALLED_APPS.")
        super().import_models()

    def ready(self) -> None:
        from outbox.console import panels
        from outbox.engine import jobs

        for job in import_string(f"{self.name}.jobs.JOBS"):
            jobs.register(job)
        panels.register(*import_string(f"{self.name}.panel.PANELS"))
        for check in import_string(f"{self.name}.checks.CHECKS"):
            # From Django 6.1 a check without this tag is given the databases in every command, even `collectstatic`.
            reads_rows = "databases" in inspect.signature(check).parameters
            checks.register(check, "outbox", *([checks.Tags.database] if reads_rows else []))
