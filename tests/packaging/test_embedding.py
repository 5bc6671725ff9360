"""A fresh `startproject` with a user model, an admin site and django-q2 tasks of its own, set up as the manual says."""

import json
import re

import pytest

from tests.support.processes import ROOT, Folder, until

pytestmark = pytest.mark.slow

APPS = ["escrow", "capabilities", "outbox.files", "outbox.documents", "outbox.webhooks"]
PAGE = (ROOT / "docs/embedding.md").read_text()
FROM_THE_MANUAL = re.search(r"## django-q2.*?```python\n(.*?)```", PAGE, re.S)[1]

# The least that Django's admin asks for: it has no username, and no groups.
MODELS = """
import uuid
from django.contrib.auth.base_user import AbstractBaseUser, BaseUserManager
from django.db import models

class Person(AbstractBaseUser):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    email = models.EmailField(unique=True)
    objects = BaseUserManager()
    USERNAME_FIELD = "email"
    is_staff = True
    has_perm = has_module_perms = lambda *arguments, **options: True
"""
TASKS = """
from outbox.api import emit

def tell(number):
    emit("crm", "/from-a-task", {"n": number})
"""
SETTINGS = """
INSTALLED_APPS += ["shop", "django_q"]
AUTH_USER_MODEL = "shop.Person"
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
Q_CLUSTER = {"name": "shop", "orm": "default", "timeout": 60, "retry": 120}
"""
URLS = """
from importlib import import_module
from django.contrib.admin import AdminSite
from django.urls import include, path

site = AdminSite(name="office")
for app in {apps!r}:
    import_module(f"{{app}}.admin").register(site)
urlpatterns = [path("office/", site.urls), path("outbox/", include("outbox.urls"))]
"""
# One process, since each takes seconds to start.
FIRST_DAY = """
import io, json, re
from django.core.management import call_command
from django.test import Client
from outbox import api, testing

quiet = {"stdout": io.StringIO()}
call_command("check", fail_level="WARNING", **quiet)
call_command("makemigrations", "shop", **quiet)
call_command("makemigrations", check=True, **quiet)
call_command("migrate", **quiet)

from shop.models import Person
from outbox.models import AuditEntry, Remote

ada = Person.objects.create(email="ada@example.com")
api.send_test("crm", actor=ada)
counts = testing.drain(housekeeping=True)
browser = Client(headers={"Host": "localhost"})
browser.force_login(ada)
pages, statuses = ["/office/"], set()
for page in pages:
    response = browser.get(page)
    statuses.add(response.status_code)
    for link in re.findall(r'href="(/office/[^"?#]*/)"', response.text):
        pages += [link] * (link not in pages)
actors = list(AuditEntry.objects.values_list("actor", flat=True))
print(json.dumps([counts, sorted(statuses), sorted({page.split("/")[2] for page in pages}), actors]))
"""


@pytest.fixture
def shop(tmp_path):
    with Folder(tmp_path, ["-m", "django"]) as folder:
        folder.manage("startproject", "shop", ".")
        folder.command[1:] = ["manage.py"]
        (tmp_path / "shop/models.py").write_text(MODELS)
        (tmp_path / "shop/tasks.py").write_text(TASKS)
        add_settings(folder, SETTINGS)
        yield folder


def add_settings(shop, *lines):
    with (shop.path / "shop/settings.py").open("a") as settings:
        print(*lines, sep="\n", file=settings)


def embed(shop, apps, url):
    # Ahead of outbox, since the order should not matter.
    add_settings(
        shop, f"INSTALLED_APPS += {apps!r}", FROM_THE_MANUAL, f"OUTBOX = { ({'REMOTES': {'crm': {'URL': url}}}) }"
    )
    (shop.path / "shop/urls.py").write_text(URLS.format(apps=["outbox", *apps]))
    (shop.path / "first_day.py").write_text(FIRST_DAY)
    counts, statuses, sections, actors = json.loads(shop.manage("shell", "-v", 0, "-c", "import first_day").stdout)
    assert (counts, statuses, actors) == ({"delivered": 1}, [200], ["ada@example.com"])
    assert set(sections) == {"", "password_change", "outbox", *(app.replace(".", "_") for app in apps)}


@pytest.mark.parametrize("apps", [[], *([app] for app in APPS)], ids=lambda apps: "".join(apps) or "outbox")
def test_each_app_works_alone(shop, receiver, apps):
    embed(shop, apps, receiver.url)
    assert receiver.requests[0].json()["type"] == "waybill.test"


def test_all_of_them_share_a_cluster_with_the_projects_own_tasks(shop, receiver):
    embed(shop, APPS, receiver.url)
    shop.manage("shell", "-c", "from django_q.tasks import async_task; async_task('shop.tasks.tell', 7)")
    cluster = shop.start("qcluster")
    assert receiver.wait_for(2, timeout=180)[1].json() == {"n": 7}
    until(lambda: shop.manage("outbox", "status", check=False).returncode == 0)
    assert (cluster.stop(), "Traceback" in cluster.output) == (0, False)


def test_an_app_without_outbox_says_what_it_needs(shop):
    add_settings(shop, "INSTALLED_APPS += ['escrow']")
    assert "escrow needs 'outbox' in INSTALLED_APPS" in shop.manage("check", check=False).stderr
