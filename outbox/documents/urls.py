from django.urls import path

from outbox.documents import views, wire

app_name = "outbox_documents"
urlpatterns = [path(f"v1/{kind}", views.endpoint, {"kind": kind}, name=kind) for kind in wire.TYPES.values()]
