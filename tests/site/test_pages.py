import re

import pytest

VISIT = """
from django.contrib.auth.models import Group, User
from django.test import Client
from outbox.remotes import vault
from outbox.transport.guard import BlockedAddress

user = User.objects.create(username="ada", is_staff=True)
user.groups.add(Group.objects.get(name="Waybill viewer"))
client = Client(headers={"host": "localhost"})
client.force_login(user)
print(client.get("/admin/").text, BlockedAddress("10.0.0.1"), "<hr>")
for url in ("/demo/", "/admin/auth/user/", "/admin/nothing/"):
    print((response := client.get(url)).status_code, "Go to the home page" in response.text)
print((response := Client(headers={"host": "localhost"}).get("/nothing/")).status_code, "/admin/" in response.text)
vault.unseal("v1:other")
"""


@pytest.mark.slow
def test_the_site_names_its_own_variables_and_offers_no_link_that_it_would_refuse(site):
    site.migrated("demo").env["WAYBILL_DEMO"] = "true"
    ended = site.manage("shell", "-v", 0, "-c", VISIT, check=False)
    home, refused = ended.stdout.split("<hr>")
    named = {"REMOTES", "ADMINS", "ALERT_REMOTE", "ALLOWED_NETWORKS", "ENDPOINT_NETWORKS"}
    assert set(re.findall(r"WAYBILL_(\w+)", home)) == named
    assert (re.findall(r"OUTBOX|qcluster|/demo/", home), "waybill up" in home) == ([], True)
    assert refused.strip().splitlines() == ["403 True", "403 True", "404 True", "404 False"]
    assert "Add that key to WAYBILL_SECRET_KEY_FALLBACKS" in ended.stderr
