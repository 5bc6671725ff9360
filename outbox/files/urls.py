from django.urls import re_path

from outbox.files import views

app_name = "outbox_files"
# Not the `path` converter, which refuses a name that has a line break.
urlpatterns = [re_path(r"^(?P<remote>[^/]+)/(?P<path>[\s\S]*)\Z", views.linked_file, name="file")]
