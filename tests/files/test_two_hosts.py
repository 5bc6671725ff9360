"""A gallery with an ImageField and sorl-thumbnail, under gunicorn on two hosts that share only PostgreSQL."""

import html
import io
import re
import sys
from contextlib import ExitStack

import pytest
import requests
from PIL import Image

from tests.support.helpers import race
from tests.support.processes import PATIENCE, Child, free_port, until
from tests.support.project import SETTINGS as BASE_SETTINGS
from tests.support.project import Project

pytestmark = [pytest.mark.slow, pytest.mark.only_on("postgres")]

SETTINGS = """
INSTALLED_APPS += ["outbox.files", "sorl.thumbnail", "gallery"]
DATABASES["default"]["ATOMIC_REQUESTS"] = True
STORAGES = {"default": {"BACKEND": "outbox.files.storage.WriteBehindStorage", "OPTIONS": {"remote": "cloud"}}}
TEMPLATES = [{"BACKEND": "django.template.backends.django.DjangoTemplates"}]
ALLOWED_HOSTS, ROOT_URLCONF, THUMBNAIL_DEBUG = ["127.0.0.1"], "gallery.urls", True
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
"""
MODELS = """
from django.db import models
from outbox.files.storage import WriteBehindStorage

class Photo(models.Model):
    image = models.ImageField(upload_to="photos", storage=WriteBehindStorage("cloud", location="originals"))
"""
URLS = """
from django.forms import modelform_factory
from django.http import HttpResponse
from django.template import Context, Template
from django.urls import include, path
from gallery.models import Photo

PAGE = '''{% load thumbnail %}{% for photo in photos %}
<img src="{{ photo.image.url }}">
{% thumbnail photo.image "20x20" as small %}<img src="{{ small.url }}">{% endthumbnail %}
{% endfor %}'''

def gallery(request):
    if request.method == "POST":
        return HttpResponse(modelform_factory(Photo, fields=["image"])(request.POST, request.FILES).save().image.name)
    return HttpResponse(Template(PAGE).render(Context({"photos": Photo.objects.order_by("pk")})))

urlpatterns = [path("", gallery), path("files/", include("outbox.files.urls"))]
"""
WSGI = "from django.core.wsgi import *\napplication = get_wsgi_application()"
FILES = {"gallery/models.py": MODELS, "gallery/urls.py": URLS, "wsgi.py": WSGI}


def start_host(project):
    (project.path / "tmp").mkdir()
    project.env["TMPDIR"] = str(project.path / "tmp")
    address = f"127.0.0.1:{free_port()}"
    command = [sys.executable, "-m", "gunicorn", "-b", address, "--threads=2", "--no-control-socket", "wsgi"]
    project.children.append(child := Child(command, cwd=project.path, env=project.env))
    until(lambda: "Listening" in child.output or child.process.poll() is not None)
    return f"http://{address}"


def upload(host, width):
    Image.new("RGB", (width, 20)).save(picture := io.BytesIO(), "PNG")
    reply = requests.post(host, files={"image": ("cat.png", picture.getvalue())}, timeout=PATIENCE)
    assert reply.status_code == 200
    return reply.text


def sizes(page_host, picture_host):
    """The size of each picture on one host's page, as the other serves it."""
    links = re.findall(r'src="(.*?)"', requests.get(page_host, timeout=PATIENCE).text)
    replies = [requests.get(picture_host + html.unescape(link), timeout=PATIENCE) for link in links]
    return sorted(Image.open(io.BytesIO(reply.content)).size for reply in replies)


def test_visitors_see_each_picture_at_once_while_the_drive_is_down(server, stores, tmp_path):
    store, url = stores("wsgidav"), server.new_database()
    store.stop()
    with ExitStack() as stack:
        projects = [stack.enter_context(Project(tmp_path / name, url)) for name in ("one", "two")]
        for project in projects:
            (project.path / "gallery").mkdir(parents=True)
            settings = BASE_SETTINGS.format(url=url, remotes={"cloud": store.settings}) + SETTINGS
            for name, text in (FILES | {"settings.py": settings}).items():
                (project.path / name).write_text(text)
        projects[0].manage("migrate", "--run-syncdb")
        one, two = map(start_host, projects)
        projects[1].cluster()

        names = race(lambda: upload(one, 40), lambda: upload(two, 80))
        assert ("photos/cat.png" in names, len(set(names))) == (True, 2)
        expected = [(20, 5), (20, 10), (40, 20), (80, 20)]
        assert sizes(one, two) == sizes(two, one) == expected
        until(lambda: project.count("outbox_remote WHERE down_since IS NOT NULL"))

        store.start()
        until(lambda: not project.count("outbox_files_stagedchunk"))
        assert len([content for content in store.tree().values() if content]) == 4
        store.stop()
        assert sizes(one, two) == sizes(two, one) == expected
        assert project.count("outbox_files_pendingop WHERE kind = 'create'") == 4
        assert [child.output for each in projects for child in each.children if "Traceback" in child.output] == []
