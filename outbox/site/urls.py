from collections.abc import Callable
from typing import Any

from django.apps import apps
from django.conf import settings
from django.contrib import admin
from django.contrib.auth.views import PasswordChangeView
from django.core.exceptions import PermissionDenied
from django.http import Http404, HttpRequest, HttpResponse
from django.urls import include, path, reverse
from django.views import defaults
from django.views.generic import RedirectView

from outbox.admin.refusals import explained, staff_view
from outbox.models import Attention, Overview
from outbox.site.admin import OwnPasswordForm

admin.site.site_header = admin.site.site_title = "Waybill"
admin.site.index_title = "Home"
admin.site.site_url = None

# Remove django-q2's pages: they let staff schedule any function, and this site does not need them.
for model in apps.get_app_config("django_q").get_models():
    if admin.site.is_registered(model):
        admin.site.unregister(model)


def _sorted_app_list(request: HttpRequest, app_label: str | None = None) -> list[Any]:
    listed = admin.AdminSite.get_app_list(admin.site, request, app_label)
    for app in listed:
        app["models"].sort(key=lambda entry: (entry["model"] is not Overview, entry["model"] is not Attention))
    return sorted(listed, key=lambda app: (app["app_label"] != "outbox", app["app_label"] == "auth"))


admin.site.get_app_list = _sorted_app_list  # type: ignore[method-assign]


def home(request: HttpRequest) -> HttpResponse:
    """The overview takes the place of the admin's index, for those who may see it."""
    overview = admin.site.get_model_admin(Overview)
    if overview.has_view_permission(request):
        return overview.changelist_view(request, {"is_home": True})
    return admin.site.index(request)


def change_password(request: HttpRequest) -> Any:
    """The admin's own page, with a form that writes to the audit log."""
    options = {"form_class": OwnPasswordForm, "success_url": reverse("admin:password_change_done")}
    return PasswordChangeView.as_view(extra_context=admin.site.each_context(request), **options)(request)


def _for_staff(error: type[Exception], default: Callable[..., Any]) -> Callable[..., Any]:
    """An error handler that gives staff the admin's explanation, on the pages that are not Waybill's own too."""

    def refuse(request: HttpRequest) -> None:
        raise error

    def handler(request: HttpRequest, exception: Exception) -> Any:
        if hasattr(request, "user") and admin.site.has_permission(request):
            return explained(admin.site, refuse)(request)
        return default(request, exception)

    return handler


handler403 = _for_staff(PermissionDenied, defaults.permission_denied)
handler404 = _for_staff(Http404, defaults.page_not_found)
urlpatterns = [
    path("", RedirectView.as_view(pattern_name="admin:index")),
    path("admin/", staff_view(admin.site, home)),
    path("admin/password_change/", admin.site.admin_view(change_password)),
    path("admin/", admin.site.urls),
    path("outbox/", include("outbox.urls")),
    path("documents/", include("outbox.documents.urls")),
    path("webhooks/", include("outbox.webhooks.urls")),
]
if settings.WAYBILL_DEMO:
    from outbox.site.demo import PARTS
    from outbox.site.demo.views import fake_remote

    urlpatterns.append(path("demo/", staff_view(admin.site, fake_remote), name="demo"))
    urlpatterns += [pattern for part in PARTS for pattern in getattr(part, "urlpatterns", ())]
