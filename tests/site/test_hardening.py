import json
import re
import stat

import pytest
import requests

TLS = {"WAYBILL_URL": "https://Waybill.example/admin/"}
FORWARDED = {"Host": "waybill.example", "X-Forwarded-Proto": "https", "Origin": "https://waybill.example"}


def log_in(up, name, password, client):
    """As a proxy on this machine would pass a browser's login on. Returns the last response."""
    url, headers = f"{up.url}/admin/login/", FORWARDED | {"X-Forwarded-For": f"198.51.100.99, {client}"}
    token = requests.get(url, headers=headers, allow_redirects=False).cookies["csrftoken"]
    data = {"username": name, "password": password, "csrfmiddlewaretoken": token}
    return requests.post(url, data, headers=headers | {"Cookie": f"csrftoken={token}"}, allow_redirects=False)


@pytest.mark.slow
def test_behind_a_proxy_with_tls_it_passes_the_deploy_check_and_slows_logins_across_processes(site):
    site.env |= TLS
    assert "no issues" in site.manage("check", "--deploy", "--fail-level", "WARNING").stdout
    up = site.migrated(".").up()
    plain = requests.get(f"{up.url}/admin/", allow_redirects=False)
    assert (plain.status_code, plain.headers["Location"]) == (301, "https://waybill.example/admin/")
    assert requests.get(f"{up.url}/outbox/health", allow_redirects=False).status_code in {200, 503}

    done = log_in(up, "admin", up.password, "192.0.2.1")
    assert (done.status_code, "max-age=31536000" in done.headers["Strict-Transport-Security"]) == (302, True)
    assert [cookie.secure for cookie in done.cookies] == [True, True]

    # The other process's clock stands still an hour ahead, so the wait cannot run out however slow this machine is.
    failures = """import time, time_machine; from outbox.site.logins import Login
with time_machine.travel(time.time() + 3600, tick=False):
    print([Login("admin", "192.0.2.2").begin() for _ in range(5)])"""
    assert "correct username" in log_in(up, "admin", "wrong", "192.0.2.2").text
    assert site.manage("shell", "-v", 0, "-c", failures).stdout.strip() == "[0, 0, 0, 0, 5]"
    assert "Too many failed logins" in log_in(up, "admin", up.password, "192.0.2.2").text
    assert log_in(up, "admin", up.password, "192.0.2.3").status_code == 302
    assert (up.stop(), re.findall(r"login.failed.*", up.output)) == (0, ["login.failed address='192.0.2.2'"])


@pytest.mark.slow
def test_the_data_folder_is_made_private_and_a_shared_one_is_warned_of(site):
    folder = site.path / "waybill-data"
    folder.mkdir()
    folder.chmod(0o755)
    site.manage("check")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, folder / "secret_key")] == [0o700, 0o600]
    folder.chmod(0o1777)
    assert "Other users can open" in site.manage("check").stderr


@pytest.mark.slow
def test_each_mistake_is_reported_under_its_variable(site):
    wrong = {
        "PETE_INGEST_URL": "pete.example",
        "WAYBILL_ALLOWED_NETWORKS": "lan",
        "WAYBILL_RETENTION_DAYS": "ever",
        "WAYBILL_ESCROW": '{"BUYIN_FLOOR": "low"}',
        "WAYBILL_URL": "https://waybill.example/console",
        "WAYBILL_PROXIES": "nginx",
        "WAYBILL_PORT": "http",
        "WAYBILL_HOST": "0.0.0.0:8000",
        "WAYBILL_NODE": "two words",
        "WAYBILL_PEERS": "https://paris.example",
        "WAYBILL_STAGING_DIR": "staging",
        "WAYBILL_ALERT_PATH": "../up",
        "WAYBILL_CAPABILITIES": '{"DID": "club"}',
        "WAYBILL_ADMINS": "Ada <ada@example.com>",
        "WAYBILL_EMAIL_URL": "smtp://me:hunter2@mail.example:port",
    }
    site.env |= wrong | {"FEATURE_PETE_NEWS": "true", "PETE_INGEST_TOKEN": "hunter2"}
    said = site.manage("check", check=False).stderr
    assert sorted(re.findall(r"(?m)^\?: \(\S+\) ([A-Z_]+)", said)) == sorted(wrong)
    assert not re.search("OUTBOX|hunter2|Traceback", said)


@pytest.mark.slow
def test_a_variable_is_named_only_for_what_it_set_and_values_are_quoted_as_typed(site):
    site.env["WAYBILL_REMOTES"] = '{"pete": {"URL": "pete.example"}}'
    site.env["WAYBILL_RETENTION_DAYS"] = "OUTBOX['NODE']"
    said = site.manage("check", check=False).stderr
    assert "WAYBILL_REMOTES['pete']['URL'] must start with" in said
    assert "WAYBILL_RETENTION_DAYS must be a whole number from 1 to 36,500, not \"OUTBOX['NODE']\"." in said


@pytest.mark.slow
def test_alerts_and_metrics_are_set_from_variables(site):
    site.env |= TLS | {"WAYBILL_METRICS_TOKEN": "t" * 32, "WAYBILL_ADMINS": "a@example.com, b@example.com"}
    site.env["WAYBILL_EMAIL_URL"] = "smtp+tls://me:p%40ss@mail.example"
    code = """import json, django; from django.conf import settings; from django.core import mail
smtp = mail.mailers["default"] if django.VERSION >= (6, 1) else mail.get_connection()
names = "host port username password use_tls use_ssl timeout".split()
print(json.dumps([[getattr(smtp, name) for name in names], settings.SERVER_EMAIL, settings.OUTBOX], default=str))"""
    smtp, sender, outbox = json.loads(site.manage("shell", "-v", 0, "-c", code).stdout)
    assert (smtp, sender) == (["mail.example", 587, "me", "p@ss", True, False, 10], "a@example.com")
    assert (outbox["ADMIN_URL"], outbox["METRICS_TOKEN"]) == ("https://waybill.example/admin/", "t" * 32)
