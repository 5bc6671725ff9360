"""The standalone site's pages for users."""

import json

import pytest
import requests


@pytest.mark.slow
def test_changes_to_users_are_audited_and_the_entries_outlast_the_user(site, server):
    if server:
        site.env["DATABASE_URL"] = server.new_database()
    up = (site if server else site.migrated(".")).up()
    [(treasurers,)] = site.query("SELECT id FROM auth_group WHERE name = 'Waybill treasurer'")
    password = "a much longer one"

    with requests.Session() as browser:

        def submit(path, **fields):
            url = f"{up.url}/admin/{path}"
            browser.get(url)
            response = browser.post(url, fields | {"csrfmiddlewaretoken": browser.cookies["csrftoken"]})
            assert [each.status_code for each in response.history] == [302], response.text
            return response.url.removeprefix(f"{up.url}/admin/")

        submit("login/", username="admin", password=up.password, next="/admin/")
        page = submit("auth/user/add/", username="ada", password1=password, password2=password)
        submit(page, username="ada", groups=treasurers, date_joined_0="2030-01-01", date_joined_1="12:00")
        submit(page.replace("change", "delete"), post="yes")
        done = submit("password_change/", old_password=up.password, new_password1=password, new_password2=password)

    assert done == "password_change/done/"
    entries = site.query("SELECT actor, action, subject_label, CAST(detail AS text) FROM outbox_auditentry ORDER BY id")
    assert [entry[:3] for entry in entries] == [
        ("admin", "added", "ada"),
        ("admin", "changed", "ada"),
        ("admin", "deleted", "ada"),
        ("admin", "changed", "admin"),
    ]
    assert json.loads(entries[1][3])["groups"] == ["Waybill treasurer"]
    assert json.loads(entries[3][3]) == {"fields": ["password"]}
