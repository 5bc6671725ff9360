from importlib import import_module

from django.contrib import admin
from django.urls import include, path

office = admin.AdminSite(name="office")
for app in ("outbox", "outbox.files", "outbox.documents", "outbox.webhooks", "escrow", "capabilities"):
    import_module(f"{app}.admin").register(office)

urlpatterns = [
    path("office/", office.urls),
    path("admin/", admin.site.urls),
    path("outbox/", include("outbox.urls")),
    path("documents/", include("outbox.documents.urls")),
    path("files/", include("outbox.files.urls")),
    path("webhooks/", include("outbox.webhooks.urls")),
]
