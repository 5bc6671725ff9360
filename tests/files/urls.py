from django.contrib.auth.decorators import login_not_required
from django.core.files.storage import default_storage
from django.urls import path

from outbox.files.views import serve
from tests.host.urls import urlpatterns as hosts

urlpatterns = [
    *hosts,
    path("own/<path:name>", login_not_required(lambda request, name: serve(request, default_storage, name))),
]
