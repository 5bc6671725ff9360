from django.urls import path

from outbox.inbox.views import receive
from outbox.monitoring import views

app_name = "outbox"
urlpatterns = [
    path("health", views.health, name="health"),
    # Not left to APPEND_SLASH: a monitor may take a redirect for success.
    path("health/", views.health),
    path("metrics", views.scrape, name="metrics"),
    path("metrics/", views.scrape),
    path("in/<str:source>", receive, name="inbox"),
    path("in/<str:source>/", receive),
]
