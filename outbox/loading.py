"""The base of every AppConfig. Import the module and not the class, or Django would find two configs in `apps.py`."""

import inspect
from importlib import import_module
from typing import Any

from django.apps import AppConfig, apps
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db.models import Model
from django.db.models.signals import class_prepared
from django.utils.module_loading import module_has_submodule


class App(AppConfig):
    """Registers the app's `kinds`, and what it lists in `jobs.JOBS`, `panel.PANELS` and `checks.CHECKS`."""

    default_auto_field = "django.db.models.BigAutoField"

    def import_models(self) -> None:
        if missing := [name for name in ("django_q", "outbox") if not apps.is_installed(name)]:
            raise ImproperlyConfigured(f"{self.name} needs {' and '.join(map(repr, missing))} in INSTALLED_APPS.")
        super().import_models()

    def ready(self) -> None:
        from outbox.core import jobs
        from outbox.engine import executor, kinds
        from outbox.monitoring import panels

        if module_has_submodule(self.module, "kinds"):
            import_module(f"{self.name}.kinds")
        listed_jobs, listed_panels = self._listed("jobs", "JOBS"), self._listed("panel", "PANELS")
        # A kind that names no job gets a job and, unless the app has one for it, a panel.
        plain = [kind for kind in kinds.registry.values() if kind.model._meta.app_config is self and not kind.job]
        for job in (*listed_jobs, *(executor.job_for(kind.job_name, [kind]) for kind in plain)):
            jobs.register(job)
        panels.register(*map(panels.default_for, plain), *listed_panels)
        for check in self._listed("checks", "CHECKS"):
            # From Django 6.1 a check without this tag is given the databases in every command, even `collectstatic`.
            reads_rows = "databases" in inspect.signature(check).parameters
            checks.register(check, "outbox", *([checks.Tags.database] if reads_rows else []))

    def _listed(self, module: str, name: str) -> Any:
        has_module = module_has_submodule(self.module, module)
        return getattr(import_module(f"{self.name}.{module}"), name, ()) if has_module else ()


# The attributes of each of our models, before another model's reverse accessor can have replaced one.
own_attributes: dict[type[Model], frozenset[str]] = {}


def _note_attributes(sender: type[Model], **kwargs: Any) -> None:
    # Migrations build copies of the models in a registry of their own.
    meta = sender._meta
    if meta.apps is apps and not meta.proxy and isinstance(apps.app_configs.get(meta.app_label), App):
        own_attributes[sender] = frozenset(dir(sender))


class_prepared.connect(_note_attributes)
